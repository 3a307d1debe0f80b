"""Diagnostic accuracy: AUROC, the ROC curve, and the metrics of `refer` and `risk`. A group counts once."""

from typing import NamedTuple

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights
from clearcbm.metrics.classification import compute_outcome_weights
from clearcbm.metrics.schema import Curves, DecisionPoint, Interval, OutcomeCounts, ReferralMetrics, RiskBin, RocPoint
from clearcbm.utils.arrays import BoolArray, FloatArray, IntArray, factorize_values, sigmoid
from clearcbm.utils.intervals import Z_95, compute_mean_interval, compute_wilson_interval

MIN_DELONG_GROUPS = 10  # of each outcome
MIN_STANDARD_ERROR = 1e-9
MAX_ROC_POINTS = 500

MAX_RISK_BINS = 10
GROUPS_PER_BIN = 15
DECISION_THRESHOLDS = np.arange(1, 100) / 100


def compute_auroc(scores: FloatArray, is_positive: BoolArray) -> float:
    return float(compute_placements(scores, is_positive, np.ones(len(scores)))[is_positive].mean())


def compute_placements(scores: FloatArray, is_positive: BoolArray, weights: FloatArray) -> FloatArray:
    """Compute DeLong's placement values: the fraction of the other outcome that each row is ranked correctly against.

    A tie counts half.
    """
    ranks = factorize_values(scores)

    def compute_fraction_below(mask: BoolArray) -> FloatArray:
        mass = np.bincount(ranks, weights * mask)
        return ((np.cumsum(mass) - mass / 2) / mass.sum())[ranks]

    return np.where(is_positive, compute_fraction_below(~is_positive), 1 - compute_fraction_below(is_positive))


class DelongComponents(NamedTuple):
    """DeLong's components of an AUROC's error, summed within each group as in Obuchowski's method."""

    contributions: FloatArray  # (2, groups): of the positive rows, and of the negative rows
    group_counts: FloatArray  # (2,)

    @classmethod
    def from_residuals(
        cls, residuals: FloatArray, is_positive: BoolArray, weights: FloatArray, group_indices: IntArray
    ) -> "DelongComponents":
        """Sum `residuals`, the placement values minus their mean, by `group_indices`, which count up from 0."""
        contributions = np.zeros((2, group_indices.max() + 1))
        group_counts = np.zeros(2)
        for index, mask in enumerate((is_positive, ~is_positive)):
            group_counts[index] = np.count_nonzero(np.bincount(group_indices, mask))
            bessel_correction = np.sqrt(group_counts[index] / max(group_counts[index] - 1, 1))
            group_sums = np.bincount(group_indices, weights * residuals * mask)
            contributions[index] = bessel_correction * group_sums / weights[mask].sum()
        return cls(contributions, group_counts)

    @property
    def standard_error(self) -> float:
        return float(np.linalg.norm(self.contributions.sum(axis=0)))


class AurocEstimate(NamedTuple):
    auroc: float
    interval: Interval
    components: DelongComponents


def estimate_auroc(scores: FloatArray, is_positive: BoolArray, groups: IntArray) -> AurocEstimate | None:
    """Estimate the AUROC of `scores` with its interval, or return None if only one outcome occurs.

    DeLong's variance is unreliable with few groups or a perfect ranking. Wilson's interval is used then, because an
    AUROC's variance is at most that of a proportion over its rarer outcome.
    """
    if is_positive.all() or not is_positive.any():
        return None
    weights = compute_outcome_weights(is_positive, groups)
    placements = compute_placements(scores, is_positive, weights)
    auroc = float(np.average(placements[is_positive], weights=weights[is_positive]))
    components = DelongComponents.from_residuals(placements - auroc, is_positive, weights, factorize_values(groups))
    min_group_count = int(components.group_counts.min())
    if min_group_count < MIN_DELONG_GROUPS or components.standard_error < MIN_STANDARD_ERROR:
        return AurocEstimate(auroc, compute_wilson_interval(auroc, min_group_count), components)
    return AurocEstimate(auroc, _compute_logit_interval(auroc, components.standard_error), components)


