"""Cases as arrays: the input of fitting, calibration and evaluation."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from clearcbm.data.bags import Bags, Pooler
from clearcbm.data.covariates import Covariate
from clearcbm.data.schema import MISSING, Concept, ConceptSchema, get_label_classes
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray

MIN_OUT_OF_SAMPLE_ROWS = 10


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Parallel arrays with one entry for each row. Indexing by a mask, a slice or indices selects rows."""

    schema: ConceptSchema
    classes: tuple[str, ...]
    inputs: FloatArray  # of the next stage: embeddings, or for a head, out-of-fold concept scores
    bags: Bags | None = None  # if a case can have several instances. Its embedding is then `pooler`'s output
    pooler: Pooler | None = None
    labels: IntArray  # indices into `classes`; MISSING for an unlabeled row
    label_names: tuple[str, ...] = ()  # of a multilabel task, whose `labels` are strata: see `data.labels`
    binary_labels: IntArray | None = None  # (rows, label_names): NO, YES or MISSING
    annotations: FloatArray  # (rows, score_count), with NaN for a missing value
    reader_annotations: FloatArray | None = None  # one reader's, where `annotations` are the mean of several
    covariate_columns: tuple[Covariate, ...] = ()
    covariates: FloatArray  # (rows, covariate_columns), with NaN for a missing value
    groups: IntArray  # equal for rows of one patient or one image, which are always held out together
    table_indices: IntArray
    is_out_of_sample: BoolArray  # False for the rows that a fine-tuned backbone was trained on
    residuals: FloatArray | None = None  # (rows, classes), for a head: the term that a residual adds to its distances

    @classmethod
    def from_scores(
        cls, scores: FloatArray, labels: IntArray, class_count: int, annotations: FloatArray | None = None
    ) -> "Rows":
        """Create independent rows of numbered boolean concepts, to train a head alone."""
        return cls(
            schema=ConceptSchema(tuple(Concept(str(column)) for column in range(scores.shape[1]))),
            classes=tuple(map(str, range(class_count))),
            inputs=scores,
            labels=labels,
            annotations=np.broadcast_to(np.float32("nan"), scores.shape) if annotations is None else annotations,
            covariates=np.empty((len(labels), 0)),
            groups=np.arange(len(labels)),
            table_indices=np.arange(len(labels)),
            is_out_of_sample=np.ones(len(labels), dtype=bool),
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: IntArray | BoolArray | slice) -> "Rows":
        return replace(
            self,
            inputs=self.inputs[selection],
            bags=None if self.bags is None else self.bags[selection],
            labels=self.labels[selection],
            binary_labels=None if self.binary_labels is None else self.binary_labels[selection],
            annotations=self.annotations[selection],
            reader_annotations=None if self.reader_annotations is None else self.reader_annotations[selection],
            covariates=self.covariates[selection],
            groups=self.groups[selection],
            table_indices=self.table_indices[selection],
            is_out_of_sample=self.is_out_of_sample[selection],
            residuals=None if self.residuals is None else self.residuals[selection],
        )

    @property
    def views(self) -> tuple[str, ...]:
        """The names of the fixed views, if `inputs` have a block for each."""
        return self.pooler.views if self.pooler else ()

    @property
    def model_inputs(self) -> FloatArray | Bags:
        """The input of a model's `predict`: the bags if there are any, and otherwise the embeddings."""
        return self.inputs if self.bags is None else self.bags

    @property
    def scores(self) -> FloatArray:
        """A head's `inputs` without the covariate indicators that follow the concept scores."""
        return self.inputs[:, : self.schema.score_count]

    @property
    def interventions(self) -> FloatArray:
        """(rows, score_count): a single reader's annotations. The same cells are missing as in `annotations`."""
        return self.annotations if self.reader_annotations is None else self.reader_annotations

    @cached_property
    def annotation_mask(self) -> BoolArray:
        """(rows, score_count): True where `annotations` is not missing."""
        return ~np.isnan(self.annotations)

    @cached_property
    def targets(self) -> FloatArray:
        """(rows, score_count): `annotations`, with 0 for a missing value."""
        return np.where(self.annotation_mask, self.annotations, np.float32(0))

    @cached_property
    def codes(self) -> IntArray:
        return self.schema.decode_annotations(self.annotations)

    @cached_property
    def is_labeled(self) -> BoolArray:
        return self.labels != MISSING

    @cached_property
    def is_annotated(self) -> BoolArray:
        return np.any(self.annotation_mask, axis=1)

    @property
    def strata(self) -> IntArray:
        """The strata of cross-validation: each combination of a class and `is_annotated`."""
        return self.labels * 2 + self.is_annotated

    def split_targets(self) -> list["Rows"]:
        """Return these rows once for each target, with its classes and labels. One class is the only target."""
        if self.binary_labels is None:
            return [self]
        return [
            replace(self, classes=get_label_classes(name), labels=labels, label_names=(), binary_labels=None)
            for name, labels in zip(self.label_names, self.binary_labels.T.astype(np.int64), strict=True)
        ]

    def select_out_of_sample(self, mask: BoolArray) -> BoolArray:
        """Restrict `mask` to out-of-sample rows, whose scores can calibrate, if MIN_OUT_OF_SAMPLE_ROWS remain."""
        restricted_mask = mask & self.is_out_of_sample
        return restricted_mask if restricted_mask.sum() >= MIN_OUT_OF_SAMPLE_ROWS else mask

    def add_residuals(self, distances: FloatArray) -> FloatArray:
        """Return a head's (rows, classes) `distances` plus any `residuals`."""
        return distances if self.residuals is None else distances + self.residuals

    def to_head_rows(self, inputs: FloatArray) -> "Rows":
        """Return the labeled rows, with `inputs` set to their concept scores and any covariate indicators."""
        return replace(self, inputs=inputs, bags=None, pooler=None)[self.is_labeled]
