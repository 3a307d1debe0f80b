"""Migrations from each released format version to the next. A step maps node to node, and uses no model class."""

from collections.abc import Callable

from clearcbm.serialization.codecs import Node


def _migrate_from_version_1(node: Node) -> Node:
    """Add the keys of version 2, including the decision rule, which version 1 derived from the head's name."""
    options = {name: value for name, value in node["options"].items() if name != "kind"}
    calibration = node["calibration"]
    is_clpc = options["head"] == "clpc"
    empty_codebook = {"one_hot": [], "classes": [], "concepts": [], "only_entries": False}
    probe = node["predictor"]["probe"]
    return node | {
        "options": options | {"folds": None},
        "backbone": node["backbone"]
        and node["backbone"] | dict.fromkeys(("integer_range", "float_range", "region_scale")),
        "concepts": [concept | {"range": None, "about": ""} for concept in node["schema"]["concepts"]],
        "layout": node["layout"] | empty_codebook | {"given": [], "region": None},
        "predictor": node["predictor"] | {"probe": probe | {"inverse_temperature": probe["sharpness"]}},
        "head": node["head"] | {"inverse_temperature": node["head"]["sharpness"], "evidence": None},
        "site": None,
        "facts": {"given": [], "items": []},
        "decision": {
            "rows": {name: calibration[name] for name in ("scores", "novelty", "labels", "units")},
            "worst_cases": None,
            "training": None,
            "unlearnt": [],
            "joint_scores": False,
            "classes": calibration["classes"],
            "measure": "distance" if is_clpc else "probability",
            "keeps_nearest": not is_clpc,
            "confidence": calibration["confidence"],
            "coverage": "per-class" if calibration["per_class"] else "marginal",
            "false_alarms": calibration["false_alarms"],
            "usual_novelty": calibration["usual_novelty"],
            "cross_validated": False,
        },
    }


def _migrate_from_version_2(node: Node) -> Node:
    """Add the keys of version 3, with the values that reproduce a version 2 model's predictions."""
    return node | {
        "backbone": node["backbone"] and node["backbone"] | {"model_args": None, "revision": None},
        "seen": node["seen"] | {"references": None},
        "layout": node["layout"]
        | {"accept": [], "unannotated": [], "concepts": [entry | {"unit": ""} for entry in node["layout"]["concepts"]]},
        "facts": node["facts"] | {"given": [covariate | {"unit": ""} for covariate in node["facts"]["given"]]},
    }


def _migrate_from_version_3(node: Node) -> Node:
    """Add the keys of version 4, with the values of a pure bottleneck for one image and one unordered class."""
    node = node | {"residual": None, "probe_scaling": None, "label_probe": None, "pooler": None}
    node = node | {"decision": node["decision"] | {"view_rules": {}}}
    node = node | {"layout": node["layout"] | {"task": None, "order": [], "labels": [], "case": None, "views": []}}
    stack_keys = {"intensity": {"window": None, "is_ct": None}, "reads_clips": False, "volumes": None}
    node = node | {"backbone": node["backbone"] and node["backbone"] | stack_keys}
    return node


MIGRATION_STEPS: dict[int, Callable[[Node], Node]] = {
    1: _migrate_from_version_1,
    2: _migrate_from_version_2,
    3: _migrate_from_version_3,
}
FORMAT_VERSION = max(MIGRATION_STEPS) + 1


def migrate_model(node: Node, version: int) -> Node:
    """Convert `node` from format `version` to `FORMAT_VERSION`."""
    for source_version in range(version, FORMAT_VERSION):
        node = MIGRATION_STEPS[source_version](node)
    return node
