"""Active learning for `annotate`: the choice of the next image, and learning curves that refit in the background."""

import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.data.splits import TEST, TRAIN
from clearcbm.metrics.concepts import compute_concept_metrics
from clearcbm.metrics.schema import ConceptMetrics, is_determined_by_class
from clearcbm.models.options import FitOptions
from clearcbm.server.annotation import AnnotationService, compute_row_groups, get_row_content_ids
from clearcbm.server.event_store import Review
from clearcbm.training.concepts.probes import fit_probes
from clearcbm.training.concepts.ridge import DesignMatrix, FittedConcepts
from clearcbm.training.embedding import Embeddings, RowEmbedder, create_embedder, resolve_dataset_backbone
from clearcbm.training.heads.frequencies import compute_concept_frequencies
from clearcbm.training.suggestions import select_informative_rows
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray
from clearcbm.utils.errors import InputError
from clearcbm.utils.progress import log

MIN_TRAIN_ANNOTATIONS = 5  # per concept
MIN_TEST_ANNOTATIONS = 20  # with fewer, a concept's status is dominated by sampling noise
CURVE_FRACTIONS = (0.25, 0.5, 1)  # of the training annotations
PLATEAU_THRESHOLD = 0.02  # the metric gain from doubling the annotations

TRAIN_TEST_RATIO = 2
MAX_TEST_CASES = 200  # further annotations are more useful as training rows
QUERY_BATCH_SIZE = 10  # images are selected in batches, for diversity
MIN_PENDING_QUERIES = 3
POLL_INTERVAL_SECONDS = 1.0
LEASE_SECONDS = 600  # how long a scheduled image is reserved for its session

STATUS_TOO_FEW = "Too few images to tell"
STATUS_TOO_RARE = "A value is too rare to tell"
STATUS_DETERMINED_BY_CLASS = "The class determines it, so it cannot be judged"
STATUS_UNRELIABLE = "Not reliable yet"
STATUS_IMPROVING = "Still improving"
STATUS_PLATEAU = "Little gain from the last half"


class CurvePoint(NamedTuple):
    annotation_count: int
    metric_value: float


@dataclass(frozen=True)
class LearningCurve:
    """The test metric of one concept by number of training annotations. Every point uses the same test images."""

    concept_name: str
    metric_name: str  # "F1", or "Correlation" for a graded concept
    train_count: int
    test_count: int
    points: list[CurvePoint]
    baseline_f1: float | None  # of always predicting the most frequent value
    status: str
    unseen_values: list[str]  # values that no training image has yet

    def to_dict(self) -> dict[str, object]:
        return {
            "name": self.concept_name,
            "measure": self.metric_name,
            "trained": self.train_count,
            "scored": self.test_count,
            "curve": [{"annotations": point.annotation_count, "quality": point.metric_value} for point in self.points],
            "guessing": self.baseline_f1,
            "verdict": self.status,
            "unseen": self.unseen_values,
        }