def estimate_mean_auroc(estimates: list[AurocEstimate]) -> tuple[float, Interval]:
    """Average the one-vs-rest `estimates` of the same rows. The interval allows for correlation and small classes."""
    aurocs = [estimate.auroc for estimate in estimates]
    mean = float(np.mean(aurocs))
    lower, upper = compute_mean_interval(aurocs, [estimate.interval for estimate in estimates])
    contributions = np.mean([estimate.components.contributions.sum(axis=0) for estimate in estimates], axis=0)
    margin = Z_95 * float(np.linalg.norm(contributions))
    return mean, [max(min(lower, mean - margin), 0.0), min(max(upper, mean + margin), 1.0)]


def _compute_logit_interval(proportion: float, standard_error: float) -> Interval:
    margin = Z_95 * standard_error / (proportion * (1 - proportion))
    return sigmoid(np.log(proportion / (1 - proportion)) + np.array([-margin, margin])).tolist()


class StratifiedAuroc(NamedTuple):
    auroc: float
    # About the size of the rarer outcome, summed over the strata. At chance, the variance is 1 / (12 effective_count).
    effective_count: float


def compute_stratified_auroc(
    scores: FloatArray, is_positive: BoolArray, strata: IntArray, weights: FloatArray
) -> StratifiedAuroc | None:
    """Average the AUROCs within `strata` by van Elteren's weights, n1 n0 / (n1 + n0). `scores` must be in [0, 1].

    Return None if no stratum has both outcomes.
    """
    positive_counts = np.bincount(strata, weights * is_positive)
    negative_counts = np.bincount(strata, weights * ~is_positive)
    is_mixed = (positive_counts > 0) & (negative_counts > 0)
    if not is_mixed.any():
        return None
    ranks = factorize_values(strata + scores / 2)  # orders by stratum, then by score
    mass = np.bincount(ranks, weights * ~is_positive)
    negatives_in_earlier_strata = np.cumsum(negative_counts) - negative_counts
    negatives_below = (np.cumsum(mass) - mass / 2)[ranks] - negatives_in_earlier_strata[strata]
    concordant_pairs = np.bincount(strata, weights * is_positive * negatives_below)[is_mixed]
    sizes = (positive_counts + negative_counts)[is_mixed]
    effective_count = ((positive_counts * negative_counts)[is_mixed] / sizes).sum()
    auroc = np.clip((concordant_pairs / sizes).sum() / effective_count, 0, 1)
    return StratifiedAuroc(float(auroc), float(effective_count))


def compute_roc_curve(scores: FloatArray, is_positive: BoolArray, groups: IntArray) -> list[RocPoint]:
    """Return the vertices of the ROC curve by descending threshold, subsampled to `MAX_ROC_POINTS`."""
    negated_thresholds, ranks = np.unique(-scores, return_inverse=True)
    weights = compute_outcome_weights(is_positive, groups)
    rates = np.cumsum([np.bincount(ranks, weights * mask) for mask in (is_positive, ~is_positive)], axis=1)
    rates = rates / rates[:, -1:]
    steps = np.diff(rates, prepend=0)
    is_vertex = np.abs(steps[0, :-1] * steps[1, 1:] - steps[1, :-1] * steps[0, 1:]) > 0
    vertices = np.flatnonzero(np.append(is_vertex, True))
    if len(vertices) > MAX_ROC_POINTS:
        vertices = vertices[np.linspace(0, len(vertices) - 1, MAX_ROC_POINTS).round().astype(int)]
    points = [
        RocPoint(
            threshold=float(-negated_thresholds[index]),
            sensitivity=float(rates[0, index]),
            specificity=float(1 - rates[1, index]),
        )
        for index in vertices
    ]
    return [RocPoint(threshold=None, sensitivity=0.0, specificity=1.0), *points]


def estimate_proportion(
    values: BoolArray, groups: IntArray, weights: FloatArray | None = None
) -> tuple[float, Interval]:
    """Return the mean of `values` and its Wilson interval, at Kish's effective number of `groups`.

    Without `weights`, the groups are weighted equally.
    """
    if weights is None:
        weights = compute_group_weights(groups)
    proportion = float(np.average(values, weights=weights))
    group_totals = np.bincount(factorize_values(groups), weights)
    return proportion, compute_wilson_interval(proportion, round(group_totals.sum() ** 2 / (group_totals**2).sum()))


