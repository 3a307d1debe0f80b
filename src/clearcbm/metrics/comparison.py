"""Paired comparison of a model with a column of classes, a column of scores or another model. A group counts once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights, count_groups
from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.calibration.referral import compute_risk
from clearcbm.data.column_values import CODEBOOK_HINT, is_accepted
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import read_covariates
from clearcbm.data.numeric_values import MAX_GRADES, describe_missing_codes, find_missing_codes, parse_numbers
from clearcbm.data.rows import Rows
from clearcbm.data.schema import MISSING
from clearcbm.data.tables.columns import Column
from clearcbm.data.text import find_name_index, parse_number, to_key, to_natural_sort_key
from clearcbm.metrics.classification import compute_outcome_weights
from clearcbm.metrics.clinical import DelongComponents, compute_auroc, compute_placements
from clearcbm.metrics.grades import estimate_kappa_difference
from clearcbm.metrics.schema import Comparison, Interval
from clearcbm.metrics.scored import widen_intervals
from clearcbm.training.embedding import RowEmbedder
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, encode_one_hot, factorize_values, take_per_row
from clearcbm.utils.errors import InputError, format_list, format_option
from clearcbm.utils.intervals import Z_95
from clearcbm.utils.progress import log

MIN_ORIENTATION_ROWS = 10  # of each outcome, to infer a score's direction from rows that are not compared
OFF_SCALE_ALPHA = 0.001
GRADE_PATTERN = re.compile(r"(\d{1,9})(?:\.0)? ?([a-z]?)")

Direction = Literal["stated", "other rows", "same rows"]

MIN_GROUPS_PER_CLASS = 3  # for the variance of an AUROC
MAX_PERMUTATION_GROUPS = 200  # with more discordant groups, the normal approximation is as accurate as sampling
PERMUTATION_COUNT = 19_999
TIE_TOLERANCE = 1e-9
MAX_KAPPA_DIFFERENCE = 2.0


@dataclass(frozen=True, kw_only=True)
class ComparatorOutputs:
    """A comparator's outputs for the evaluated rows."""

    kind: Literal["classes", "score", "model"]
    name: str
    values: FloatArray  # (rows, 1) scores, or else (rows, classes) votes; NaN for a row that cannot be compared
    high_score_classes: tuple[int, ...] = ()  # for a score: the classes that higher values indicate
    direction: Direction | None = None  # the source of `high_score_classes`

    @property
    def is_comparable(self) -> BoolArray:
        return ~np.isnan(self.values[:, 0])


@dataclass(frozen=True)
class ClassComparator:
    name: str
    votes: FloatArray  # (table rows, classes): the fraction of a case's readers who chose each class

    def get_outputs(self, table_indices: IntArray) -> ComparatorOutputs:
        return ComparatorOutputs(kind="classes", name=self.name, values=self.votes[table_indices])


@dataclass(frozen=True)
class ScoreComparator:
    name: str
    scores: FloatArray  # (table rows,): the mean over a case's readers
    outcome_classes: tuple[tuple[int, ...], tuple[int, ...]]  # the classes of outcomes 0 and 1
    outcomes: IntArray  # (table rows,): 0 or 1 on each case's first row, and otherwise MISSING
    high_score_outcome: int | None  # None if the user did not state it

    def get_outputs(self, table_indices: IntArray) -> ComparatorOutputs:
        scores = self.scores[table_indices, None]
        outputs = ComparatorOutputs(
            kind="score", name=self.name, values=scores, high_score_classes=self.outcome_classes[0]
        )
        if self.high_score_outcome is not None:
            stated_classes = self.outcome_classes[self.high_score_outcome]
            return replace(outputs, high_score_classes=stated_classes, direction="stated")
        is_usable = (self.outcomes != MISSING) & ~np.isnan(self.scores)
        is_other_row = is_usable & ~np.isin(np.arange(len(is_usable)), table_indices)
        # Inferring the direction from the compared rows biases the score's AUROC upward, so other rows are preferred.
        if self._has_both_outcomes(is_other_row, min_rows=MIN_ORIENTATION_ROWS):
            inferred_classes = self._infer_high_score_classes(is_other_row)
            return replace(outputs, high_score_classes=inferred_classes, direction="other rows")
        if self._has_both_outcomes(is_usable, min_rows=1):
            return replace(outputs, high_score_classes=self._infer_high_score_classes(is_usable), direction="same rows")
        return outputs

    def _has_both_outcomes(self, mask: BoolArray, min_rows: int) -> bool:
        return bool(np.bincount(self.outcomes[mask], minlength=2).min() >= min_rows)

    def _infer_high_score_classes(self, mask: BoolArray) -> tuple[int, ...]:
        return self.outcome_classes[compute_auroc(self.scores[mask], self.outcomes[mask] == 1) >= 0.5]


