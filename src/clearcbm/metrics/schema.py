"""The schema of an evaluation. It is plain JSON, its keys are public, and every proportion is in [0, 1].

As in calibration, a group counts once in every proportion and mean, and its rows split that weight.
`rows` counts cases, which are single images unless the model pools several.
"""

from collections.abc import Mapping
from typing import Literal, NotRequired, TypedDict

Interval = list[float]  # the bounds of a 95% confidence interval


class SetMetrics(TypedDict):
    rows: int
    top1: float  # of the predicted class, also where the model abstains
    balanced_accuracy: float
    coverage: float  # counts an abstention as a miss
    set_accuracy: float | None  # as in the CLPC paper, this and `set_size` exclude abstentions
    set_size: float | None
    reject_ratio: float


class ClassMetrics(SetMetrics):
    intervals: dict[str, Interval]
    auroc: NotRequired[float | None]  # one-vs-rest
    referred: NotRequired[float | None]
    probe_top1: NotRequired[float]
    probe_difference: NotRequired[float]


class AggregateConceptMetrics(TypedDict):
    concept_accuracy: float | None
    concept_macro_f1: float | None


class OutcomeCounts(TypedDict):
    """The 2x2 table of images, by referral and by whether their class is positive."""

    true_positives: int
    false_negatives: int
    false_positives: int
    true_negatives: int


class ReferralMetrics(TypedDict, total=False):
    """Present only for a model with positive classes. A proportion with an empty denominator is None."""

    sensitivity: float | None
    specificity: float | None
    ppv: float | None
    npv: float | None
    referred: float | None
    prevalence: float | None
    mean_risk: float
    brier: float
    outcomes: OutcomeCounts
    # The range of the rows' referral thresholds, which vary with interventions, missing covariates and folds.
    # An evaluation that release 0.2.0 stored has none.
    min_threshold: float
    max_threshold: float
    threshold_scale: Literal["risk", "points"]  # a risk is from before any site correction


class AgreementMetrics(TypedDict, total=False):
    """Present only for ordered grades. Both compare the positions of the predicted and the true grade."""

    quadratic_kappa: float | None  # None if all the rows have one grade
    mae: float


class RocPoint(TypedDict):
    threshold: float | None  # the minimum risk that counts as positive
    sensitivity: float
    specificity: float


class RiskBin(TypedDict):
    rows: int
    risk: float
    observed: float
    intervals: dict[str, Interval]


class DecisionPoint(TypedDict):
    threshold: float
    net_benefit: float
    net_benefit_of_referring_all: float


class Curves(TypedDict):
    """Curves of the risk, which ignore abstention."""

    roc: list[RocPoint]
    risk_calibration: list[RiskBin]
    decision: list[DecisionPoint]


class PredictionMetrics(SetMetrics, AgreementMetrics, ReferralMetrics):
    auroc: float | None  # of the risk; without positive classes, the mean one-vs-rest AUROC
    intervals: dict[str, Interval]
    curves: NotRequired[Curves]


class SubgroupMetrics(PredictionMetrics, AggregateConceptMetrics):
    column: str
    value: str


ReliabilityStatus = Literal["trusted", "unreliable", "not judged"]
ReliabilityReason = Literal[
    "seen",
    "mostly missed",
    "no better than guessing",
    "follows the class",
    "determined by the class",
    "too few cases",
    "no variation",
    "not annotated",
]


class ValueMetrics(TypedDict):
    positives: int  # images annotated with the value
    found: int  # those where it is also the predicted value
    recall: float | None
    auroc: float | None
    auroc_within_class: float | None  # near 0.5, the score has no information beyond the class
    leaning: float  # the fraction of the logit that comes from the class probe
    finding: ReliabilityReason
    verdict: ReliabilityStatus


class GradeMetrics(TypedDict):
    correlation: float | None  # of the scores and the annotations
    correlation_within_class: float | None
    leaning: float
    finding: ReliabilityReason


class ConceptMetrics(TypedDict):
    """The `constant_` metrics are those of always predicting the most frequent value in training."""

    accuracy: float | None
    f1: float | None
    constant_accuracy: float | None
    constant_f1: float | None
    rows: int
    trusted: bool | None  # None if reliability cannot be assessed
    verdict: ReliabilityStatus
    values: dict[str, ValueMetrics]  # empty for a graded concept, whose accuracy and F1 use a midpoint threshold
    correlation: NotRequired[float | None]
    grades: NotRequired[GradeMetrics]


class CalibrationBin(TypedDict):
    rows: int
    confidence: float
    top1: float


class CalibrationMetrics(TypedDict):
    error: float
    bins: list[CalibrationBin]


class InterventionPoint(TypedDict):
    share: float  # the fraction of the concepts that are set to their annotation
    top1: float


