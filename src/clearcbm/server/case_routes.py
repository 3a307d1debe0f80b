"""The routes that need no model: metadata, the queue, events, the export and annotation."""

from typing import Annotated

from fastapi import Depends, FastAPI, Response

from clearcbm import __version__
from clearcbm.reporting.phrases import get_value_names, humanize_name
from clearcbm.reporting.reliability import get_reliability_flags
from clearcbm.server.active_learning import ActiveLearningScheduler
from clearcbm.server.case_payload import build_case_payload
from clearcbm.server.event_store import LABEL_FIELD, RequestContext
from clearcbm.server.export import Export
from clearcbm.server.queue import ReviewQueue
from clearcbm.server.queue_payload import QueueEntry, build_queue_entry, build_queue_payload
from clearcbm.server.schemas import (
    CaseView,
    ContextQuery,
    InterventionsBody,
    OrjsonResponse,
    ReaderNameBody,
    ReplacementRequest,
    SqliteInteger,
    declare_response,
)
from clearcbm.server.service import ReviewService, StaleCaseError, UnknownCaseError


class CaseResponder:
    """Builds the response of a case route. It validates `contrast_class` first, so an invalid one saves nothing."""

    def __init__(self, service: ReviewService, context: RequestContext, contrast_class: str | None) -> None:
        self.service = service
        self.context = context
        if contrast_class is not None:
            contrast_class = service.field_schema.normalize_value(LABEL_FIELD, contrast_class)
        self.contrast_class = contrast_class

    def build_response(self, case_id: str, event_id: int | None = None) -> Response:
        payload = build_case_payload(self.service, case_id, self.context, self.contrast_class)
        return OrjsonResponse(payload | {"event": event_id})


def create_responder_dependency(service: ReviewService) -> object:
    async def create_responder(context: ContextQuery, against: str | None = None) -> CaseResponder:
        return CaseResponder(service, context, against)

    return Depends(create_responder)


def add_metadata_routes(app: FastAPI, service: ReviewService, is_blind: bool) -> None:
    field_schema = service.field_schema
    model = service.model.calibrated_model if isinstance(service, ReviewQueue) else None
    model_identity = service.model.identity if isinstance(service, ReviewQueue) else None
    mapping = service.export_table.column_mapping
    preprocessing = service.backbone and service.backbone.preprocessing
    reliability_flags = get_reliability_flags(model) if model else {}

    @app.get("/api/health")
    async def get_health() -> Response:
        return OrjsonResponse({"status": "ok", "model": model_identity, "version": __version__})

    @app.get("/api/model")
    def describe_model() -> Response:
        """Return the classes or labels, the covariates, and each concept's values, score names and description."""
        concepts = [
            {
                "name": concept.name,
                "title": humanize_name(concept.name),
                "values": concept.values,
                "value_titles": get_value_names(concept),
                "scores": concept.score_names,
                "range": concept.range,
                "about": concept.description,
                "doubt": reliability_flags[concept.name].to_dict() if concept.name in reliability_flags else None,
            }
            for concept in field_schema.concept_schema.concepts
        ]
        covariates = [
            {
                "name": covariate.name,
                "title": humanize_name(covariate.name),
                "column": covariate.column,
                "kind": covariate.kind,
                "values": covariate.categories,
            }
            for covariate in field_schema.covariates
        ]
        return OrjsonResponse(
            {
                "model": model_identity,
                "classes": field_schema.classes,
                "ordered": field_schema.column_mapping.task_spec.is_ordered,
                "labels": [{"name": name, "field": field} for name, field in field_schema.label_fields.items()],
                "positive": model.positive_classes if model else [],
                "concepts": concepts,
                "given": covariates,
                "images": service.backbone is not None,
                "heat_maps": bool(model and service.backbone and service.backbone.has_feature_maps),
                "regions": bool(field_schema.column_mapping.region),
                "optional_regions": field_schema.has_optional_regions,
                "grouped": bool(mapping.case),
                "views": mapping.views,
                "volumes": bool(preprocessing and preprocessing.volumes),
                "paged": bool(preprocessing and (mapping.has_bags or preprocessing.reads_stacks)),
                "annotating": model is None,
                "blind": is_blind,
            }
        )