@dataclass(frozen=True)
class ModelComparator:
    model: CalibratedModel
    data: Dataset  # the same table, with the regions or features that `model` takes
    embed: RowEmbedder
    class_indices: IntArray  # maps the class indices of `model` to those of the evaluated model

    def get_outputs(self, table_indices: IntArray) -> ComparatorOutputs:
        embeddings = self.embed(self.data, table_indices)
        index = self.model.fingerprint_index
        identities = index.compute_identities(embeddings.fingerprints, self.data.groups, table_indices)
        is_in_sample = np.isin(identities, np.append(index.training_digests, index.calibration_digests)).any(axis=1)
        covariates = read_covariates(self.data, self.model.covariate_indicators.covariates)[table_indices]
        predictions = self.model.predict(embeddings.model_inputs, covariates)
        votes = encode_one_hot(self.class_indices[predictions.predicted_classes], len(self.class_indices))
        values = np.where((is_in_sample | ~embeddings.is_readable)[:, None], np.nan, votes.astype(np.float64))
        return ComparatorOutputs(kind="model", name="the other model", values=values)


Comparator = ClassComparator | ScoreComparator | ModelComparator


def build_model_comparator(
    model: CalibratedModel, data: Dataset, embed: RowEmbedder, classes: tuple[str, ...]
) -> ModelComparator:
    """Build a comparator from `model`, which must have the same `classes` as the evaluated model."""
    if sorted(map(to_key, model.classes)) != sorted(map(to_key, classes)):
        raise InputError(
            f"{format_option('against')}: the other model's classes are {format_list(model.classes)}, and this "
            f"model's are {format_list(classes)}. Only models with the same classes can be compared"
        )
    if model.column_mapping.group and data.groups is None:
        log.warning(
            f"{data.name} has no group column, so the patients that trained the other model cannot be excluded. "
            f"Pass {format_option('group', model.column_mapping.group)}"
        )
    read_covariates(data, model.covariate_indicators.covariates)  # raises for a missing column, before any embedding
    class_indices = np.array([find_name_index(name, classes, "class") for name in model.classes])
    return ModelComparator(model, data, embed, class_indices)


