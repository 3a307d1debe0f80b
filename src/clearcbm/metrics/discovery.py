"""Discovery of missing concepts: directions of the embedding that separate two classes with equal concept values.

For each class pair that loses most, the embeddings are regressed on the concept values. One candidate is the ridge
discriminant of the remainder, which sums every missing factor. The others are its independent components, which can
isolate one factor, such as a ruler. A candidate must lower the cross-validated log loss of a logistic regression.
"""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import euclidean_distances

from clearcbm.data.rows import Rows
from clearcbm.data.splits import assign_folds
from clearcbm.metrics.clinical import estimate_auroc
from clearcbm.models.concepts import LinearLayer
from clearcbm.models.interventions import apply_interventions
from clearcbm.training.concepts.probes import fit_probes
from clearcbm.training.concepts.ridge import RELATIVE_PENALTIES, DesignMatrix, GroupedRidge
from clearcbm.utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    encode_one_hot,
    factorize_values,
    sigmoid,
    subsample_indices,
    sum_by_index,
    take_per_row,
)
from clearcbm.utils.intervals import Z_95

AXIS_COUNT = 256  # principal axes of the embeddings
FOLD_COUNT = 5
MIN_CLASS_GROUPS = 10
MAX_SCREENED_PAIRS = 12
MAX_PAIRS = 6
MAX_PAIR_ROWS = 4000
COMPONENT_COUNTS = (4, 16, 64)  # few components isolate the large factors, and many the small ones
ROWS_PER_COMPONENT = 10
MAX_COMPONENTS_PER_PAIR = 2
MIN_COMPONENT_GAIN_FRACTION = 0.05  # of the gain in log loss from the whole embedding
MIN_GAIN_Z = 2.5  # standard errors by which the embedding must lower a pair's log loss
MIN_COMPONENT_Z = 1.5  # the same for a component, in a pair that has passed that test
MIN_ANNOTATED_Z = 1.0  # the same on the annotated rows alone, if some rows have no annotation
MIN_GAIN_STANDARD_ERROR = 2.0  # where the classes are already separated, a tiny gain would be significant
MAX_DIRECTIONS_PER_KIND = 3
MIN_RELATIVE_GAIN = 0.02  # of a direction, to that of the best one
MAX_CORRELATION = 0.8  # between two directions that count as distinct
EXAMPLE_PAIR_COUNT = 3
# The cost of an example pair is a weighted sum of two relative distances, minus its gap in standardized score.
CONCEPT_DISTANCE_WEIGHT = 6.0
EMBEDDING_DISTANCE_WEIGHT = 3.0
MAX_REWARDED_GAP = 3.0  # larger gaps belong to outliers
CONFOUNDER_PENALTY = 0.3
LOGISTIC_INVERSE_PENALTY = 3.0


class Gain(NamedTuple):
    """The cross-validated discrimination of two classes, without and with a direction."""

    auroc_before: float
    auroc_after: float
    margin: float  # the half-width of the 95% interval of the difference, by DeLong's method
    errors_before: int
    errors_after: int


class ClassPairLoss(NamedTuple):
    labels: tuple[int, int]
    row_count: int
    gain: Gain  # from the whole embedding, beside the concept values


@dataclass(frozen=True)
class Direction:
    """A linear function of the embedding that is higher in the class `labels[0]` than in `labels[1]`."""

    labels: tuple[int, int]
    weights: FloatArray  # (embedding_dim,)
    scores: FloatArray  # (rows,), standardized over the two classes, and held out where the labels shaped `weights`
    log_loss_gain: float  # in total
    gain_over_values: Gain  # beside the concept values
    gain_over_scores: Gain  # beside the predicted concept scores, which can leak the direction already
    example_pairs: list[tuple[int, int]]  # indices of rows with similar concept values: a high score, then a low one
    other_pairs: tuple[tuple[int, int], ...] = ()  # class pairs for which nearly the same direction was found


class DiscoveryResult(NamedTuple):
    pair_losses: list[ClassPairLoss]  # by descending loss
    directions: list[Direction]  # by descending `log_loss_gain`
    concept_values: FloatArray  # (rows, scores): the annotation or, without one, the held-out predicted value


