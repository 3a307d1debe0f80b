"""Warnings about a model's limitations, derived from the model itself or from its evaluation metrics."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from clearcbm.calibration.conformal import compute_group_weights, get_class_conditional_level, get_min_group_count
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.referral import PointsReferral
from clearcbm.metrics.schema import EvaluationMetrics, get_row_noun, is_determined_by_class
from clearcbm.models.checklist import PointScale
from clearcbm.models.heads import Head
from clearcbm.reporting.completeness import ZERO_RESIDUAL_NOTE, describe_concept_loss
from clearcbm.reporting.fixed_views import check_view_calibration
from clearcbm.reporting.formatting import format_level, format_metric, format_metric_with_interval
from clearcbm.reporting.phrases import format_class_alternatives, format_grade_name
from clearcbm.reporting.referral import format_too_few_positives, has_too_few_positives
from clearcbm.utils.arrays import BoolArray
from clearcbm.utils.errors import format_count, format_list

MIN_CLEARED_FRACTION = 0.1  # of the negative calibration cases, by a checklist's threshold
MAX_LEAKAGE_GAP = 0.03  # in top-1 accuracy
MAX_ABSTENTION_RATE = 0.1
MIN_SENSITIVITY = 0.9  # for a supplied threshold, which has no target
MIN_SPECIFICITY = 0.2
MAX_LISTED_NAMES = 6

SHIFT_WARNING = (
    "Taken together, these images are unlike the calibration images, as if from another site, camera or population. "
    "The guarantee is void for them, and the probabilities may mislead. To restore the guarantee, run "
    "'clearcbm calibrate' on other labelled images from the same source."
)
SHIFTED_CASE_WARNING = (
    "No guarantee: the true class may be missing from this set, as the batch is unlike the calibration images."
)
CROSS_VALIDATION_WARNING = (
    "With folds, the sets' coverage is measured, not proved: calibrating on new rows would make it a guarantee."
)
EXCLUSION_REASONS = {
    "unreadable": "that could not be read",
    "unlabelled": "with no label",
    "other_split": "not marked test",
    "seen": "whose image or group also trained or calibrated the model",
}


def get_model_warnings(model: CalibratedModel) -> list[str]:
    """Return the warnings about `model` that need no evaluation."""
    target_checks = (
        _check_referral_threshold,
        lambda target: get_rule_warnings(target.head, target.classes, target.decision_rule.untrained_classes),
        _check_calibration_size,
        check_view_calibration,
        _check_untrained_classes,
        _check_class_thresholds,
    )
    return [
        *(warning for check in target_checks for warning in collect_target_texts(model, check)),
        *([] if model.influential_concepts.any() else [describe_ineffective_interventions(model)]),
        *_check_unused_covariates(model),
        *([ZERO_RESIDUAL_NOTE] if model.residual and model.residual.is_zero else []),
    ]


def collect_target_texts(model: CalibratedModel, describe: Callable[[CalibratedModel], Iterable[str]]) -> list[str]:
    """Return the results of `describe` for `model`. With labels, return the first label's, and name the others."""
    if not model.label_names:
        return list(describe(model))
    texts = {name: text for name, target in model.targets.items() if (text := " ".join(describe(target)))}
    if not texts:
        return []
    first_name, *other_names = texts
    suffix = f" Likewise for {format_list(other_names, len(other_names))}." if other_names else ""
    return [f"For the label {first_name}: {texts[first_name]}{suffix}"]


def get_rule_warnings(head: Head, classes: Sequence[object], untrained_classes: Sequence[int] = ()) -> list[str]:
    """Warn if the rules of `head` are only local approximations, or cannot distinguish some of `classes`."""
    if (rules := head.linear_rules) is None:
        return ["This head has no fixed rules: those shown hold near each class's typical case."]
    if scale := head.point_scale:
        return list(_check_checklist(scale, classes))
    classes_by_rule: dict[bytes, list[object]] = {}
    for label, coefficients in enumerate(rules.coefficients + 0.0):  # adding 0.0 normalizes -0.0
        if label not in untrained_classes:
            classes_by_rule.setdefault(coefficients.tobytes(), []).append(classes[label])
    return [
        f"{format_list(names)} have the same prototype, so no concept can tell them apart."
        for names in classes_by_rule.values()
        if len(names) > 1
    ]