def build_column_comparator(
    data: Dataset, name: str, high_score_class: str | None, classes: tuple[str, ...], positive: tuple[int, ...]
) -> Comparator:
    """Build a comparator from the column `name` of the pooled `data`.

    The column is read as classes if it has class names or text, unless `high_score_class` is given; else as a score.
    """
    column = data.column(name)
    option = format_option("against", column.name)
    if column is data.label:
        raise InputError(f"{option}: that is the label column. Pass a column of predictions, such as a reader's")
    if not column.is_filled.any():
        raise InputError(f"{option}: every value of the column is missing")
    class_indices = {to_key(class_name): index for index, class_name in enumerate(classes)}
    has_only_class_names = all(to_key(value) in class_indices for value in column.values)
    numbers = parse_numbers(column.values)
    if high_score_class is None and (has_only_class_names or None in numbers):
        return _build_class_comparator(data, column, class_indices, classes)
    if None in numbers and (ranks := _rank_grades(column)):
        numbers = [*ranks]
    if None in numbers:
        non_numeric = (repr(value) for value, number in zip(column.values, numbers, strict=True) if number is None)
        raise InputError(f"{option}: a score must be a number, not {format_list(non_numeric)}")
    if len(classes) != 2 and not positive:
        raise InputError(
            f"{option}: a score is compared by AUROC, which needs two classes, and there are {len(classes)}. "
            f"Fit with {format_option('positive')}, merge classes in a codebook, or pass a column of classes"
        )
    positive = positive or (1,)
    class_outcomes = {key: int(index in positive) for key, index in class_indices.items()}
    outcomes = data.label.map_codes([class_outcomes.get(to_key(class_name), MISSING) for class_name in data.classes])
    _reject_missing_codes(data, column, outcomes)
    scores = np.array([*numbers, np.nan], dtype=np.float64)[column.codes, None]
    high_score_outcome = None
    if high_score_class is not None:
        high_score_outcome = int(find_name_index(high_score_class, classes, "class") in positive)
    return ScoreComparator(
        name=column.name,
        scores=_average_over_readers(data, scores)[:, 0],
        outcome_classes=(tuple(index for index in class_indices.values() if index not in positive), positive),
        outcomes=np.where(data.is_repeat, MISSING, outcomes),
        high_score_outcome=high_score_outcome,
    )


def _reject_missing_codes(data: Dataset, column: Column, outcomes: IntArray) -> None:
    """Raise if a value of a score `column` may mean "not assessed". `outcomes` are 0, 1 or MISSING for each row."""
    grades = [
        float(match[1]) if (match := GRADE_PATTERN.fullmatch(to_key(value))) else parse_number(value)
        for value in column.values
    ]
    codes = find_missing_codes(column.values, grades, column.value_counts.tolist())
    scores = np.array([*grades, None], dtype=np.float64)[column.codes]
    if _is_zero_off_scale(column.name, scores, outcomes):
        codes += [value for value, grade in zip(column.values, grades, strict=True) if grade == 0]
    codes = [code for code in dict.fromkeys(codes) if not is_accepted(column.name, data.column_mapping.accept, code)]
    if codes:
        message = describe_missing_codes(column.name, codes, "which may not be a point on its scale")
        raise InputError(f"{format_option('against', column.name)}: {message}. {CODEBOOK_HINT}")


def _is_zero_off_scale(column_name: str, scores: FloatArray, outcomes: IntArray) -> bool:
    """Detect a grade of 0 that means "incomplete", from the scale's name, a gap after it, or its rows' `outcomes`."""
    grades = np.unique(scores[scores >= 0])
    if not 2 < len(grades) <= MAX_GRADES or grades[0] != 0 or (grades % 1).any():
        return False
    if "rads" in to_key(column_name) or (len(grades) > 3 and grades[1] > np.diff(grades[1:]).max()):
        return True
    is_labeled = outcomes != MISSING
    is_graded = is_labeled & (scores > 0)
    if len(np.unique(outcomes[is_graded])) < 2:
        return False
    from scipy.stats import fisher_exact

    # On an ordinal scale, grade 0 does not have the high-scoring outcome more often than the next grade does.
    has_high_outcome = outcomes == int(compute_auroc(scores[is_graded], outcomes[is_graded] == 1) >= 0.5)
    counts = [np.bincount(has_high_outcome[is_labeled & (scores == grade)], minlength=2) for grade in grades[:2]]
    return bool(fisher_exact(counts, alternative="less").pvalue < OFF_SCALE_ALPHA)


def _rank_grades(column: Column) -> list[float] | None:
    """Rank grades such as BI-RADS 3, 4a, 4b and 5. Return None if the order is undefined, as for 4 beside 4a."""
    matches = [GRADE_PATTERN.fullmatch(to_key(value)) for value in column.values]
    grades = [(int(match[1]), match[2]) for match in matches if match]
    is_ambiguous = any((number, "") in grades for number, letter in grades if letter)
    if len(grades) < len(matches) or is_ambiguous:
        return None
    order = format_list(sorted(column.values, key=to_natural_sort_key), 20)
    log.warning(f"{format_option('against', column.name)}: the grades are ranked in the order {order}.")
    return [float(sorted(grades).index(grade)) for grade in grades]


