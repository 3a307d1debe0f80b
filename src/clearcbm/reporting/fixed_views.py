"""Text about fixed views: their weights in a model, and those that a case lacks or has swapped."""

from collections.abc import Iterator
from itertools import compress

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.models.fixed_views import ViewOodDetector, ViewPredictor, decode_view_set
from clearcbm.reporting.phrases import humanize_name
from clearcbm.utils.errors import format_list


def compute_view_weights(model: CalibratedModel) -> dict[str, list[float]]:
    """Return {concept: each view's weight in a case that has every view}. It is empty without fixed views."""
    if not isinstance(model.predictor, ViewPredictor):
        return {}
    weights = model.predictor.concept_fusion.weights[:, model.schema.score_offsets]
    return dict(zip(map(humanize_name, model.schema.names), weights.T.tolist(), strict=True))


def describe_view_weights(model: CalibratedModel) -> str | None:
    """State each view's mean weight over the concepts, and its weight in the class probe."""
    predictor = model.predictor
    if not isinstance(predictor, ViewPredictor):
        return None

    def format_weights(weights: list[float]) -> str:
        return ", ".join(f"{view} {weight:.0%}" for view, weight in zip(model.views, weights, strict=True))

    concept_weights = predictor.concept_fusion.weights[:, model.schema.score_offsets].mean(axis=1).tolist()
    text = f"Mean weight of each view in the concept scores: {format_weights(concept_weights)}."
    if model.label_names:  # each label has its own probe
        return text
    return f"{text} In the class probe: {format_weights(predictor.probe_fusion.weights[:, 0].tolist())}."


def check_view_calibration(model: CalibratedModel) -> Iterator[str]:
    """Warn of the incomplete view sets that too few calibration cases have."""
    rule = model.decision_rule
    view_masks = {view_set: decode_view_set(view_set, len(model.views)) for view_set in rule.view_rules}
    names = [
        " + ".join(compress(model.views, view_mask))
        for view_set, view_mask in view_masks.items()
        if not view_mask.all() and rule.has_too_few_rows(view_set)
    ]
    if names:
        yield (
            f"Too few calibration cases have these views: {format_list(names)}. To keep the guarantees, a case with "
            f"only those may get every class in its set{', or always be referred' if rule.referral else ''}."
        )


def format_missing_views(case: Prediction) -> str | None:
    missing_views = [view for view in case.calibrated_model.views if view not in case.views]
    if not missing_views:
        return None
    return f"Missing view: {format_list(missing_views)}. The answer rests on {format_list(case.views)} alone."


def format_swapped_views(case: Prediction) -> str | None:
    """Name the images of an abstention that resemble another view, or return None if there are none."""
    model = case.calibrated_model
    if not isinstance(model.ood_detector, ViewOodDetector) or case.instances is None or not case.abstain:
        return None
    predicted_views = model.ood_detector.classify_views(case.instances)
    clauses = [
        f"the image given as {view} resembles the view {model.views[index]}"
        for view, index in zip(model.views, predicted_views, strict=True)
        if view in case.views and model.views[index] != view
    ]
    return f"The views may be swapped: {', and '.join(clauses)}." if clauses else None
