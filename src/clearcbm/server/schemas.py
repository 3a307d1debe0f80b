"""The parameters, request bodies and responses of the HTTP API. Parameter and field names are part of that API."""

from typing import Annotated, Any, get_type_hints

import orjson
from fastapi import Body, Depends, File, Form, Query, Request, UploadFile
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from clearcbm.calibration.prediction import Record
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.images.regions import Region, parse_box
from clearcbm.server.event_store import ANONYMOUS_READER, RequestContext
from clearcbm.server.queue_payload import QueueEntry
from clearcbm.server.uploads import Upload, UploadedFile
from clearcbm.utils.errors import InputError

FILE_DESCRIPTION = (
    "An image or a volume. Repeat it for the images of one case, or the files of a DICOM series. For a model with "
    "fixed views, send each under its view's name instead"
)
REGION_DESCRIPTION = (
    'For a model that was fitted on regions, one for each image: a mask\'s file, a box "left top right bottom" in '
    'pixels, or for a volume a centre "x y z" or a box "x0 y0 z0 x1 y1 z1"'
)


def _validate_unicode(text: str) -> str:
    """Reject a lone surrogate, which JSON can escape but a UTF-8 response cannot encode."""
    text.encode()
    return text


UnicodeText = Annotated[str, AfterValidator(_validate_unicode)]
FieldValue = UnicodeText | bool | int | float | None
Probability = Annotated[float, Field(ge=0, le=1)]
Distance = Annotated[float, Field(ge=-1e9, le=1e9)]
SqliteInteger = Annotated[int, Field(ge=0, lt=2**63)]
InterventionsBody = Annotated[
    dict[UnicodeText, FieldValue], Body(embed=True, description="{concept or covariate: value}")
]
LabelBody = Annotated[UnicodeText, Body(embed=True)]
ClassDecisionBody = Annotated[UnicodeText | None, Body(embed=True, description="The class")]
LabelDecisionsBody = Annotated[
    dict[UnicodeText, FieldValue] | None,
    Body(embed=True, description='For a multilabel model, in place of `label`: {label: "yes", "no" or "unknown"}'),
]
ReaderNameBody = Annotated[UnicodeText, Body(embed=True, min_length=1, max_length=80)]
ReaderNameQuery = Annotated[str, Query(max_length=80, description="Recorded with each event")]
IdentifierQuery = Annotated[str | None, Query(max_length=80)]


def _parse_covariates(
    given: Annotated[str | None, Form(description='JSON, such as {"age": 63}')] = None,
) -> dict[str, object]:
    try:
        covariates = orjson.loads(given or "{}")
    except orjson.JSONDecodeError:
        covariates = None
    if not isinstance(covariates, dict):
        raise InputError(f'`given` must be a JSON object, such as {{"age": 63}}, not {given!r:.80}')
    return covariates


def create_upload_dependency(column_mapping: ColumnMapping, reads_volumes: bool) -> object:
    async def list_files(request: Request) -> list[tuple[str, Any]]:
        """Return (field, file) for each file of the form. The views' fields depend on the model."""
        items = (await request.form()).multi_items()
        return [(field, value) for field, value in items if field != "region" and not isinstance(value, str)]

    def parse_upload(
        files: Annotated[list[tuple[str, Any]], Depends(list_files)],
        file: Annotated[list[UploadFile] | None, File(description=FILE_DESCRIPTION)] = None,  # for /openapi.json
        region: Annotated[list[UploadFile | str] | None, File(description=REGION_DESCRIPTION)] = None,
    ) -> Upload:
        files_by_field: dict[str, list[UploadedFile]] = {}
        for field, item in files:
            files_by_field.setdefault(field, []).append(UploadedFile(item.filename or "upload", item.file))
        regions = [_parse_region(item) for item in region or () if item != ""]
        return Upload.from_form(files_by_field, regions, column_mapping, reads_volumes)

    return Depends(parse_upload)


def _parse_region(region: UploadFile | str) -> Region:
    """Return an uploaded mask's bytes, or a box. Text is never a path, which would expose the server's files."""
    if not isinstance(region, str):
        return region.file.read()
    box = parse_box(region)
    if box is None:
        raise InputError(
            f'`region` must be a box "left top right bottom" in pixels, a volume\'s centre "x y z", or an uploaded '
            f"mask, not {region!r:.80}"
        )
    return box


async def _build_request_context(
    reader: ReaderNameQuery = ANONYMOUS_READER,
    session: IdentifierQuery = None,
    request: IdentifierQuery = None,
    seen: SqliteInteger | None = None,
    blind: bool = False,
    settles: bool = False,
) -> RequestContext:
    return RequestContext(
        reader=" ".join(reader.split()) or ANONYMOUS_READER,
        session_id=session or None,
        request_id=request or None,
        last_seen_event_id=seen,
        is_blind=blind,
        resolves_conflict=settles,
    )


CovariatesForm = Annotated[dict[str, object], Depends(_parse_covariates)]
ContextQuery = Annotated[RequestContext, Depends(_build_request_context)]


class PredictionRequest(BaseModel):
    """A prediction record from /api/predict. Its other fields are ignored."""

    image: UnicodeText | None = None
    case: UnicodeText | None = None
    images: list[UnicodeText | None] = []
    views: list[UnicodeText] = []
    abstain: bool
    outlier_p: Probability
    concepts: dict[UnicodeText, Probability]
    edits: dict[UnicodeText, UnicodeText] = {}
    suggested: dict[UnicodeText, Probability] = {}
    given: dict[UnicodeText, FieldValue] = {}
    residual: dict[UnicodeText, Distance] = {}


class ReplacementRequest(BaseModel):
    """The confirmation that the export replaces the table's `old` values with the readers' `new` value."""

    name: UnicodeText = Field(description="A concept, a covariate or a yes/no label, or empty for the class")
    old: list[UnicodeText]
    new: UnicodeText


_SINGLE_CLASS_FIELDS = {"label", "nearest", "label_set", "probabilities", "distances"}  # `targets` may replace them
_RECORD_FIELDS: dict[str, Any] = {
    name: (annotation, ... if name in Record.__required_keys__ - _SINGLE_CLASS_FIELDS else None)
    for name, annotation in get_type_hints(Record).items()
}
Prediction: Any = create_model("Prediction", __doc__="The prediction record of one image.", **_RECORD_FIELDS)


class CaseView(BaseModel):
    """One case. Its other fields are internal to the page, and may change."""

    model_config = ConfigDict(extra="allow")

    entry: QueueEntry
    case: Prediction | None = None  # omitted in a blind read
    event: int | None = None  # the id of the event that the request created, for /undo


class OrjsonResponse(JSONResponse):
    """A response serialized by orjson. Returning it from a route also skips FastAPI's slow `jsonable_encoder`."""

    def render(self, content: object) -> bytes:
        return orjson.dumps(content)


def declare_response(model: Any) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses` for /openapi.json. Unlike `response_model`, it adds no per-request validation."""
    return {200: {"model": model}}