class Correlations(TypedDict):
    names: list[str]
    annotated: list[list[float | None]]  # None where the correlation is undefined
    predicted: list[list[float | None]]


class InterventionMetrics(TypedDict):
    rows: int  # with any intervention
    mended: int  # rows whose predicted class the interventions made correct
    spoilt: int  # rows whose predicted class they made incorrect
    not_guaranteed: int
    without: PredictionMetrics  # the same rows without interventions


class Comparison(TypedDict):
    """A paired comparison with a comparator, on the rows that both predict. Each group counts once."""

    name: str  # a column name, or "the other model"
    kind: Literal["classes", "score", "model"]
    metric: Literal["top1", "auroc", "quadratic_kappa"]
    rows: int
    groups: int
    left_out: int  # evaluated rows that are missing in the column, or that trained or calibrated the other model
    model: float
    other: float
    difference: float  # model - other
    interval: Interval
    p: float  # two-sided
    higher_means: NotRequired[str]  # for a score: the class that higher values indicate
    direction: NotRequired[Literal["stated", "other rows", "same rows"]]  # the source of `higher_means`


class ResidualMetrics(TypedDict):
    decision_fraction: float  # the mean of `ResidualAttribution.fractions`
    changed: float  # the fraction of rows whose predicted class the residual changes
    top1_without: float  # of the same head, with the residual set to 0


class ImageCountBaseline(TypedDict):
    """How well the number of a case's distinct images alone separates `classes` from the other classes."""

    classes: list[str]
    has_more_images: bool  # whether cases of `classes` have more images than the others, and not fewer
    auroc: float
    interval: Interval
    is_shortcut: bool
    model_auroc_within_strata: float | None  # the model's AUROC among cases with similar counts


class CommonMetrics(AggregateConceptMetrics):
    """The keys that the evaluation of every task has."""

    groups: int
    unit: NotRequired[str]  # the unit of weighting: "image", "case" or "group". Format version 1 counted images
    confidence: float
    shifted: NotRequired[bool]  # whether the batch is shifted from the calibration images; absent in release 0.1.0
    coverage_kind: NotRequired[str]  # the model's `coverage` option


class EvaluationMetrics(PredictionMetrics, CommonMetrics):
    instances: NotRequired[int]  # the 2-D images in all rows, if a case can have several
    image_count_baseline: NotRequired[ImageCountBaseline]  # only with a case column
    order: NotRequired[list[str]]  # of the grades, from the lowest
    positive: NotRequired[list[str]]
    target_sensitivity: NotRequired[float | None]
    left_out: NotRequired[dict[str, int]]  # {reason: number of excluded rows}
    skipped_images: NotRequired[int]  # unreadable images of cases that were scored without them
    classes_not_scored: NotRequired[list[str]]
    top1_commonest_class: float  # of the evaluated rows
    top1_black_box: float  # the released name of `probe_top1`
    probe_top1: NotRequired[float]  # of the linear probe. This and the next 3 are absent in old models
    probe_balanced_accuracy: NotRequired[float]
    probe_difference: NotRequired[float]  # top1 - probe_top1
    unseparated_classes: NotRequired[list[str]]  # those that account for a significant loss to the probe
    residual: NotRequired[ResidualMetrics]
    top1_hard_concepts: float
    classes: dict[str, ClassMetrics]
    confusion: list[list[str | int]]  # [true class, predicted class, row count]
    calibration: CalibrationMetrics
    concepts: dict[str, ConceptMetrics]
    corrections: list[InterventionPoint]
    correlations: Correlations
    readings: NotRequired[InterventionMetrics]
    with_readings: NotRequired[PredictionMetrics]  # the same rows, with their annotations as interventions
    folds: NotRequired[int]  # only if the metrics are cross-validated
    against: NotRequired[Comparison]
    by: NotRequired[dict[str, SubgroupMetrics]]  # by value or, for several columns, by "column=value"
    by_column: NotRequired[str]


def get_row_noun(metrics: Mapping[str, object]) -> str:
    """Return the noun for what `metrics["rows"]` counts."""
    return "case" if "instances" in metrics else "image"


def split_by_interventions(metrics: EvaluationMetrics) -> dict[bool, PredictionMetrics]:
    """Return the metrics of all rows, keyed by whether interventions were applied."""
    if "readings" in metrics:
        return {False: metrics["readings"]["without"], True: metrics}
    return {False: metrics, True: metrics["with_readings"]} if "with_readings" in metrics else {False: metrics}


def is_determined_by_class(metrics: ConceptMetrics) -> bool:
    """Return whether the class determines the concept's grades, or any of its values."""
    assessments = [metrics["grades"]] if "grades" in metrics else metrics.get("values", {}).values()
    return any(assessment["finding"] == "determined by the class" for assessment in assessments)