def describe_ineffective_interventions(model: CalibratedModel) -> str:
    """Explain why no intervention affects `model`, which must have no influential concept."""
    if model.reference_target.head.point_scale:
        return "This checklist has no finding from the image, so neither the image nor a reading changes it."
    return (
        "Readings do not change this model's answers: in its training rows, knowing the concepts did not measurably "
        "help once the image had been seen. More annotated rows, or more telling concepts, could change that."
    )


def describe_site_correction(model: CalibratedModel) -> str:
    """Describe how calibrating `model` on a site's table changed its probabilities."""
    corrected_names = [name for name, target in model.targets.items() if target.site_correction]
    if not corrected_names:
        return "The probabilities are as trained: these rows do not show that a correction would help."
    if model.site_correction is None:
        return (
            f"The probabilities of {format_list(corrected_names)} were corrected for this site. They can now assume "
            "the calibration rows' prevalence, so they will mislead if those rows were picked by diagnosis."
        )
    if not model.site_correction.added_offsets.any():
        return "The probabilities were corrected for this site. The nearest class of a case stays the same."
    text = (
        "The probabilities were corrected for this site, which can change a case's nearest class. They now assume the "
        "calibration rows' mix of classes, so they will mislead if those rows were picked by diagnosis."
    )
    calibration_labels = set(model.decision_rule.rows.labels.tolist())
    if absent_classes := [name for label, name in enumerate(model.classes) if label not in calibration_labels]:
        return f"{text} Taken to be rare, for want of any row: {format_list(absent_classes)}."
    return text


def get_metric_warnings(metrics: EvaluationMetrics) -> list[str]:
    """Return the warnings that follow from `metrics`, in descending order of severity."""
    checks = (
        check_abstention_rate,
        _check_sensitivity,
        _check_against_baseline,
        check_image_count,
        _check_coverage,
        _check_unpredicted_classes,
        describe_concept_loss,
        check_excluded_rows,
        check_concept_reliability,
        _check_leakage,
    )
    return [warning for check in checks for warning in check(metrics)]


def is_significantly_below(metrics: Mapping[str, Any], name: str, target: float | None) -> bool:
    """Return whether the confidence interval of `metrics[name]` lies entirely below `target`.

    The point estimate is not compared, because it falls below a correctly calibrated target by chance.
    """
    return target is not None and name in metrics["intervals"] and metrics["intervals"][name][1] < target


def _check_referral_threshold(model: CalibratedModel) -> Iterator[str]:
    """Warn if `model` refers every case, or if a checklist's calibrated threshold clears almost no negative case."""
    referral = model.decision_rule.referral
    if referral and has_too_few_positives(referral):
        yield format_too_few_positives(model)
    elif isinstance(referral, PointsReferral) and referral.targets_sensitivity:
        negative_totals = referral.totals[~np.isin(referral.rows.labels, referral.positive)]
        if negative_totals.size and (negative_totals < referral.threshold).mean() < MIN_CLEARED_FRACTION:
            yield (
                "This checklist clears hardly any case: a few positive ones get as few points as nearly all the "
                "others. A lower --sensitivity, or the default head, would clear more."
            )


def _check_checklist(scale: PointScale, classes: Sequence[object]) -> Iterator[str]:
    names = format_list(classes[label] for label in scale.positive)
    if scale.is_flat:
        yield f"In the training rows, more points do not mean more risk of {names}. Check the points, and --positive."
    if len(classes) > 2:
        yield (
            f"The checklist only tells {names} from the rest. Among the classes on either side, the probabilities and "
            "the nearest class just follow how common each was in training."
        )


