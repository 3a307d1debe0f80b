"""Batched prediction over a stream of images or features, and the list type that `predict` returns.

Loading a model imports this module, so table parsing and image decoding are imported on first use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

import numpy as np

from clearcbm.api.case import Case
from clearcbm.api.state import ModelState
from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.calibration.shift import ShiftTest, is_shifted
from clearcbm.data.bags import Bags
from clearcbm.data.features import FeatureSource, iter_feature_batches, open_features
from clearcbm.data.tables.cells import format_cell
from clearcbm.data.text import parse_number
from clearcbm.reporting.warnings import SHIFT_WARNING
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.progress import log

if TYPE_CHECKING:
    import pandas

    from clearcbm.api.case_embedding import EmbeddedCase
    from clearcbm.data.codebook import CodebookSource
    from clearcbm.data.inputs import InputSpec, PredictionInput
    from clearcbm.encoders.embedder import Embedder

IMAGE_BATCH_SIZE = 64
FEATURE_BATCH_SIZE = 1024
EXACT_INTEGER_LIMIT = 2**53  # a larger integer is an identifier, which conversion to float64 would change


class Predictions(list[Case]):
    """A list of cases, in the order of the inputs.

    Examples
    --------
    >>> frame = model.predict("cases.csv", keep=["patient", "site"]).to_frame()
    >>> frame.groupby("site").abstain.mean()
    """

    @overload
    def __getitem__(self, index: SupportsIndex) -> Case: ...

    @overload
    def __getitem__(self, index: slice) -> Predictions: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Case | Predictions:
        return Predictions(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    @property
    def shifted(self) -> bool:
        """Whether the images' distribution differs from that of the calibration images, which voids the guarantee."""
        return bool(self) and has_distribution_shift(self[0].calibrated_model, self)

    def to_frame(self) -> pandas.DataFrame:
        """Return a DataFrame with one row for each case and the columns of a Parquet prediction file. Needs pandas.

        A column from `keep` is numeric only if every cell is a canonical number, so an identifier like 007 stays text.
        """
        import pandas

        from clearcbm.serialization.records import RecordColumns

        if not self:
            return pandas.DataFrame()
        has_interventions = any(case.edited for case in self)
        columns = RecordColumns.from_model(self[0].calibrated_model, self[0], has_interventions)
        text_frame = pandas.DataFrame([columns.get_text_cells(case) for case in self])
        for name in columns.kept:
            if all(map(_is_canonical_number, text_frame[name].dropna())):
                text_frame[name] = pandas.to_numeric(text_frame[name])
        numeric_cells = np.stack([columns.get_numeric_cells(case) for case in self])
        return text_frame.join(pandas.DataFrame(numeric_cells, columns=columns.numbers))


def _is_canonical_number(cell: str) -> bool:
    """Return whether `cell` survives conversion to a number and back to text."""
    value = parse_number(cell)
    return value is not None and abs(value) < EXACT_INTEGER_LIMIT and cell in (format_cell(value), repr(value))