def _build_class_comparator(
    data: Dataset, column: Column, class_indices: dict[str, int], classes: tuple[str, ...]
) -> ClassComparator:
    """Build a comparator from a `column` of class names, recoded by the codebook as the label column is."""
    option = format_option("against", column.name)
    recoding = data.column_mapping.classes
    recoded_values = {
        value: recoding.match_target(value) or value for value in column.values if to_key(value) not in class_indices
    }
    unknown_values = [repr(value) for value, name in recoded_values.items() if to_key(name) not in class_indices]
    has_numbers = any(parse_number(value) is not None for value in recoded_values)
    if unknown_values or (has_numbers and not all(map(recoding.has_literal, recoded_values))):
        non_numeric = [repr(value) for value in recoded_values if parse_number(value) is None]
        raise InputError(
            f"{option}: the column's cells must all be classes ({format_list(classes)}) or all be numbers. Invalid: "
            f"{format_list(non_numeric if has_numbers else unknown_values)}. Correct them, or mark them as missing "
            f"with {format_option('unknown')}. For grades such as 4a, add the class that higher grades indicate: "
            f"{format_option('against', f'{column.name}:CLASS')}"
        )
    if recoded_values:
        pairs = format_list((f"{value!r} as {name}" for value, name in recoded_values.items()), 20)
        log.warning(f"{option}: the codebook's classes recode {pairs}.")
    labels = column.map_codes([class_indices[to_key(recoded_values.get(value, value))] for value in column.values])
    votes = np.where(column.is_filled[:, None], encode_one_hot(labels, len(classes)).astype(np.float64), np.nan)
    return ClassComparator(column.name, _average_over_readers(data, votes))


def _average_over_readers(data: Dataset, values: FloatArray) -> FloatArray:
    return values if data.pooling is None else data.pooling.average_annotations(values)


def get_comparator_outputs(comparator: Comparator, rows: Rows) -> ComparatorOutputs:
    """Return the outputs of `comparator` for `rows`, or raise if too few are comparable. It can run before a fit."""
    outputs = comparator.get_outputs(rows.table_indices)
    is_comparable = outputs.is_comparable
    if not is_comparable.any() and outputs.kind == "model":
        raise InputError(
            f"{format_option('against')}: every evaluated row, or its group, trained or calibrated the other model. "
            "Compare on rows that neither model used, such as those marked test in a split column"
        )
    option = format_option("against", outputs.name)
    if not is_comparable.any():
        raise InputError(f"{option}: the value is missing in every evaluated row")
    if outputs.kind == "score":
        is_high_score_class = np.isin(np.arange(len(rows.classes)), outputs.high_score_classes)
        for class_mask in (is_high_score_class, ~is_high_score_class):
            group_count = len(np.unique(rows.groups[is_comparable & class_mask[rows.labels]]))
            if group_count < MIN_GROUPS_PER_CLASS:
                class_names = " or ".join(compress(rows.classes, class_mask))
                raise InputError(
                    f"{option}: comparing AUROCs needs {MIN_GROUPS_PER_CLASS} evaluated rows or groups of each class "
                    f"with a value in the column, and {class_names} has {group_count}"
                )
    return outputs