def _check_calibration_size(model: CalibratedModel) -> Iterator[str]:
    """Warn if too few calibration rows gave a trained class an infinite threshold, which puts it in every set."""
    decision_rule = model.decision_rule
    labels = np.setdiff1d(np.flatnonzero(np.isposinf(decision_rule.thresholds)), decision_rule.untrained_classes)
    if not labels.size:
        return
    rows = decision_rule.rows

    def format_shortfall(row_mask: BoolArray) -> str:
        groups = rows.groups[row_mask]
        abstention_count = math.ceil(
            compute_group_weights(groups) @ decision_rule.abstention_budget.abstention_mask[row_mask]
        )
        return f"has {len(np.unique(groups))}, needs {get_min_group_count(decision_rule.confidence, abstention_count)}"

    unit = "groups" if len(np.unique(rows.groups)) < len(rows) else "rows"
    cause = f"Too few calibration {unit} for {format_level(decision_rule.confidence)} confidence"
    remedy = "Add labelled rows." if decision_rule.cross_validated else "Add val rows."
    if decision_rule.is_per_class:
        shortfalls = format_list(
            f"{model.classes[label]} ({format_shortfall(rows.labels == label)})" for label in labels.tolist()
        )
        class_count = format_count(len(labels), "class")
        yield f"{cause} in {class_count}, which every set therefore holds: {shortfalls}. {remedy}"
    else:
        yield f"{cause} ({format_shortfall(rows.labels >= 0)}), so every set holds every class. {remedy}"


def _check_untrained_classes(model: CalibratedModel) -> Iterator[str]:
    labels = list(model.decision_rule.untrained_classes)
    if not labels:
        return
    names = format_list(model.classes[label] for label in labels)
    cause = f"No training row has {names}, so the model has no rule for such a case and never gives it as the answer."
    if np.isposinf(model.decision_rule.thresholds[labels]).all():
        yield f"{cause} To keep the guarantee, every set holds each such class."
    else:
        yield f"{cause} Its set will miss it, and the guarantee counts those misses. Add rows, or merge rare classes."


def _check_class_thresholds(model: CalibratedModel) -> Iterator[str]:
    """Warn about the classes with too few groups for the class-conditional threshold of balanced coverage."""
    decision_rule = model.decision_rule
    if not decision_rule.is_balanced:
        return
    has_enough_groups = decision_rule.set_thresholds.compute_class_conditional_thresholds().has_enough_groups
    if labels := np.flatnonzero(~has_enough_groups & np.isfinite(decision_rule.thresholds)).tolist():
        level = get_class_conditional_level(decision_rule.confidence)
        names = format_list(model.classes[label] for label in labels)
        yield (
            f"Too few cases for a floor of {format_level(level)} under {names}: a class needs "
            f"{get_min_group_count(level)} outside the test rows. A set may often miss such a class, so its absence "
            "says little."
        )


def _check_unused_covariates(model: CalibratedModel) -> Iterator[str]:
    indicators = model.covariate_indicators
    unused_names = [
        covariate.name
        for index, covariate in enumerate(indicators.covariates)
        if index not in indicators.covariate_indices
    ]
    if unused_names:
        yield f"No rule uses {format_list(unused_names)}: too few training rows differ in it."


def check_abstention_rate(metrics: EvaluationMetrics) -> Iterator[str]:
    noun = get_row_noun(metrics)
    if metrics["reject_ratio"] == 1:
        yield (
            f"The model abstained on every {noun}, so it gave no answer at all. The accuracy, recalls and AUROC are of "
            "scores that it would not stand by."
        )
    elif metrics["intervals"]["reject_ratio"][0] > MAX_ABSTENTION_RATE:
        rate = format_metric("reject_ratio", metrics["reject_ratio"])
        yield f"The model abstained on {rate} of the {noun}s. The accuracy and recalls count their nearest class."