class _Candidate(NamedTuple):
    weights: FloatArray  # over the principal axes
    scores: FloatArray  # of the pair's rows


class _Features(NamedTuple):
    """The inputs of the search, for all the training rows."""

    design: DesignMatrix
    axes: FloatArray  # (embedding_dim, axes), of the standardized embeddings
    coordinates: FloatArray  # (rows, axes)
    values: FloatArray  # concept values, then covariate indicators
    scores: FloatArray  # held-out concept scores, then covariate indicators


def discover_directions(rows: Rows, indicators: FloatArray, seed: int) -> DiscoveryResult:
    """Find what the embeddings of the training `rows` say about the class, beyond their concepts and `indicators`."""
    design = DesignMatrix(rows, seed)
    # Predicted scores can leak the class, so they would hide a missing concept. Rounded values leak far less.
    predicted_values = rows.schema.discretize_scores(fit_probes(design, use_class_prior=False).held_out_scores)
    concept_values = apply_interventions(predicted_values, rows.annotations)
    scores = fit_probes(design, use_class_prior=True).held_out_scores
    axes = design.labeled_ridge.axes[:, :AXIS_COUNT]
    value_inputs, score_inputs = (np.hstack([columns, indicators]) for columns in (concept_values, scores))
    features = _Features(design, axes, design.standardized @ axes, value_inputs, score_inputs)
    searches = [_PairSearch(features, labels) for labels in _screen_class_pairs(features)]
    searches = sorted((search for search in searches if search.has_loss), key=lambda search: -search.total_gain)
    searches = searches[:MAX_PAIRS]
    discriminants = [search.build_direction(search.discriminant) for search in searches]
    components = [search.build_direction(component) for search in searches for component in search.select_components()]
    directions: list[Direction] = []
    for candidates in (discriminants, components):  # a separate limit for each, since a component's gain is smaller
        directions = _add_distinct_directions(directions, candidates, rows.labels)
    directions.sort(key=lambda direction: -direction.log_loss_gain)
    directions = [item for item in directions if item.log_loss_gain >= MIN_RELATIVE_GAIN * directions[0].log_loss_gain]
    return DiscoveryResult([search.summarize_loss() for search in searches], directions, concept_values)


def _screen_class_pairs(features: _Features) -> list[tuple[int, int]]:
    """Return the pairs with the most held-out errors of a ridge classifier on the concepts, beyond the probe's."""
    rows = features.design.rows
    class_count = len(rows.classes)
    labels, groups = rows.labels[rows.is_labeled], rows.groups[rows.is_labeled]

    def count_errors(logits: FloatArray) -> FloatArray:
        errors = sum_by_index(labels, logits > take_per_row(logits, labels)[:, None], class_count)
        return errors + errors.T

    ridge = GroupedRidge(features.values[rows.is_labeled].astype(np.float32), groups)
    _, concept_logits = ridge.fit(encode_one_hot(labels, class_count), share_penalty=True)
    losses = count_errors(concept_logits) - count_errors(features.design.probe.held_out_outputs[rows.is_labeled])
    annotated_groups = (rows.groups[rows.is_annotated & (rows.labels == label)] for label in range(class_count))
    is_large = np.array([len(np.unique(class_groups)) >= MIN_CLASS_GROUPS for class_groups in annotated_groups])
    is_eligible = np.triu(np.outer(is_large, is_large), k=1)
    order = np.argsort(-losses[is_eligible], kind="stable")[:MAX_SCREENED_PAIRS]
    return [(first, second) for first, second in np.argwhere(is_eligible)[order].tolist()]