def add_queue_routes(app: FastAPI, service: ReviewService) -> None:
    Responder = Annotated[CaseResponder, create_responder_dependency(service)]

    @app.get("/api/cases", responses=declare_response(list[QueueEntry]))
    def list_cases(context: ContextQuery) -> Response:
        """List all cases: referred ones by decreasing risk, then abstained and ambiguous ones, then the rest."""
        return OrjsonResponse(build_queue_payload(service, context))

    @app.get("/api/changes")
    def list_changes(
        context: ContextQuery, since: SqliteInteger | None = None, watching: str | None = None
    ) -> Response:
        """List the entries that changed after revision `since`. If `listing` has changed, fetch /api/cases again."""
        with service.lock:
            is_stale = watching is not None and _is_stale(service, watching)
            revision = service.revision
            case_ids = [] if since is None else service.get_changed_case_ids(since)
            entries = [
                build_queue_entry(service, case_id, service.get_review(case_id), context) for case_id in case_ids
            ]
            return OrjsonResponse(
                {
                    "model": service.model_identity,
                    "listing": service.case_list_version,
                    "revision": revision,
                    "entries": entries,
                    "stale": is_stale,
                }
            )

    @app.get("/api/cases/{case_id}", responses=declare_response(CaseView))
    def get_case(case_id: str, responder: Responder) -> Response:
        """Return one case. Status 409 means that its file is missing or modified; `successor` is the new case's id."""
        service.verify_case(case_id)
        return responder.build_response(case_id)

    @app.post("/api/cases/{case_id}/correct", responses=declare_response(CaseView))
    def save_interventions(case_id: str, edits: InterventionsBody, responder: Responder) -> Response:
        return responder.build_response(case_id, service.save_interventions(case_id, edits, responder.context))

    @app.post("/api/cases/{case_id}/replace", responses=declare_response(CaseView))
    def confirm_replacement(case_id: str, body: ReplacementRequest, responder: Responder) -> Response:
        """Allow the export to replace the table's value. Otherwise a reader's value fills only an empty cell."""
        event_id = service.confirm_replacement(case_id, body.name, body.old, body.new, responder.context)
        return responder.build_response(case_id, event_id)

    @app.post("/api/cases/{case_id}/undo", responses=declare_response(CaseView))
    def undo_event(case_id: str, responder: Responder, event: SqliteInteger | None = None) -> Response:
        """Undo the event with id `event`, by default the reader's latest in this case."""
        service.undo_event(case_id, event, responder.context)
        return responder.build_response(case_id)

    @app.get("/api/reader")
    def count_reader_events(context: ContextQuery) -> Response:
        """Return the number of events that `reader` has saved."""
        reviews = service.get_reviews().values()
        return OrjsonResponse(
            {"events": sum(len(review.filter_by_reader(context.reader).events) for review in reviews)}
        )

    @app.post("/api/reader")
    def rename_reader(context: ContextQuery, name: ReaderNameBody) -> Response:
        """Reassign the events of `reader`, which must be a generated name, to `name`."""
        service.rename_reader(context.reader, name)
        return OrjsonResponse({})

    @app.get("/api/export", response_class=Response)
    def export_table() -> Response:
        """Return the reviews as a CSV table for `clearcbm fit`."""
        filename = "reviewed.csv" if service.has_model else "annotated.csv"
        headers = {"content-disposition": f'attachment; filename="{filename}"'}
        return Response(Export(service).to_bytes(), media_type="text/csv", headers=headers)

    @app.get("/api/export/notes")
    def get_export_warnings() -> Response:
        """Return a summary of the export, and warnings about the values that it replaces or omits."""
        export = Export(service)
        return OrjsonResponse({"summary": export.summary, "notes": export.warnings})


def add_annotation_routes(app: FastAPI, scheduler: ActiveLearningScheduler) -> None:
    service = scheduler.service
    Responder = Annotated[CaseResponder, create_responder_dependency(service)]

    @app.get("/api/next")
    def schedule_next_case(context: ContextQuery, after: str | None = None) -> Response:
        """Return the `id` of the case to annotate after case `after`, or null if all cases are completed."""
        return OrjsonResponse({"id": scheduler.schedule_next_case(context.session_id, after)})

    @app.post("/api/cases/{case_id}/finish", responses=declare_response(CaseView))
    def finish_case(case_id: str, responder: Responder) -> Response:
        """Mark the case as finished, so that it is not scheduled again even if some concepts are missing."""
        return responder.build_response(case_id, service.finish_case(case_id, responder.context))

    @app.get("/api/quality")
    def get_progress() -> Response:
        """Return the numbers of completed images, and each concept's learning curve on the test sample."""
        return OrjsonResponse(scheduler.get_progress())


def _is_stale(service: ReviewService, case_id: str) -> bool:
    try:
        service.verify_case(case_id)
    except (StaleCaseError, UnknownCaseError):
        return True
    return False