def compute_comparison(
    rows: Rows,
    predictions: PredictionBatch,
    comparator_outputs: ComparatorOutputs,
    alternatives: Sequence[PredictionBatch] = (),
) -> Comparison:
    """Compare `predictions` with `comparator_outputs`: a score by AUROC, grades by kappa, and classes by top-1.

    `alternatives`, from `HeldOutPredictions.predict_alternatives`, widen the interval and increase the p-value.
    """
    is_comparable = comparator_outputs.is_comparable
    labels = rows.labels[is_comparable]
    groups = rows.groups[is_comparable]
    comparator_values = comparator_outputs.values[is_comparable]
    high_score_classes = comparator_outputs.high_score_classes
    predicted_classes = predictions.predicted_classes[is_comparable]
    metric: Literal["top1", "auroc", "quadratic_kappa"]
    if comparator_outputs.kind == "score":
        metric = "auroc"
        model_scores = compute_risk(predictions.probabilities[is_comparable], high_score_classes)
        test = compare_aurocs(model_scores, comparator_values[:, 0], np.isin(labels, high_score_classes), groups)
    elif predictions.expected_grades is not None and np.ptp(labels) and np.ptp(groups):  # else kappa has no variance
        metric = "quadratic_kappa"
        model_votes = encode_one_hot(predicted_classes, len(rows.classes)).astype(np.float64)
        test = compare_kappas(model_votes, comparator_values, labels, groups)
    else:
        metric = "top1"
        is_correct = predicted_classes == labels
        test = compare_accuracies(is_correct.astype(np.float64), take_per_row(comparator_values, labels), groups)
    comparison = Comparison(
        name=comparator_outputs.name,
        kind=comparator_outputs.kind,
        metric=metric,
        rows=len(labels),
        groups=len(np.unique(groups)),
        left_out=int((~is_comparable).sum()),
        model=test.first,
        other=test.second,
        difference=test.first - test.second,
        interval=test.interval,
        p=test.p_value,
    )
    if alternatives:
        alternative_metrics = [compute_comparison(rows, batch, comparator_outputs) for batch in alternatives]
        comparison = _widen_comparison(comparison, alternative_metrics)
    if comparator_outputs.direction:
        comparison["higher_means"] = " or ".join(rows.classes[label] for label in high_score_classes)
        comparison["direction"] = comparator_outputs.direction
    return comparison


def _widen_comparison(comparison: Comparison, alternative_metrics: Sequence[Comparison]) -> Comparison:
    """Widen the interval, and divide the test's z statistic by the growth of the margin on the side of zero."""
    from scipy.special import ndtr, ndtri

    difference, interval = comparison["difference"], comparison["interval"]
    limit = MAX_KAPPA_DIFFERENCE if comparison["metric"] == "quadratic_kappa" else 1.0
    widened = widen_intervals({"difference": interval}, comparison, alternative_metrics, (-limit, limit))["difference"]
    bound_index = int(difference < 0)
    margin_ratio = (interval[bound_index] - difference) / (widened[bound_index] - difference)
    p_value = 2 * float(ndtr(ndtri(comparison["p"] / 2) * abs(margin_ratio)))
    return {**comparison, "interval": widened, "p": p_value}


class PairedTest(NamedTuple):
    first: float
    second: float
    interval: Interval  # of first - second
    p_value: float  # two-sided


def compare_accuracies(first: FloatArray, second: FloatArray, groups: IntArray) -> PairedTest:
    """Test the difference in accuracy. `first` and `second` give each row's correctness, in [0, 1].

    The interval is Bonett and Price's, which adds one pseudo-group in favor of each classifier, so it has a positive
    width even if the two never disagree.
    """
    weights = compute_group_weights(groups)
    differences = np.bincount(factorize_values(groups), weights * (first - second)).astype(np.float64)
    sample_size = len(differences) + 2
    center = differences.sum() / sample_size
    standard_error = np.sqrt(((differences**2).sum() + 2) / sample_size - center**2) / np.sqrt(sample_size)
    return PairedTest(
        first=float(np.average(first, weights=weights)),
        second=float(np.average(second, weights=weights)),
        interval=_build_difference_interval(center, Z_95 * standard_error),
        p_value=_compute_sign_flip_p_value(differences[np.abs(differences) > TIE_TOLERANCE]),
    )