def _add_distinct_directions(
    selected: list[Direction], candidates: list[Direction], labels: IntArray
) -> list[Direction]:
    """Extend `selected` with the best `candidates`. One that correlates with an earlier direction is merged into it."""
    distinct = list(selected)
    for direction in sorted(candidates, key=lambda direction: -direction.log_loss_gain):
        mask = np.isin(labels, direction.labels)
        correlations = [abs(np.corrcoef(direction.scores[mask], other.scores[mask])[0, 1]) for other in distinct]
        if max(correlations, default=0) < MAX_CORRELATION:
            distinct.append(direction)
            continue
        index = int(np.argmax(correlations))
        similar = distinct[index]
        if set(direction.labels) not in map(set, (similar.labels, *similar.other_pairs)):
            distinct[index] = replace(similar, other_pairs=(*similar.other_pairs, direction.labels))
    return distinct[: len(selected) + MAX_DIRECTIONS_PER_KIND]


class _PairSample:
    """The rows at `indices`, which are of two classes, with their folds."""

    def __init__(self, features: _Features, indices: IntArray, positive_label: int) -> None:
        rows = features.design.rows
        self.indices = indices
        self.is_positive = rows.labels[indices] == positive_label
        self.groups = factorize_values(rows.groups[indices])
        row_folds = assign_folds(self.groups, self.is_positive, FOLD_COUNT, features.design.seed)
        self.fold_masks = [row_folds == fold for fold in range(FOLD_COUNT)]
        self.values = features.values[indices]
        self.concept_logits = self._cross_validate(self.values)

    def compute_gain_z(self, scores: FloatArray) -> float:
        """Compute the z statistic of the decrease in log loss from adding `scores` to the concept values."""
        return self._test_gain(self.concept_logits, self._cross_validate(self.values, scores))[1]

    def _cross_validate(self, *inputs: FloatArray) -> FloatArray:
        """Return the held-out log odds of a logistic regression on the columns of `inputs`."""
        matrix = np.column_stack(inputs).astype(np.float64)
        logits = np.empty(len(matrix))
        for is_held_out in self.fold_masks:
            classifier = LogisticRegression(C=LOGISTIC_INVERSE_PENALTY, solver="newton-cholesky")
            classifier.fit(matrix[~is_held_out], self.is_positive[~is_held_out])
            logits[is_held_out] = classifier.decision_function(matrix[is_held_out])
        return logits

    def _test_gain(self, logits_before: FloatArray, logits_after: FloatArray) -> tuple[float, float]:
        """Return the total decrease in log loss, and its z statistic over the groups."""
        signs = np.where(self.is_positive, -1, 1)
        row_gains = np.logaddexp(0, signs * logits_before) - np.logaddexp(0, signs * logits_after)
        gains = np.bincount(self.groups, row_gains) / np.bincount(self.groups)
        total = float(gains.sum())
        return total, total / max(gains.std() * np.sqrt(len(gains)), MIN_GAIN_STANDARD_ERROR)