def _check_sensitivity(metrics: EvaluationMetrics) -> Iterator[str]:
    if "positive" not in metrics:
        return
    target = metrics["target_sensitivity"]
    noun = get_row_noun(metrics)
    if metrics["referred"] == 1:
        yield f"Every {noun} was referred, so the sensitivity says nothing about the model."
    elif metrics["specificity"] is not None and metrics["specificity"] < MIN_SPECIFICITY:
        yield f"The sensitivity comes from referring nearly everyone: {metrics['referred']:.1%} of the {noun}s."
    if target is None:
        if metrics["sensitivity"] is not None and metrics["sensitivity"] < MIN_SENSITIVITY:
            yield (
                f"The supplied threshold misses {1 - metrics['sensitivity']:.0%} of the positive cases. Unread items "
                "count by the model's scores, which give less extreme totals than a clinician's. --sensitivity sets "
                "a threshold for them."
            )
        return
    level = format_level(target)
    if is_significantly_below(metrics, "sensitivity", target):
        estimate = format_metric_with_interval(metrics, "sensitivity")
        yield f"The sensitivity, {estimate}, misses its target of {level}. Calibrate on more cases like these."
    positive_metrics = {name: values for name, values in metrics["classes"].items() if name in metrics["positive"]}
    if len(metrics["positive"]) > 1 and (classes := list_below_target(positive_metrics, "referred", target)):
        yield f"The sensitivity is below {level} for {classes}. The target is for all positive classes together."
    if subgroups := list_below_target(_label_subgroups(metrics), "sensitivity", target):
        yield f"The sensitivity is below {level} for {subgroups}. It is not promised within a subgroup."


def _check_against_baseline(metrics: EvaluationMetrics) -> Iterator[str]:
    """Warn if the confidence interval of top-1 accuracy reaches the majority-class rate, or that of AUROC 0.5."""
    baseline = metrics["top1_commonest_class"]
    if len(metrics["classes"]) > 1 and metrics["intervals"]["top1"][0] <= baseline:
        comparison = "no better" if metrics["top1"] <= baseline else "not clearly better"
        yield (
            f"At a top-1 of {metrics['top1']:.1%}, the model is {comparison} than always naming the commonest class "
            f"({baseline:.1%})."
        )
    if "positive" in metrics and metrics["auroc"] is not None and metrics["intervals"]["auroc"][0] <= 0.5:
        estimate = format_metric_with_interval(metrics, "auroc")
        yield f"The risk is not clearly better than chance: its AUROC is {estimate}."


def _check_coverage(metrics: EvaluationMetrics) -> Iterator[str]:
    target = metrics["confidence"]
    level = format_level(target)
    if is_significantly_below(metrics, "coverage", target):
        estimate = format_metric_with_interval(metrics, "coverage")
        yield f"The coverage, {estimate}, misses its target of {level}. Calibrate on more cases like these."
    if not metrics.get("shifted") and (classes := list_below_target(metrics["classes"], "coverage", target)):
        hint = "Only --coverage per-class calibrates for that in each class."
        if metrics.get("coverage_kind") == "per-class":
            hint = "Such a class's calibration cases were too few, or unlike these."
        yield f"Coverage is below {level} for {classes}. {hint}"
    if subgroups := list_below_target(_label_subgroups(metrics), "coverage", target):
        yield f"Coverage is below {level} for {subgroups}. It is not promised within a subgroup."


def _check_unpredicted_classes(metrics: EvaluationMetrics) -> Iterator[str]:
    """Warn about the classes that were never predicted, or whose recall is 0 or clearly below a random guess's."""
    format_name: Callable[[str], str] = format_grade_name if "order" in metrics else str
    classes = {format_name(name): values for name, values in metrics["classes"].items()}
    predicted = {format_name(str(predicted_class)) for _, predicted_class, _ in metrics["confusion"]}
    unpredicted = [name for name in classes if name not in predicted]
    never_correct = [name for name in classes if name in predicted and classes[name]["top1"] == 0]
    if unpredicted:
        yield f"The model never named {_list_names(unpredicted)}, so do not rely on its answer to find those."
    if never_correct:
        yield f"The model was never right when it named {_list_names(never_correct)}."
    recalled_classes = {name: values for name, values in classes.items() if values["top1"]}
    if names := list_below_target(recalled_classes, "top1", 1 / len(classes)):
        yield f"The recall is below a random guess's for {names}, so do not rely on the predicted class to find those."
    if (unpredicted or never_correct) and len(classes) > 2 and (metrics["set_size"] or 0) > len(classes) / 2:
        yield "The sets are too large to say much."