class ConceptLearner:
    """Fits the concepts with the default method of `fit`, and evaluates them on disjoint test rows."""

    def __init__(self, train_rows: Rows, test_rows: Rows, seed: int) -> None:
        self._design = DesignMatrix(train_rows, seed)
        self._test_rows = test_rows
        self._scores = np.full(train_rows.annotations.shape, 0.5, dtype=np.float32)

    def fit_curves(
        self, train_annotations: FloatArray, annotation_order: IntArray, test_annotations: FloatArray
    ) -> list[LearningCurve]:
        """Return each concept's learning curve. `annotation_order` lists annotated training rows, earliest first."""
        schema = self._test_rows.schema
        test_rows = replace(self._test_rows, annotations=test_annotations)
        test_rows = test_rows[test_rows.is_annotated]
        points: dict[str, list[CurvePoint]] = {name: [] for name in schema.names}
        metrics: dict[str, ConceptMetrics] = {}
        for fraction in CURVE_FRACTIONS:
            row_indices = annotation_order[: round(fraction * len(annotation_order))]
            design = self._design.replace_annotations(_select_annotations(train_annotations, row_indices))
            if not design.rows.is_annotated.any():
                continue
            fitted = fit_probes(design, use_class_prior=True)
            counts = design.rows.annotation_mask[:, schema.score_offsets].sum(axis=0)
            self._scores = np.where(counts[schema.concept_indices] > 0, fitted.held_out_scores, np.float32(0.5))
            metrics = _compute_test_metrics(design, fitted, test_rows)
            for name, concept_metrics in metrics.items():
                metric_value = concept_metrics.get("correlation", concept_metrics["f1"])
                if metric_value is not None:
                    points[name].append(CurvePoint(int(counts[schema.get_index(name)]), metric_value))
        train_codes = schema.decode_annotations(train_annotations)
        test_counts = (test_rows.codes != MISSING).sum(axis=0)
        curves = []
        for index, concept in enumerate(schema.concepts):
            final_metrics = metrics.get(concept.name)
            values = () if concept.range else concept.values
            curves.append(
                LearningCurve(
                    concept_name=concept.name,
                    metric_name="Correlation" if concept.range else "F1",
                    train_count=int((train_codes[:, index] != MISSING).sum()),
                    test_count=int(test_counts[index]),
                    points=points[concept.name],
                    baseline_f1=final_metrics["constant_f1"] if final_metrics and not concept.range else None,
                    status=_get_status(final_metrics, points[concept.name]),
                    unseen_values=[value for code, value in enumerate(values) if code not in train_codes[:, index]],
                )
            )
        return curves

    def select_queries(self, is_excluded: BoolArray, count: int) -> IntArray:
        """Return the indices of up to `count` training rows that are not excluded, most informative first."""
        annotations = np.where(is_excluded[:, None], np.float32(0), np.full_like(self._scores, np.nan))
        return select_informative_rows(self._design.replace_annotations(annotations), self._scores, count)


