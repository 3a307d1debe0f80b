"""The stored form of a whole model: its first stage, its targets and its fingerprints."""

from collections.abc import Mapping
from typing import Any

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.multilabel import join_targets
from clearcbm.data.fingerprints import FingerprintIndex, Fingerprints
from clearcbm.data.schema import ConceptSchema
from clearcbm.models.concepts import (
    ConceptFrequencies,
)
from clearcbm.models.options import FitOptions
from clearcbm.models.pooling import POOLERS
from clearcbm.serialization.codecs import Node
from clearcbm.serialization.codecs.columns import (
    decode_column_mapping,
    decode_concept,
    encode_column_mapping,
    encode_concept,
)
from clearcbm.serialization.codecs.decision import decode_decision_rule, encode_decision_rule
from clearcbm.serialization.codecs.stages import (
    decode_backbone,
    decode_covariate_indicators,
    decode_head,
    decode_label_probe,
    decode_ood_detector,
    decode_predictor,
    decode_probe_scaling,
    decode_residual,
    decode_site_correction,
    encode_backbone,
    encode_covariate_indicators,
    encode_head,
    encode_label_probe,
    encode_ood_detector,
    encode_predictor,
    encode_probe_scaling,
    encode_residual,
    encode_site_correction,
)


def encode_model(model: CalibratedModel) -> Node:
    """Encode the first stage once. The keys of the second stage are at the top level, or under each of "targets"."""
    targets = {str(index): _encode_target(target) for index, target in enumerate(model.targets.values())}
    return {
        **({"targets": targets} if model.label_names else targets["0"]),
        "options": dict(vars(model.options)),  # keyed by the options' public keywords
        "layout": encode_column_mapping(model.column_mapping),
        "concepts": [encode_concept(concept) for concept in model.schema.concepts],
        "backbone": model.backbone and encode_backbone(model.backbone),
        "pooler": model.pooler and {"kind": model.pooler.kind, **model.pooler.to_state()},
        "predictor": encode_predictor(model.predictor),
        "facts": encode_covariate_indicators(model.covariate_indicators),
        "novelty": encode_ood_detector(model.ood_detector),
        "seen": _encode_fingerprint_index(model.fingerprint_index),
        "evaluation": model.evaluation and {"json": model.evaluation},
        "concept_figures": model.concept_metrics and {"json": model.concept_metrics},
    }


def _encode_target(model: CalibratedModel) -> Node:
    return {
        "classes": list(model.classes),
        "class_sizes": model.class_sizes,
        "head": encode_head(model.head),
        "residual": model.residual and encode_residual(model.residual),
        "probe_scaling": model.probe_scaling and encode_probe_scaling(model.probe_scaling),
        "shares": {
            "inside": model.concept_frequencies.in_class,
            "outside": model.concept_frequencies.out_of_class,
            "cases": model.concept_frequencies.in_class_counts,
        },
        "decision": encode_decision_rule(model.decision_rule),
        "site": model.site_correction and encode_site_correction(model.site_correction),
        "label_probe": model.label_probe and encode_label_probe(model.label_probe),
    }


def decode_model(node: Node) -> CalibratedModel:
    options = FitOptions(**node["options"])
    shared_fields: dict[str, Any] = {
        "options": options,
        "column_mapping": decode_column_mapping(node["layout"]),
        "schema": ConceptSchema(tuple(map(decode_concept, node["concepts"]))),
        "backbone": node["backbone"] and decode_backbone(node["backbone"]),
        "pooler": node["pooler"] and POOLERS[node["pooler"]["kind"]].from_state(node["pooler"]),
        "predictor": decode_predictor(node["predictor"]),
        "covariate_indicators": decode_covariate_indicators(node["facts"]),
        "ood_detector": decode_ood_detector(node["novelty"]),
        "fingerprint_index": _decode_fingerprint_index(node["seen"]),
        "evaluation": node["evaluation"] and node["evaluation"]["json"],
        "concept_metrics": node.get("concept_figures") and node["concept_figures"]["json"],
    }
    target_nodes = node["targets"].values() if "targets" in node else [node]
    return join_targets([_decode_target(target, shared_fields) for target in target_nodes], options)


def _decode_target(node: Node, shared_fields: Mapping[str, Any]) -> CalibratedModel:
    frequencies = node["shares"]
    return CalibratedModel(
        **shared_fields,
        classes=tuple(node["classes"]),
        class_sizes=node["class_sizes"],
        head=decode_head(node["head"], shared_fields["options"].head),
        residual=node["residual"] and decode_residual(node["residual"]),
        probe_scaling=node["probe_scaling"] and decode_probe_scaling(node["probe_scaling"]),
        concept_frequencies=ConceptFrequencies(frequencies["inside"], frequencies["outside"], frequencies["cases"]),
        decision_rule=decode_decision_rule(node["decision"]),
        site_correction=node["site"] and decode_site_correction(node["site"]),
        label_probe=node["label_probe"] and decode_label_probe(node["label_probe"]),
    )


def _encode_fingerprint_index(index: FingerprintIndex) -> Node:
    references = index.references
    return {
        "salt": index.salt,
        "trained": index.training_digests,
        "calibrated": index.calibration_digests,
        "references": references
        and {"digests": references.digests, "signatures": references.signatures, "projections": references.projections},
    }


def _decode_fingerprint_index(node: Node) -> FingerprintIndex:
    references = node["references"] and Fingerprints(**node["references"])
    return FingerprintIndex(node["salt"], node["trained"], node["calibrated"], references)