class _PairSearch(_PairSample):
    """The search among the rows of two classes. The positive class is `labels[0]`."""

    def __init__(self, features: _Features, labels: tuple[int, int]) -> None:
        rows, seed = features.design.rows, features.design.seed
        self.features = features
        self.labels = labels
        indices = np.concatenate([_sample_class_rows(rows, label, seed) for label in labels])
        super().__init__(features, indices, labels[0])
        self.coordinate_mean = features.coordinates[self.indices].mean(axis=0)
        self.coordinates = (features.coordinates[self.indices] - self.coordinate_mean).astype(np.float64)
        self.discriminant = self._fit_discriminant()
        self.full_logits = self._cross_validate(self.values, self.discriminant.scores)
        self.total_gain, z = self._test_gain(self.concept_logits, self.full_logits)
        self.has_loss = z >= MIN_GAIN_Z and self._adds_to_annotations(self.discriminant)

    def _adds_to_annotations(self, candidate: _Candidate) -> bool:
        """Test `candidate` on the annotated rows alone. On the others, it can stand in for a known concept."""
        is_annotated = self.features.design.rows.is_annotated[self.indices]
        if is_annotated.all():
            return True
        sample = _PairSample(self.features, self.indices[is_annotated], self.labels[0])
        return sample.compute_gain_z(candidate.scores[is_annotated]) >= MIN_ANNOTATED_Z

    def summarize_loss(self) -> ClassPairLoss:
        return ClassPairLoss(self.labels, len(self.indices), self._measure_gain(self.concept_logits, self.full_logits))

    def select_components(self) -> Iterator[_Candidate]:
        """Yield the independent components that explain a large part of the loss, each given those before it."""
        components = self._find_components()
        inputs, logits = self.values, self.concept_logits
        for _ in range(min(MAX_COMPONENTS_PER_PAIR, len(components))):
            component = self._find_best_component(components, inputs, logits)
            extended_logits = self._cross_validate(inputs, component.scores)
            gain, z = self._test_gain(logits, extended_logits)
            if z < MIN_COMPONENT_Z or gain < MIN_COMPONENT_GAIN_FRACTION * self.total_gain:
                return
            if self._adds_to_annotations(component):
                yield component
            inputs, logits = np.column_stack([inputs, component.scores]), extended_logits

    def _find_components(self) -> list[_Candidate]:
        """Return the independent components of what the concept values leave of the embeddings. No label is used."""
        remainder = self.coordinates - _fit_confounders(self.values, self.coordinates)(self.values)
        principal_axes = np.linalg.eigh(remainder.T @ remainder)[1][:, ::-1]
        max_count = min(len(remainder) // ROWS_PER_COMPONENT, np.linalg.matrix_rank(remainder))
        components = []
        for count in sorted({min(count, max_count) for count in COMPONENT_COUNTS} - {0}):
            axes = principal_axes[:, :count]
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                ica = FastICA(tol=1e-3, random_state=self.features.design.seed).fit(remainder @ axes)
            components += [self._standardize(row, self.coordinates @ row) for row in ica.components_ @ axes.T]
        return components

    def _find_best_component(self, components: list[_Candidate], inputs: FloatArray, logits: FloatArray) -> _Candidate:
        """Return the component whose part beyond `inputs` correlates most with the errors of `logits`."""
        scores = np.column_stack([component.scores for component in components])
        remainder = scores - _fit_confounders(inputs, scores)(inputs)
        covariances = (self.is_positive - sigmoid(logits)) @ remainder
        return components[int(np.argmax(np.abs(covariances) / (remainder.std(axis=0) + 1e-2)))]

    def _fit_discriminant(self) -> _Candidate:
        """Fit a ridge regression of the class on the embeddings, adjusted for the concepts. Scores are held out."""
        columns = np.column_stack([self.coordinates, self.is_positive])
        penalties = RELATIVE_PENALTIES * max(self.coordinates.var(axis=0).sum(), 1e-6)

        def fit_weights(mask: BoolArray) -> tuple[FloatArray, FloatArray]:
            """Return (axes, penalties) weights, and the part of all rows' `columns` beyond the concept values."""
            remainder = columns - _fit_confounders(self.values[mask], columns[mask])(self.values)
            inputs, targets = remainder[mask, :-1], remainder[mask, -1]
            variances, axes = np.linalg.eigh(inputs.T @ inputs)
            return axes @ ((targets @ inputs @ axes)[:, None] / (variances[:, None] + penalties)), remainder

        scores = np.empty((len(columns), len(penalties)))
        errors = np.zeros(len(penalties))
        for is_held_out in self.fold_masks:
            weights, remainder = fit_weights(~is_held_out)
            scores[is_held_out] = self.coordinates[is_held_out] @ weights
            errors += np.square(remainder[is_held_out, :-1] @ weights - remainder[is_held_out, -1:]).sum(axis=0)
        index = errors.argmin()
        return self._standardize(fit_weights(np.ones(len(columns), bool))[0][:, index], scores[:, index])

    def _standardize(self, weights: FloatArray, scores: FloatArray) -> _Candidate:
        std = max(scores.std(), 1e-12)
        return _Candidate(weights / std, scores / std)

    def _measure_gain(self, logits_before: FloatArray, logits_after: FloatArray) -> Gain:
        before = estimate_auroc(logits_before, self.is_positive, self.groups)
        after = estimate_auroc(logits_after, self.is_positive, self.groups)
        assert before and after
        standard_error = np.linalg.norm((after.components.contributions - before.components.contributions).sum(axis=0))
        error_counts = (int(((logits > 0) != self.is_positive).sum()) for logits in (logits_before, logits_after))
        return Gain(before.auroc, after.auroc, Z_95 * float(standard_error), *error_counts)

    def build_direction(self, candidate: _Candidate) -> Direction:
        """Measure `candidate`, oriented so that its longer tail is positive, as a finding's presence usually is."""
        features, design = self.features, self.features.design
        if np.mean(candidate.scores**3) < 0:
            candidate = _Candidate(-candidate.weights, -candidate.scores)
        rises_with_positive = (self.is_positive - sigmoid(self.concept_logits)) @ candidate.scores > 0
        scores = (features.coordinates - self.coordinate_mean) @ candidate.weights
        scores[self.indices] = candidate.scores
        logits = self._cross_validate(self.values, candidate.scores)
        concept_scores = features.scores[self.indices]
        return Direction(
            labels=self.labels if rises_with_positive else self.labels[::-1],
            weights=features.axes @ candidate.weights / design.scale,
            scores=scores,
            log_loss_gain=self._test_gain(self.concept_logits, logits)[0],
            gain_over_values=self._measure_gain(self.concept_logits, logits),
            gain_over_scores=self._measure_gain(
                self._cross_validate(concept_scores), self._cross_validate(concept_scores, candidate.scores)
            ),
            example_pairs=self._select_example_pairs(candidate.scores, self.is_positive == rises_with_positive),
        )

    def _select_example_pairs(self, scores: FloatArray, is_high_class: BoolArray) -> list[tuple[int, int]]:
        """Match rows of the two classes that have the same concept values and similar embeddings, but distant `scores`.

        No group appears twice.
        """
        high, low = np.flatnonzero(is_high_class), np.flatnonzero(~is_high_class)
        score_gaps = scores[high, None] - scores[low]
        costs = (
            CONCEPT_DISTANCE_WEIGHT * _compute_relative_distances(self.values[high], self.values[low])
            + EMBEDDING_DISTANCE_WEIGHT * _compute_relative_distances(self.coordinates[high], self.coordinates[low])
            - np.minimum(score_gaps, MAX_REWARDED_GAP)
        )
        costs[score_gaps <= 0] = np.inf
        pairs: list[tuple[int, int]] = []
        while len(pairs) < EXAMPLE_PAIR_COUNT and np.isfinite(costs).any():
            high_index, low_index = np.unravel_index(costs.argmin(), costs.shape)
            pair = [high[high_index], low[low_index]]
            pairs.append((int(self.indices[pair[0]]), int(self.indices[pair[1]])))
            is_used = np.isin(self.groups, self.groups[pair])
            costs[is_used[high, None] | is_used[low]] = np.inf
        return pairs


def _sample_class_rows(rows: Rows, label: int, seed: int) -> IntArray:
    """Sample the indices of up to half of `MAX_PAIR_ROWS` rows of the class `label`, annotated ones first."""
    max_count = MAX_PAIR_ROWS // 2
    annotated, unannotated = (
        np.flatnonzero((rows.labels == label) & mask) for mask in (rows.is_annotated, ~rows.is_annotated)
    )
    sample = subsample_indices(annotated, max_count, seed)
    return np.concatenate([sample, subsample_indices(unannotated, max_count - len(sample), seed)])


def _fit_confounders(confounders: FloatArray, targets: FloatArray) -> LinearLayer:
    """Regress the columns of `targets` on `confounders`, with a small penalty for those that are collinear."""
    mean = confounders.mean(axis=0)
    centered = confounders - mean
    gram = centered.T @ centered + CONFOUNDER_PENALTY * np.eye(len(mean))
    weights = np.linalg.solve(gram, centered.T @ targets)
    return LinearLayer(weights, targets.mean(axis=0) - mean @ weights)


def _compute_relative_distances(first: FloatArray, second: FloatArray) -> FloatArray:
    """Compute the Euclidean distances between the rows of `first` and of `second`, divided by their mean."""
    distances = euclidean_distances(first, second)
    return distances / max(distances.mean(), 1e-12)