class ActiveLearningScheduler:
    """Schedules actively selected training images, interleaved with a random sample of test images."""

    def __init__(self, service: AnnotationService, options: FitOptions) -> None:
        self.service = service
        self.curves: list[LearningCurve] = []
        self._refit_error: str | None = None
        self._fitted_revision = -1
        self._pending_queries: list[str] = []  # content ids
        self._leases: dict[str, tuple[str | None, float]] = {}  # (session id, start time) by content id

        embeddings = _embed_images(service, options)
        table = service.export_table
        content_ids = get_row_content_ids(table)
        splits = np.array([table.get_split(row) for row in table.rows])
        is_first_occurrence = np.zeros(len(content_ids), dtype=bool)
        is_first_occurrence[np.unique(content_ids, return_index=True)[1]] = True
        is_usable = is_first_occurrence & embeddings.is_readable & (np.array(content_ids) != "")
        is_labeled = service.inputs.dataset.labels >= 0
        # As in `fit`, a test image is excluded if another split has the same pixels.
        is_leaked = np.isin(embeddings.fingerprints, embeddings.fingerprints[splits != TEST])
        train_indices = np.flatnonzero(is_usable & (splits == TRAIN))
        test_indices = np.flatnonzero(is_usable & (splits == TEST) & is_labeled & ~is_leaked)
        labeled_train_count = int(is_labeled[train_indices].sum())
        if labeled_train_count < 2 or not test_indices.size:
            raise InputError(
                f"{service.inputs.table_path} has too few labelled rows: annotation needs at least 2 in the "
                f"train split and 1 in the test split, and there are {labeled_train_count} and {test_indices.size}"
            )
        test_indices = np.random.default_rng(service.seed).permutation(test_indices)
        self._train_ids = [content_ids[index] for index in train_indices]
        self._shuffled_train_ids = sorted(self._train_ids)  # the order of hashes is pseudorandom
        self._test_ids = [content_ids[index] for index in test_indices]
        self._table_values = {
            content_id: self._read_table_values(content_id) for content_id in (*self._train_ids, *self._test_ids)
        }
        groups = compute_row_groups(table)
        train_rows = self._build_rows(train_indices, embeddings, groups)
        test_rows = self._build_rows(test_indices, embeddings, groups)
        self._learner = ConceptLearner(train_rows, test_rows, service.seed)
        self._refit_learner()

    def start_refit_thread(self) -> None:
        threading.Thread(target=self._run_refit_loop, daemon=True).start()

    def get_progress(self) -> dict[str, object]:
        """Return the response body of /api/quality."""
        reviews = self.service.get_reviews()
        return {
            "training": self._count_completed(self._train_ids, reviews),
            "scoring": self._count_completed(self._test_ids, reviews),
            "refitting": self.service.revision != self._fitted_revision,
            "problem": self._refit_error,
            "concepts": [curve.to_dict() for curve in self.curves],
        }

    def schedule_next_case(self, session_id: str | None, current_case_id: str | None = None) -> str | None:
        """Lease the case to annotate after `current_case_id` and return its id, or None if all are completed."""
        service = self.service
        with service.lock:
            reviews = service.get_reviews()
            current_entry = service.entries.get(current_case_id or "")
            current_id = current_entry.content_id if current_entry else None
            test_count = self._count_completed(self._test_ids, reviews, current_id)
            train_count = self._count_completed(self._train_ids, reviews, current_id)
            train_ids = [*self._pending_queries, *self._shuffled_train_ids]  # queries can run out between refits
            needs_test_case = test_count < min(train_count // TRAIN_TEST_RATIO, MAX_TEST_CASES)
            candidate_ids = [*self._test_ids, *train_ids] if needs_test_case else [*train_ids, *self._test_ids]
            next_id = self._find_available(candidate_ids, reviews, session_id, current_id)
            for content_id in filter(None, (current_id, next_id)):
                self._leases[content_id] = session_id, time.monotonic()
            return service.case_ids_by_content[next_id][0] if next_id else None

    def _refit_learner(self) -> None:
        revision = self.service.revision
        reviews = self.service.get_reviews()
        train_annotations = self._encode_annotations(self._train_ids, reviews)
        test_annotations = self._encode_annotations(self._test_ids, reviews)
        first_event_ids = [
            reviews[content_id].events[0].id if content_id in reviews else 0 for content_id in self._train_ids
        ]
        order = np.argsort(first_event_ids, kind="stable")
        order = order[~np.isnan(train_annotations[order]).all(axis=1)]
        self.curves = self._learner.fit_curves(train_annotations, order, test_annotations)
        queries = [content_id for content_id in self._pending_queries if not self._is_completed(content_id, reviews)]
        if len(queries) < MIN_PENDING_QUERIES:
            is_excluded = np.array(
                [content_id in queries or self._is_completed(content_id, reviews) for content_id in self._train_ids]
            )
            queries += [self._train_ids[index] for index in self._learner.select_queries(is_excluded, QUERY_BATCH_SIZE)]
        self._pending_queries = queries
        self._fitted_revision = revision

    def _run_refit_loop(self) -> None:
        while True:
            time.sleep(POLL_INTERVAL_SECONDS)
            try:
                if self.service.revision != self._fitted_revision:
                    self._refit_learner()
                    self._refit_error = None
            except (
                OSError,
                ValueError,
                ArithmeticError,
            ) as error:  # the page shows it, and annotation continues
                if self._refit_error is None:
                    log.exception("The refit failed.")
                self._refit_error = f"The metrics are out of date, because the refit failed: {error}"

    def _find_available(
        self, content_ids: Sequence[str], reviews: Mapping[str, Review], session_id: str | None, current_id: str | None
    ) -> str | None:
        """Return the first incomplete item of `content_ids`, preferring those that no other session has leased."""
        first_leased_id = None
        for content_id in content_ids:
            is_registered = bool(self.service.case_ids_by_content[content_id])
            if content_id == current_id or not is_registered or self._is_completed(content_id, reviews):
                continue
            lease_holder, lease_start = self._leases.get(content_id, (session_id, 0))
            if lease_holder == session_id or time.monotonic() - lease_start > LEASE_SECONDS:
                return content_id
            first_leased_id = first_leased_id or content_id
        return first_leased_id

    def _is_completed(self, content_id: str, reviews: Mapping[str, Review]) -> bool:
        if content_id in reviews and reviews[content_id].is_finished:
            return True
        return len(self._get_concept_values(content_id, reviews)) == len(self.service.field_schema.concept_schema)

    def _count_completed(
        self, content_ids: Sequence[str], reviews: Mapping[str, Review], current_id: str | None = None
    ) -> int:
        """Count the completed items of `content_ids`, treating `current_id` as completed."""
        return sum(content_id == current_id or self._is_completed(content_id, reviews) for content_id in content_ids)

    def _read_table_values(self, content_id: str) -> dict[str, str]:
        table = self.service.export_table
        names = self.service.field_schema.concept_schema.names
        return {name: values[0] for name in names if (values := table.get_case_values(content_id, name))}

    def _get_concept_values(self, content_id: str, reviews: Mapping[str, Review]) -> Mapping[str, str]:
        """Return the concept values that an export would write for `content_id`."""
        if content_id not in reviews:
            return self._table_values[content_id]
        review = reviews[content_id]
        export_timestamp = self.service.export_table.get_export_timestamp(content_id)
        values = dict(self._table_values[content_id])
        for name in self.service.field_schema.concept_schema.names:
            if name not in review.agreed_values:
                continue
            if name not in values or values[name] in review.get_replaceable_values(name, export_timestamp):
                values[name] = review.agreed_values[name]
        return values

    def _encode_annotations(self, content_ids: Sequence[str], reviews: Mapping[str, Review]) -> FloatArray:
        schema = self.service.field_schema.concept_schema
        annotations = np.full((len(content_ids), schema.score_count), np.nan, dtype=np.float32)
        for row_index, content_id in enumerate(content_ids):
            for name, value in self._get_concept_values(content_id, reviews).items():
                concept_index = schema.get_index(name)
                concept = schema.concepts[concept_index]
                with suppress(InputError):  # the value has since been removed from the codebook
                    scores = concept.encode_scores(concept.parse_value(value))
                    annotations[row_index, schema.score_slices[concept_index]] = scores
        return annotations

    def _build_rows(self, indices: IntArray, embeddings: Embeddings, groups: IntArray) -> Rows:
        field_schema = self.service.field_schema
        return Rows(
            schema=field_schema.concept_schema,
            classes=field_schema.classes,
            inputs=embeddings.select_vectors(indices),
            labels=self.service.inputs.dataset.labels[indices].astype(np.int64),
            annotations=np.full((len(indices), field_schema.concept_schema.score_count), np.nan, dtype=np.float32),
            covariates=np.empty((len(indices), 0)),
            groups=groups[indices],
            table_indices=indices,
            is_out_of_sample=np.ones(len(indices), dtype=bool),
        )


def _embed_images(service: AnnotationService, options: FitOptions) -> Embeddings:
    """Embed all rows as `fit` does, so that it gets cache hits, and set `service.backbone` for displaying images."""
    dataset = service.inputs.dataset
    service.backbone = backbone = resolve_dataset_backbone(dataset, options)
    embed_rows = RowEmbedder(lambda: create_embedder(backbone, options, None), options.skip_unreadable)
    return embed_rows(dataset, np.arange(len(dataset)))


def _select_annotations(annotations: FloatArray, row_indices: IntArray) -> FloatArray:
    """Return `annotations` with NaN outside `row_indices`, and in columns with under MIN_TRAIN_ANNOTATIONS left."""
    selected = np.full_like(annotations, np.nan)
    selected[row_indices] = annotations[row_indices]
    selected[:, (~np.isnan(selected)).sum(axis=0) < MIN_TRAIN_ANNOTATIONS] = np.nan
    return selected


def _compute_test_metrics(design: DesignMatrix, fitted: FittedConcepts, test_rows: Rows) -> dict[str, ConceptMetrics]:
    """Compute the metrics of the concepts that have annotations in both `design` and `test_rows`."""
    if not len(test_rows):
        return {}
    train_rows = design.rows
    schema = train_rows.schema
    scores, _ = fitted.predictor.predict_concepts(test_rows.inputs, schema)
    frequencies = compute_concept_frequencies(train_rows.to_head_rows(fitted.held_out_scores))
    prior_fractions = fitted.predictor.compute_prior_fractions(test_rows.inputs, schema)
    metrics = compute_concept_metrics(test_rows, scores, frequencies, prior_fractions)
    is_trained = np.any(train_rows.annotation_mask[:, schema.score_offsets], axis=0)
    return {name: concept_metrics for name, concept_metrics in metrics.items() if is_trained[schema.get_index(name)]}


def _get_status(metrics: ConceptMetrics | None, points: list[CurvePoint]) -> str:
    if metrics is None or metrics["rows"] < MIN_TEST_ANNOTATIONS:
        return STATUS_TOO_FEW
    if metrics["trusted"] is None:
        return STATUS_DETERMINED_BY_CLASS if is_determined_by_class(metrics) else STATUS_TOO_RARE
    if not metrics["trusted"]:
        return STATUS_UNRELIABLE
    has_doubled = len(points) > 1 and points[-1].annotation_count >= 1.5 * points[-2].annotation_count
    has_plateaued = has_doubled and points[-1].metric_value - points[-2].metric_value < PLATEAU_THRESHOLD
    return STATUS_PLATEAU if has_plateaued else STATUS_IMPROVING