def stream_predictions(
    state: ModelState,
    inputs: object,
    *,
    features: FeatureSource | None,
    root: str | Path | None,
    image_column: str | Sequence[str] | None,
    case_column: str | None,
    scheduler: str | None,
    use_interventions: bool,
    covariates: Mapping[str, object] | None,
    region: object,
    codebook: CodebookSource | None,
    kept_columns: str | Iterable[str],
    case_id: str | None = None,
) -> Iterator[Case]:
    """Validate the arguments of `ConceptBottleneck.stream` eagerly, and return a lazy iterator of the cases."""
    from clearcbm.api.tables import find_features, reject_codebook_for_dataset
    from clearcbm.data.inputs import InputSpec, expand_inputs
    from clearcbm.data.tables.model_tables import apply_site_codebook
    from clearcbm.data.tables.reading import resolve_codebook

    model = state.model
    if features is None:
        features = find_features(inputs, state.table_features)
    if inputs is None and features is None:
        raise InputError(f"no inputs to predict: pass images, a directory, a table or {format_option('features')}")
    reject_codebook_for_dataset(inputs, codebook)
    site_codebook = resolve_codebook(
        {"codebook": codebook, "image": image_column, "case": case_column, "features": features}
    )
    if site_codebook.case:
        model.require_pooler()
    spec = InputSpec(
        column_mapping=apply_site_codebook(model.column_mapping, model.schema, site_codebook),
        root=root,
        needs_images=features is None,
        volumes=model.volume_settings,
        covariates=model.covariate_indicators.covariates,
        intervention_schema=model.schema if use_interventions else None,
        kept_columns=tuple(filter(None, kept_columns.split(",") if isinstance(kept_columns, str) else kept_columns)),
        case_id=case_id,
    )
    if codebook is not None:  # `Case.correct` then parses a row with the same column mapping
        model = replace(model, column_mapping=spec.column_mapping)
    if features is None or region is not None:  # `expand_inputs` rejects a region with features
        cases = predict_images(state, expand_inputs(inputs, spec, region), scheduler, model)
    else:
        if scheduler:
            log.warning(f"{format_option('scheduler')} only distributes image embedding, so it is unused for features.")
        cases = _predict_features(model, features, inputs, spec)
    cases = _monitor_shift(model, _warn_of_ungrouped_images(cases) if model.column_mapping.case else cases)
    return _correct_single_case(cases, covariates) if covariates is not None and len(covariates) else cases


def predict_single_case(state: ModelState, inputs: object, features: FeatureSource | None, **arguments: Any) -> Case:
    """Predict the case that `inputs` are the images of, or one case of the table `inputs`."""
    from clearcbm.data.inputs import is_table, list_inputs

    if inputs is None and features is not None:
        inputs = [None] * len(open_features(features))
    items = list_inputs(inputs)
    is_from_table = len(items) == 1 and is_table(items[0])
    is_one_input = is_from_table or isinstance(inputs, Mapping)
    if arguments["case_id"] is not None and not is_from_table:
        raise InputError(f"the case {arguments['case_id']!r} can only be selected from a table: pass the table")
    cases = stream_predictions(
        state,
        items[0] if is_one_input else [items],
        features=features,
        image_column=None,
        case_column=None,
        scheduler=None,
        use_interventions=False,
        codebook=None,
        kept_columns=(),
        **arguments,
    )
    case, *other_cases = islice(cases, 2)
    if other_cases:
        remedy = f"select one with {format_option('case_id', flag='id')}" if case.case else "pass the images of one"
        raise InputError(f"the table has several cases: {remedy}")
    return case


def predict_images(
    state: ModelState,
    inputs: Iterable[PredictionInput],
    scheduler: str | None = None,
    model: CalibratedModel | None = None,
) -> Iterator[Case]:
    """Return a lazy iterator of the cases of `inputs`. `model` overrides the model of `state`.

    With a `scheduler`, Dask workers embed the images. Heat maps always use the local embedder.
    """
    from clearcbm.api.case_embedding import embed_cases
    from clearcbm.training.embedding import create_embedder

    embed = create_embedder(state.require_backbone(), state.options, scheduler) if scheduler else state.get_embedder()
    embedded_cases = embed_cases(inputs, embed, state.options.skip_unreadable)
    return _predict_embedded_cases(model or state.model, embedded_cases, state.get_embedder)