def check_image_count(metrics: EvaluationMetrics) -> Iterator[str]:
    """Warn if the number of a case's images predicts its class, since the pooled embedding reflects that number."""
    baseline = metrics.get("image_count_baseline")
    if not baseline or not baseline["is_shortcut"]:
        return
    low, high = baseline["interval"]
    names = format_class_alternatives(baseline["classes"], "order" in metrics)
    stratified_auroc = baseline["model_auroc_within_strata"]
    comparison = "The count alone separates the classes, so the model cannot be compared at equal counts."
    if stratified_auroc is not None:
        comparison = f"Among cases with similar counts, the model's AUROC is {stratified_auroc:.3f}."
    yield (
        f"The number of images is a shortcut: cases of {names} have "
        f"{'more' if baseline['has_more_images'] else 'fewer'}, and that alone has an AUROC of {baseline['auroc']:.3f} "
        f"({low:.3f} to {high:.3f}). {comparison} Expect less where images are selected differently."
    )


def check_excluded_rows(metrics: EvaluationMetrics) -> Iterator[str]:
    noun = get_row_noun(metrics)
    exclusions = [
        f"{format_count(row_count, noun)} {EXCLUSION_REASONS[reason]}"
        for reason, row_count in metrics.get("left_out", {}).items()
        if row_count
    ]
    if exclusions:
        yield f"Left out of these figures: {'; '.join(exclusions)}."
    if absent_classes := metrics.get("classes_not_scored"):
        yield f"No scored {noun} is of {_list_names(absent_classes)}, so those classes are left out of these figures."


def check_concept_reliability(metrics: EvaluationMetrics) -> Iterator[str]:
    concepts = metrics["concepts"]
    if unreliable := [name for name in concepts if concepts[name]["trusted"] is False]:
        yield f"Concepts with a value that is not seen reliably, so not to be trusted: {_list_names(unreliable)}."
    inconclusive = [name for name in concepts if concepts[name]["trusted"] is None]
    if confounded := [name for name in inconclusive if is_determined_by_class(concepts[name])]:
        yield (
            "Concepts that cannot be judged, because the class determines them, so a model that only recognises the "
            f"class would score as well: {_list_names(confounded)}."
        )
    if undersampled := [name for name in inconclusive if name not in confounded]:
        noun = get_row_noun(metrics)
        yield f"Concepts not judged, for want of scored {noun}s with each value: {_list_names(undersampled)}."


def _check_leakage(metrics: EvaluationMetrics) -> Iterator[str]:
    """Warn if top-1 accuracy drops when the concept scores are discretized, or replaced by their annotations."""
    model_top1 = metrics["readings"]["without"]["top1"] if "readings" in metrics else metrics["top1"]
    if model_top1 - metrics["top1_hard_concepts"] > MAX_LEAKAGE_GAP:
        yield (
            f"The model's top-1 falls from {model_top1:.1%} to {metrics['top1_hard_concepts']:.1%} when each score is "
            "rounded to a value of its concept, so part of it rests on what the scores carry beyond their names."
        )
    curve = metrics["corrections"]
    if curve and curve[0]["top1"] - curve[-1]["top1"] > MAX_LEAKAGE_GAP:
        yield (
            f"With every concept set to its annotation, top-1 is {curve[-1]['top1']:.1%}: the annotated concepts "
            "say less about the class than the images do."
        )


def _label_subgroups(metrics: EvaluationMetrics) -> dict[str, Mapping[str, Any]]:
    return {f"{subgroup['column']} {subgroup['value']}": subgroup for subgroup in metrics.get("by", {}).values()}


def list_below_target(subsets: Mapping[str, Mapping[str, Any]], name: str, target: float) -> str:
    """List the `subsets` whose metric `name` is significantly below `target`, lowest first, or return ""."""
    values = {key: metrics[name] for key, metrics in subsets.items() if is_significantly_below(metrics, name, target)}
    return _list_names(
        [f"{key} ({format_metric(name, values[key])})" for key in sorted(values, key=values.__getitem__)]
    )


def _list_names(names: Sequence[str]) -> str:
    return format_list(names, MAX_LISTED_NAMES)
