"""Ridge regression with exact leave-one-group-out predictions, and the design matrix that concept trainers share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING, YES
from clearcbm.models.concepts import (
    ClassPrior,
    ClassProbe,
    ConceptPredictor,
    Layer,
    LinearConceptPredictor,
    LinearLayer,
)
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, encode_one_hot, iter_slices
from clearcbm.utils.optimize import fit_inverse_temperature

RELATIVE_PENALTIES = 10 ** np.arange(-2.5, 2.1, 0.5)  # multiples of the mean squared norm of a centered row


class GroupedRidge:
    """Ridge regressions on (rows, features) `inputs`, for any targets and penalties, from one eigendecomposition.

    Rows with the same value in `groups` are always held out together.
    """

    def __init__(self, inputs: FloatArray, groups: IntArray) -> None:
        row_count, feature_count = inputs.shape
        self.mean = inputs.mean(axis=0, dtype=np.float64).astype(np.float32)
        if row_count > feature_count:
            gram = np.zeros((feature_count, feature_count), dtype=np.float32)
            for block in iter_slices(row_count):
                centered = inputs[block] - self.mean
                gram += centered.T @ centered
            self.variances, self.axes = _compute_eigenpairs(gram)
        else:
            centered = inputs - self.mean
            self.variances, eigenvectors = _compute_eigenpairs(centered @ centered.T)
            self.axes = centered.T @ (eigenvectors / np.sqrt(self.variances))
        # Orthonormal columns. The last one is the intercept.
        self.basis = np.full((row_count, len(self.variances) + 1), row_count**-0.5, dtype=np.float32)
        whitening = self.axes / np.sqrt(self.variances)
        for block in iter_slices(row_count):
            self.basis[block, :-1] = (inputs[block] - self.mean) @ whitening
        self.penalties = (RELATIVE_PENALTIES * max(self.variances.sum() / row_count, 1e-6)).astype(np.float32)
        axis_shrinkage = self.variances / (self.variances + self.penalties[:, None])
        self.shrinkage = np.column_stack([axis_shrinkage, np.full(len(self.penalties), 1 - 1e-3, dtype=np.float32)])
        self.leverage = np.concatenate([self.basis[block] ** 2 @ self.shrinkage.T for block in iter_slices(row_count)])
        order = np.argsort(groups, kind="stable")
        group_sizes = np.bincount(groups)[groups[order]]
        # For each group size above 1, the (groups, size) row indices of the groups of that size.
        self.group_members = [
            order[group_sizes == size].reshape(-1, size) for size in np.unique(group_sizes) if size > 1
        ]

    def fit(self, targets: FloatArray, share_penalty: bool = False) -> tuple[LinearLayer, FloatArray]:
        """Return the regression for `targets`, and its leave-one-group-out predictions.

        A column's penalty minimizes its relative held-out error plus the mean over all columns. With `share_penalty`,
        it minimizes the mean alone.
        """
        target_mean = targets.mean(axis=0)
        centered = targets - target_mean
        projected = self.basis.T @ centered
        errors = np.array(
            [
                (self._compute_held_out_residuals(index, centered, projected) ** 2).mean(axis=0)
                for index in range(len(self.penalties))
            ]
        )
        relative_errors = errors / (errors.min(axis=0) + 1e-9)
        column_errors = np.zeros_like(relative_errors) if share_penalty else relative_errors
        penalty_indices = (column_errors + relative_errors.mean(axis=1, keepdims=True)).argmin(axis=0)
        held_out_predictions = np.empty_like(targets)
        for index in np.unique(penalty_indices):
            columns = penalty_indices == index
            residuals = self._compute_held_out_residuals(index, centered[:, columns], projected[:, columns])
            held_out_predictions[:, columns] = targets[:, columns] - residuals
        variances = self.variances[:, None]
        weights = self.axes @ (projected[:-1] * np.sqrt(variances) / (variances + self.penalties[penalty_indices]))
        return LinearLayer(weights, target_mean - self.mean @ weights), held_out_predictions

    def _compute_held_out_residuals(
        self, penalty_index: int, centered: FloatArray, projected: FloatArray
    ) -> FloatArray:
        """Return (I - H)^-1 times the training residuals, where H is each group's block of the hat matrix."""
        shrinkage = self.shrinkage[penalty_index]
        training_residuals = centered - self.basis @ (projected * shrinkage[:, None])
        residuals = training_residuals / np.maximum(1 - self.leverage[:, penalty_index, None], 1e-6)
        for members in self.group_members:
            group_size = members.shape[1]
            for block in iter_slices(len(members), max(1, 4096 // group_size)):
                indices = members[block]
                group_residuals = training_residuals[indices]
                factor = self.basis[indices] * np.sqrt(shrinkage)  # H = factor @ transposed
                transposed = factor.transpose(0, 2, 1)
                if group_size <= len(shrinkage):
                    residuals[indices] = np.linalg.solve(np.eye(group_size) - factor @ transposed, group_residuals)
                else:  # the Woodbury identity bounds the size of the system by the feature count
                    capacitance = np.eye(len(shrinkage)) - transposed @ factor
                    correction = factor @ np.linalg.solve(capacitance, transposed @ group_residuals)
                    residuals[indices] = group_residuals + correction
        return residuals


def _compute_eigenpairs(gram: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues and eigenvectors of `gram` in descending order, omitting those within rounding error."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    indices = np.flatnonzero(eigenvalues > max(eigenvalues[-1] * 1e-6, 1e-6))[::-1]
    return eigenvalues[indices], eigenvectors[:, indices]


class AnnotationPattern(NamedTuple):
    """Concept scores that are annotated on the same rows."""

    row_mask: BoolArray
    score_indices: IntArray


class FittedProbe(NamedTuple):
    probe: ClassProbe
    held_out_outputs: FloatArray  # (rows, classes), each from a fit without the row's group


class LabelProbe(NamedTuple):
    layer: Layer  # from the embeddings, before standardization, to the outputs for no and yes
    held_out_outputs: FloatArray  # (labeled rows, 2)


PredictorT = TypeVar("PredictorT", bound=ConceptPredictor, covariant=True)


class FittedConcepts(NamedTuple, Generic[PredictorT]):
    predictor: PredictorT
    held_out_scores: FloatArray  # (rows, score_count), each from a fit without the row's group


@dataclass(frozen=True)
class DesignMatrix:
    """The standardized embeddings of the training `rows`, and the cached quantities derived from them."""

    rows: Rows
    seed: int = 0

    @cached_property
    def _float64_mean(self) -> FloatArray:
        return self.rows.inputs.mean(axis=0, dtype=np.float64)

    @cached_property
    def mean(self) -> FloatArray:
        return self._float64_mean.astype(np.float32)

    @cached_property
    def scale(self) -> FloatArray:
        embeddings = self.rows.inputs
        sum_of_squares = sum(
            ((embeddings[block] - self._float64_mean) ** 2).sum(axis=0) for block in iter_slices(len(embeddings))
        )
        std = np.sqrt(sum_of_squares / len(embeddings))
        # Without a lower bound, a dimension that is nearly constant in training would be amplified on new images.
        min_std = max(1e-2 * np.median(std), 1e-6)
        return np.maximum(std, min_std).astype(np.float32)

    @cached_property
    def standardized(self) -> FloatArray:
        standardized = self.rows.inputs - self.mean
        standardized /= self.scale
        return standardized

    @cached_property
    def patterns(self) -> list[AnnotationPattern]:
        mask = self.rows.annotation_mask
        indices_by_pattern: dict[bytes, list[int]] = {}
        for score_index in range(mask.shape[1]):
            indices_by_pattern.setdefault(np.packbits(mask[:, score_index]).tobytes(), []).append(score_index)
        return [AnnotationPattern(mask[:, indices[0]], np.array(indices)) for indices in indices_by_pattern.values()]

    @cached_property
    def labeled_ridge(self) -> GroupedRidge:
        is_labeled = self.rows.is_labeled
        inputs = self.standardized if is_labeled.all() else self.standardized[is_labeled]
        return GroupedRidge(inputs, self.rows.groups[is_labeled])

    @cached_property
    def probe(self) -> FittedProbe:
        rows = self.rows
        targets = encode_one_hot(rows.labels[rows.is_labeled], len(rows.classes))
        layer, held_out_outputs = self.labeled_ridge.fit(targets, share_penalty=True)
        outputs = layer(self.standardized)
        outputs[rows.is_labeled] = held_out_outputs
        is_usable = rows.select_out_of_sample(rows.is_labeled)
        inverse_temperature = fit_inverse_temperature(outputs[is_usable], rows.labels[is_usable])
        return FittedProbe(ClassProbe(layer, inverse_temperature), outputs)

    def fit_label_probes(self) -> list[LabelProbe]:
        """Fit a probe for each yes/no label, with the one eigendecomposition of `labeled_ridge`.

        A row where the label is unknown has the label's mean as its target, and the known rows' deviations from that
        mean are scaled up to compensate. So the cost does not grow with the number of patterns of unknown labels.
        """
        assert self.rows.binary_labels is not None
        labels = self.rows.binary_labels[self.rows.is_labeled]
        known_counts = np.maximum((labels != MISSING).sum(axis=0), 1)
        means = (labels == YES).sum(axis=0) / known_counts
        targets = means + np.where(labels == MISSING, 0, labels - means) * len(labels) / known_counts
        layer, held_out_outputs = self.labeled_ridge.fit(targets.astype(np.float32))
        probes = []
        for weights, bias, outputs in zip(layer.weights.T / self.scale, layer.bias, held_out_outputs.T, strict=True):
            raw_bias = bias - self.mean.astype(np.float64) @ weights
            raw_layer = LinearLayer(np.column_stack([-weights, weights]), np.array([1 - raw_bias, raw_bias]))
            probes.append(LabelProbe(raw_layer, np.column_stack([1 - outputs, outputs])))
        return probes

    @property
    def class_probabilities(self) -> FloatArray:
        """The (rows, classes) held-out probabilities of the class probe."""
        return self.probe.probe.compute_probabilities(self.probe.held_out_outputs)

    def replace_annotations(self, annotations: FloatArray) -> "DesignMatrix":
        """Return a copy with other `annotations`. It shares the cached properties that do not depend on them."""
        design = DesignMatrix(replace(self.rows, annotations=annotations), self.seed)
        vars(design)["probe"] = self.probe  # evaluating it also caches the other shared properties
        vars(design).update({name: value for name, value in vars(self).items() if name not in ("rows", "patterns")})
        return design

    def build_predictor(self, layer: LinearLayer, prior: ClassPrior | None = None) -> LinearConceptPredictor:
        """Build a predictor whose `layer` maps standardized embeddings to concept logits."""
        return LinearConceptPredictor(self.mean, self.scale, layer, self.probe.probe, prior)