def embed_inputs(
    state: ModelState, inputs: object, root: str | Path | None, image_column: str | Sequence[str] | None, region: object
) -> FloatArray:
    """Return the (images, embedding_dim) embeddings of `inputs`. Raise `InputError` for an unreadable image."""
    from clearcbm.api.case_embedding import embed_cases
    from clearcbm.data.codebook import Codebook
    from clearcbm.data.column_mapping import encode_templates
    from clearcbm.data.inputs import InputSpec, expand_inputs
    from clearcbm.data.tables.model_tables import apply_site_codebook

    model = state.model
    column_mapping = apply_site_codebook(
        model.column_mapping, model.schema, Codebook(image=encode_templates(image_column or "") or None)
    )
    column_mapping = replace(column_mapping, case=None)
    images = expand_inputs(
        inputs, InputSpec(column_mapping, root, volumes=state.require_backbone().preprocessing.volumes), region
    )
    embeddings: list[FloatArray] = []
    if model.column_mapping.has_bags:  # a row with no image holds only cells of its case
        images = (image for image in images if image.name != "")
    for index, (image, instances, error) in enumerate(embed_cases(images, state.get_embedder())):
        if instances is None:
            raise InputError(f"{image.name or f'image {index}'}: {error}")
        embeddings.extend(instances.embeddings)
    return np.array(embeddings, dtype=np.float32).reshape(-1, model.embedding_dim)


def has_distribution_shift(model: CalibratedModel, cases: Iterable[Case]) -> bool:
    """Return whether the OOD scores of the readable `cases` differ significantly from the calibration scores."""
    rule = model.reference_target.decision_rule
    rows = [(case.batch, case.row) for case in cases if case.batch is not None]
    ood_scores = np.array([batch.ood_scores[row] for batch, row in rows])
    view_masks = [batch.view_mask[row] for batch, row in rows if batch.view_mask is not None]
    return is_shifted(rule.rows, ood_scores, None, rule.view_rows, np.array(view_masks) if view_masks else None)


def _monitor_shift(model: CalibratedModel, cases: Iterable[Case]) -> Iterator[Case]:
    """Yield `cases` unchanged, and log a warning after the last one if they show a distribution shift."""
    rule = model.reference_target.decision_rule
    shift_test = ShiftTest(rule.rows, rule.view_rows)
    for case in cases:
        if case.row == 0 and case.batch is not None:  # each batch is added once, by its first case
            shift_test.add_scores(case.batch.ood_scores, case.batch.view_mask)
        yield case
    if shift_test.is_significant():
        log.warning(SHIFT_WARNING)


def _warn_of_ungrouped_images(cases: Iterable[Case]) -> Iterator[Case]:
    """Yield `cases` unchanged, and log a warning at the second one that is a single image outside a table or list."""
    from clearcbm.data.images.bags import ImageBag

    ungrouped_count = 0
    for case in cases:
        is_ungrouped = not case.error and not isinstance(case.source, ImageBag)
        ungrouped_count += is_ungrouped
        if is_ungrouped and ungrouped_count == 2:
            log.warning(
                "This model decides on all the images of a case together, but each of these images was taken as a "
                "whole case. To group them, pass a table with the case column."
            )
        yield case


def _correct_single_case(cases: Iterator[Case], values: Mapping[str, object]) -> Iterator[Case]:
    """Apply `values` to the only element of `cases`. Raise `InputError` unless there is exactly one."""
    first_cases = list(islice(cases, 2))
    if len(first_cases) != 1:
        raise InputError(
            f"{format_option('given', flag='set')} applies to exactly one image: for several, pass a table with a "
            f"column for each value, and {format_option('readings', True)} if some are concepts"
        )
    (case,) = first_cases
    return iter([case if case.error else case.correct(values)])