def compare_aurocs(first: FloatArray, second: FloatArray, is_positive: BoolArray, groups: IntArray) -> PairedTest:
    """Run DeLong's test on two scores, clustered by `groups` as in Obuchowski's method. Each outcome needs two groups.

    Student's t, with Satterthwaite's degrees of freedom, maintains the significance level when one outcome is rare.
    """
    from scipy.special import stdtr, stdtrit

    weights = compute_outcome_weights(is_positive, groups)
    group_indices = factorize_values(groups)
    first_placements = compute_placements(first, is_positive, weights)
    second_placements = compute_placements(second, is_positive, weights)
    first_auroc = float(np.average(first_placements[is_positive], weights=weights[is_positive]))
    second_auroc = float(np.average(second_placements[is_positive], weights=weights[is_positive]))
    difference = first_auroc - second_auroc

    residuals = first_placements - second_placements - difference
    components = DelongComponents.from_residuals(residuals, is_positive, weights, group_indices)
    standard_error = components.standard_error
    if standard_error < TIE_TOLERANCE:  # every row differs by the same amount, as when both scores rank perfectly
        return _compare_without_variance(first_auroc, second_auroc, int(components.group_counts.min()))
    variances = (components.contributions**2).sum(axis=1)
    satterthwaite_estimate = variances.sum() ** 2 / (variances**2 / (components.group_counts - 1)).sum()
    degrees_of_freedom = min(satterthwaite_estimate, group_indices.max())
    interval = _build_difference_interval(difference, stdtrit(degrees_of_freedom, 0.975) * standard_error)
    p_value = 2 * float(stdtr(degrees_of_freedom, -abs(difference) / standard_error))
    return PairedTest(first_auroc, second_auroc, interval, p_value)


def compare_kappas(first: FloatArray, second: FloatArray, true_grades: IntArray, groups: IntArray) -> PairedTest:
    """Run a jackknife t-test on the difference in quadratic kappa. `first` and `second` are (rows, grades) votes."""
    from scipy.special import stdtr, stdtrit

    first_kappa, second_kappa, standard_error = estimate_kappa_difference(first, second, true_grades, groups)
    difference = first_kappa - second_kappa
    degrees_of_freedom = count_groups(groups) - 1
    margin = stdtrit(degrees_of_freedom, 0.975) * standard_error
    p_value = 2 * float(stdtr(degrees_of_freedom, -abs(difference) / standard_error))
    interval = _build_difference_interval(difference, margin, MAX_KAPPA_DIFFERENCE)
    return PairedTest(first_kappa, second_kappa, interval, p_value)


def _compute_sign_flip_p_value(differences: FloatArray) -> float:
    """Run a sign-flip permutation test on the sum of `differences`. For equal magnitudes it is McNemar's exact test."""
    from scipy.special import bdtr, ndtr

    if not differences.size:
        return 1.0
    if np.ptp(np.abs(differences)) < TIE_TOLERANCE:
        minority_count = min((differences > 0).sum(), (differences < 0).sum())
        return min(1.0, 2 * float(bdtr(minority_count, len(differences), 0.5)))
    statistic = abs(differences.sum())
    if len(differences) > MAX_PERMUTATION_GROUPS:
        return 2 * float(ndtr(-statistic / np.linalg.norm(differences)))
    signs = np.random.default_rng(0).choice(np.array([-1, 1], dtype=np.int8), (PERMUTATION_COUNT, len(differences)))
    return float((1 + (np.abs(signs @ differences) >= statistic - TIE_TOLERANCE).sum()) / (1 + PERMUTATION_COUNT))


def _compare_without_variance(first: float, second: float, group_count: int) -> PairedTest:
    """Treat two AUROCs as accuracies over `group_count` paired trials, since zero sample variance is not certainty."""
    test = compare_accuracies(np.full(group_count, first), np.full(group_count, second), np.arange(group_count))
    return test._replace(first=first, second=second)


def _build_difference_interval(center: float, margin: float, limit: float = 1.0) -> Interval:
    return [max(-limit, float(center - margin)), min(limit, float(center + margin))]
