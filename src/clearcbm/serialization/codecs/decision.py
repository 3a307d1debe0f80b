"""The stored form of the calibration scores, the decision rule and the referral rule."""

from clearcbm.calibration.decision import DecisionRule
from clearcbm.calibration.referral import PointsReferral, Referral
from clearcbm.models.model import CalibrationRows, ScoreSet, WorstCaseScores
from clearcbm.serialization.codecs import Node


def _encode_scores(rows: CalibrationRows, worst_cases: WorstCaseScores | None) -> Node:
    return {
        "rows": {"scores": rows.scores, "novelty": rows.ood_scores, "labels": rows.labels, "units": rows.groups},
        "worst_cases": worst_cases
        and {
            "with_blanks": worst_cases.missing_covariate_scores,
            "annotated": worst_cases.annotated_indices,
            "with_readings": worst_cases.intervention_scores,
        },
    }


def _decode_scores(node: Node) -> ScoreSet:
    rows, worst_cases = node["rows"], node["worst_cases"]
    return ScoreSet(
        CalibrationRows(rows["scores"], rows["novelty"], rows["labels"], rows["units"]),
        worst_cases
        and WorstCaseScores(worst_cases["with_blanks"], worst_cases["annotated"], worst_cases["with_readings"]),
    )


def _encode_referral(referral: Referral) -> Node:
    return {
        **_encode_scores(referral.rows, referral.worst_cases),
        "positive": list(referral.positive),
        "sensitivity": referral.sensitivity,
        "has_floors": referral.has_class_thresholds,
        "points": _encode_points(referral) if isinstance(referral, PointsReferral) else None,
    }


def _encode_points(referral: PointsReferral) -> Node:
    return {
        "factor": referral.factor,
        "intercept": referral.intercept,
        "lowest": referral.min_total,
        "totals": referral.totals,
        "supplied": referral.supplied_threshold,
    }


def _decode_referral(node: Node | None) -> Referral | None:
    if node is None:
        return None
    referral = Referral(
        positive=tuple(node["positive"]),
        sensitivity=node["sensitivity"],
        has_class_thresholds=node["has_floors"],
        **_decode_scores(node)._asdict(),
    )
    points = node["points"]
    if points is None:
        return referral
    return PointsReferral(
        **vars(referral),
        factor=points["factor"],
        intercept=points["intercept"],
        min_total=points["lowest"],
        totals=points["totals"],
        supplied_threshold=points["supplied"],
    )


def encode_decision_rule(rule: DecisionRule) -> Node:
    training_scores = rule.training_scores
    return {
        **_encode_scores(rule.rows, rule.worst_cases),
        "training": training_scores and _encode_scores(*training_scores),
        "unlearnt": list(rule.untrained_classes),
        "joint_scores": rule.uses_joint_scores,
        "classes": rule.class_count,
        "measure": rule.measure,
        "keeps_nearest": rule.includes_predicted_class,
        "confidence": rule.confidence,
        "coverage": rule.coverage,
        "false_alarms": rule.false_alarm_rate,
        "usual_novelty": rule.training_ood_threshold,
        "cross_validated": rule.cross_validated,
        "referral": rule.referral and _encode_referral(rule.referral),
        "view_rules": {str(view_set): encode_decision_rule(item) for view_set, item in rule.view_rules.items()},
    }


def decode_decision_rule(node: Node) -> DecisionRule:
    return DecisionRule(
        **_decode_scores(node)._asdict(),
        training_scores=node["training"] and _decode_scores(node["training"]),
        untrained_classes=tuple(node["unlearnt"]),
        uses_joint_scores=node["joint_scores"],
        class_count=node["classes"],
        measure=node["measure"],
        includes_predicted_class=node["keeps_nearest"],
        confidence=node["confidence"],
        coverage=node["coverage"],
        false_alarm_rate=node["false_alarms"],
        training_ood_threshold=node["usual_novelty"],
        cross_validated=node["cross_validated"],
        referral=_decode_referral(node.get("referral")),
        view_rules={int(view_set): decode_decision_rule(item) for view_set, item in node["view_rules"].items()},
    )