def _predict_features(
    model: CalibratedModel, features: FeatureSource, inputs: object, spec: InputSpec
) -> Iterator[Case]:
    """Validate `features` against the model and the number of `inputs`, and return a lazy iterator of the cases."""
    from clearcbm.api.case_embedding import embed_cases, wrap_features
    from clearcbm.data.inputs import PredictionInput, expand_inputs, has_bags

    if isinstance(inputs, Iterator):
        inputs = list(inputs)  # they are iterated twice
    if model.views and not has_bags(inputs, spec):
        raise InputError(f"the table says which view each row of {format_option('features')} is: pass it too")
    if inputs is None:
        if spec.intervention_schema:
            raise InputError(
                f"{format_option('readings', True)} takes each row's concept cells from a table: "
                "pass the table with the features"
            )
        if spec.kept_columns:
            raise InputError(f"{format_option('keep')} copies columns of a table: pass the table with the features")
        open_features(features, embedding_dim=model.embedding_dim)
        return _predict_feature_batches(model, features, repeat(PredictionInput(None, None)))
    if has_bags(inputs, spec):
        open_features(features, embedding_dim=model.embedding_dim, validate_values=False)
        cases = list(expand_inputs(inputs, replace(spec, case_features=features)))
        return _predict_embedded_cases(model, embed_cases(cases, wrap_features), None)
    input_count = sum(1 for _ in expand_inputs(inputs, spec))
    open_features(features, input_count, model.embedding_dim)
    return _predict_feature_batches(model, features, expand_inputs(inputs, spec))


def _predict_feature_batches(
    model: CalibratedModel, features: FeatureSource, inputs: Iterator[PredictionInput]
) -> Iterator[Case]:
    for embeddings in iter_feature_batches(features, FEATURE_BATCH_SIZE):
        batch_inputs = list(islice(inputs, len(embeddings)))
        batch = _predict_batch(model, Bags.from_vectors(embeddings) if model.pooler else embeddings, batch_inputs)
        for row, item in enumerate(batch_inputs):
            edits = _format_interventions(model, item)
            images = (item.name,) if model.column_mapping.case else ()
            yield Case(item.name, model, batch, row, edits=edits, kept=item.kept_cells, images=images)


def _predict_embedded_cases(
    model: CalibratedModel, embedded_cases: Iterable[EmbeddedCase], get_embedder: Callable[[], Embedder] | None
) -> Iterator[Case]:
    for cases in _iter_case_batches(case.validate_instances(model) for case in embedded_cases):
        instances = [case.instances for case in cases if case.instances is not None]
        batch = None
        if instances:
            bags = Bags.from_cases(instances)
            readable_inputs = [case.input for case in cases if case.instances is not None]
            batch = _predict_batch(model, bags if model.pooler else bags.embeddings, readable_inputs)
        row = 0
        for case in cases:
            item = case.input
            case_id, names = case.get_names(model)
            if case.instances is None:
                yield Case(item.name, model, error=case.error, kept=item.kept_cells, case=case_id, images=names)
                continue
            yield Case(
                item.name,
                model,
                batch,
                row,
                edits=_format_interventions(model, item),
                kept=item.kept_cells,
                case=case_id,
                images=names,
                source=item.source,
                embedder=get_embedder,
                instances=case.instances if model.pooler else None,
            )
            row += 1


def _iter_case_batches(cases: Iterable[EmbeddedCase]) -> Iterator[list[EmbeddedCase]]:
    """Yield consecutive lists of `cases`, each ending as soon as it has IMAGE_BATCH_SIZE instances."""
    batch = []
    instance_count = 0
    for case in cases:
        batch.append(case)
        instance_count += len(case.instances.slots) if case.instances else 1
        if instance_count >= IMAGE_BATCH_SIZE:
            yield batch
            batch, instance_count = [], 0
    if batch:
        yield batch


def _predict_batch(
    model: CalibratedModel, embeddings: FloatArray | Bags, inputs: list[PredictionInput]
) -> PredictionBatch:
    covariates = model.covariate_indicators.build_missing_values(len(inputs))
    for row, item in enumerate(inputs):
        if item.covariates is not None:
            covariates[row] = item.covariates
    interventions = [item.interventions for item in inputs if item.interventions is not None]  # all inputs or none
    return model.predict(embeddings, covariates, np.array(interventions, dtype=np.float64) if interventions else None)


def _format_interventions(model: CalibratedModel, item: PredictionInput) -> dict[str, str]:
    if item.interventions is None:
        return {}
    return model.schema.format_interventions(model.schema.decode_interventions(item.interventions))
