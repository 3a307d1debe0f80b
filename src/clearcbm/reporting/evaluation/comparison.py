"""Sentences about the paired comparison of a model with the comparator that `against` names."""

from clearcbm.metrics.schema import Comparison, EvaluationMetrics, get_row_noun
from clearcbm.reporting.formatting import (
    format_metric,
)
from clearcbm.utils.errors import format_count

SIGNIFICANCE_LEVEL = 0.05
COMPARISON_METRIC_TITLES = {"top1": "top-1 accuracy", "auroc": "AUROC", "quadratic_kappa": "quadratic kappa"}


def describe_comparison(metrics: EvaluationMetrics) -> list[str]:
    """Describe the paired comparison in `metrics["against"]`, as a heading followed by sentences."""
    comparison = metrics["against"]
    comparator_name = comparison["name"]
    model_name = "the model with the readings" if "readings" in metrics else "this model"
    is_percentage = comparison["metric"] == "top1"
    sample = format_count(comparison["rows"], get_row_noun(metrics))
    if comparison["groups"] < comparison["rows"]:
        sample += f" of {comparison['groups']:,} groups, each group counting once"
    model_value = format_metric(comparison["metric"], comparison["model"])
    comparator_value = format_metric(comparison["metric"], comparison["other"])
    difference, low, high = (
        f"{100 * value:+.1f}" if is_percentage else f"{value:+.3f}"
        for value in (comparison["difference"], *comparison["interval"])
    )
    p_value = "p < 0.001" if comparison["p"] < 0.001 else f"p = {comparison['p']:.3f}"
    return [
        f"Against {comparator_name}, on the same {sample}:",
        f"The {COMPARISON_METRIC_TITLES[comparison['metric']]} is {model_value} for {model_name}, "
        f"and {comparator_value} for {comparator_name}.",
        f"The difference is {difference}{' points' * is_percentage} (95% interval {low} to {high}; {p_value}).",
        _format_conclusion(comparison, model_name),
        *_get_comparison_notes(comparison, get_row_noun(metrics), is_cross_validated="folds" in metrics),
    ]


def _format_conclusion(comparison: Comparison, model_name: str) -> str:
    """State that there is a difference only if the interval excludes 0 and the p-value is significant."""
    low, high = comparison["interval"]
    excludes_zero = low > 0 or high < 0
    is_significant = comparison["p"] < SIGNIFICANCE_LEVEL
    if excludes_zero and is_significant:
        direction = "better" if comparison["difference"] > 0 else "worse"
        return (
            f"On these cases, {model_name} is {direction} than {comparison['name']}, by more than chance would explain."
        )
    result = "The result is borderline" if excludes_zero or is_significant else "No difference is shown"
    return f"{result}. That does not show that the two are equivalent: any difference in the interval is plausible."


def _get_comparison_notes(comparison: Comparison, noun: str, is_cross_validated: bool) -> list[str]:
    notes = []
    if "direction" in comparison:
        notes.append(_describe_direction(comparison))
    if comparison["left_out"]:
        reason = f"with no {comparison['name']}"
        if comparison["kind"] == "model":
            reason = "that trained or calibrated the other model, or that it cannot read"
        notes.append(f"This leaves out {format_count(comparison['left_out'], f'scored {noun}')} {reason}.")
    if comparison["kind"] != "score":
        notes.append("A model's answer here is its nearest class, also where it abstains.")
    if is_cross_validated:
        notes.append("The folds' models share training rows, so the interval and p are approximate.")
    return notes


def _describe_direction(comparison: Comparison) -> str:
    """State which class a higher comparator score indicates, and how that direction was determined."""
    assumption = f"A higher {comparison['name']} is taken to mean {comparison['higher_means']}"
    if comparison["direction"] == "stated":
        return f"{assumption}, as stated."
    evidence = "the table's other rows suggest"
    if comparison["direction"] == "same rows":
        evidence = "these rows themselves suggest, which would flatter a score that is near chance"
    return f"{assumption}, as {evidence}. To state it, write --against {comparison['name']}:CLASS."