def compute_referral_metrics(
    risk: FloatArray, refer: BoolArray, is_positive: BoolArray, groups: IntArray
) -> tuple[ReferralMetrics, dict[str, Interval]]:
    """Return the metrics of the 2x2 table and their intervals.

    A metric with an empty denominator, such as the NPV when every case is referred, is None and has no interval.
    """
    weights = compute_outcome_weights(is_positive, groups)
    intervals = {}

    def estimate_metric(name: str, values: BoolArray, mask: BoolArray) -> float | None:
        if not mask.any():
            return None
        proportion, intervals[name] = estimate_proportion(values[mask], groups[mask], weights[mask])
        return proportion

    all_rows = np.ones_like(is_positive)
    # With one outcome, the predictive values are 0 or 1 for any model.
    has_both_outcomes = is_positive.any() and not is_positive.all()
    metrics = ReferralMetrics(
        sensitivity=estimate_metric("sensitivity", refer, mask=is_positive),
        specificity=estimate_metric("specificity", ~refer, mask=~is_positive),
        ppv=estimate_metric("ppv", is_positive, mask=refer & has_both_outcomes),
        npv=estimate_metric("npv", ~is_positive, mask=~refer & has_both_outcomes),
        referred=estimate_metric("referred", refer, mask=all_rows),
        prevalence=estimate_metric("prevalence", is_positive, mask=all_rows),
        mean_risk=float(np.average(risk, weights=weights)),
        brier=float(np.average((risk - is_positive) ** 2, weights=weights)),
        outcomes=OutcomeCounts(
            true_positives=int((refer & is_positive).sum()),
            false_negatives=int((~refer & is_positive).sum()),
            false_positives=int((refer & ~is_positive).sum()),
            true_negatives=int((~refer & ~is_positive).sum()),
        ),
    )
    return metrics, intervals


def compute_curves(risk: FloatArray, is_positive: BoolArray, groups: IntArray) -> Curves:
    has_both_outcomes = is_positive.any() and not is_positive.all()
    return Curves(
        roc=compute_roc_curve(risk, is_positive, groups) if has_both_outcomes else [],
        risk_calibration=_compute_calibration_curve(risk, is_positive, groups),
        decision=_compute_decision_curve(risk, is_positive, groups),
    )


def _compute_calibration_curve(risk: FloatArray, is_positive: BoolArray, groups: IntArray) -> list[RiskBin]:
    """Compute the observed proportion in quantile bins of `risk`. Equal-width bins would put most rows in the first."""
    bin_count = int(np.clip((factorize_values(groups).max() + 1) // GROUPS_PER_BIN, 1, MAX_RISK_BINS))
    bin_indices = np.searchsorted(np.quantile(risk, np.linspace(0, 1, bin_count + 1)[1:-1]), risk)
    weights = compute_outcome_weights(is_positive, groups)
    bins = []
    for bin_index in np.flatnonzero(np.bincount(bin_indices)):
        mask = bin_indices == bin_index
        observed, interval = estimate_proportion(is_positive[mask], groups[mask], weights[mask])
        mean_risk = float(np.average(risk[mask], weights=weights[mask]))
        bins.append(RiskBin(rows=int(mask.sum()), risk=mean_risk, observed=observed, intervals={"observed": interval}))
    return bins


def _compute_decision_curve(risk: FloatArray, is_positive: BoolArray, groups: IntArray) -> list[DecisionPoint]:
    """Compute Vickers and Elkin's net benefit: true positives minus odds-weighted false positives, per case."""
    weights = compute_outcome_weights(is_positive, groups)
    weights /= weights.sum()
    thresholds_reached = np.searchsorted(DECISION_THRESHOLDS, risk, side="right")

    def compute_referred_fractions(mask: BoolArray) -> FloatArray:
        mass = np.bincount(thresholds_reached, weights * mask, len(DECISION_THRESHOLDS) + 1)
        return np.cumsum(mass[::-1], dtype=np.float64)[::-1][1:]

    odds = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    model_benefits = compute_referred_fractions(is_positive) - odds * compute_referred_fractions(~is_positive)
    refer_all_benefits = weights @ is_positive - odds * (weights @ ~is_positive)
    table = np.column_stack([DECISION_THRESHOLDS, model_benefits, refer_all_benefits]).tolist()
    return [
        DecisionPoint(threshold=threshold, net_benefit=model_benefit, net_benefit_of_referring_all=refer_all_benefit)
        for threshold, model_benefit, refer_all_benefit in table
    ]
