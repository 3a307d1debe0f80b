"""The stored form of the backbone, concept predictor, covariates, head, residual, site correction and OOD detector."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TypeVar

from clearcbm.calibration.shift import SiteCorrection
from clearcbm.data.covariates import Covariate
from clearcbm.data.volumes.settings import IntensitySettings, VolumeSettings
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.models.concepts import (
    ClassPrior,
    ClassProbe,
    ConceptPredictor,
    Layer,
    LinearConceptPredictor,
    LinearLayer,
)
from clearcbm.models.covariates import CovariateIndicator, CovariateIndicators
from clearcbm.models.fixed_views import ViewFusion, ViewOodDetector, ViewPredictor, ViewProbe
from clearcbm.models.head_registry import HEADS
from clearcbm.models.heads import Head, RuleHead
from clearcbm.models.ood import OodDetector
from clearcbm.models.residual import ProbeScaling, Residual
from clearcbm.serialization.codecs import Node

T = TypeVar("T")


def encode_backbone(backbone: BackboneSpec) -> Node:
    preprocessing = backbone.preprocessing
    return {
        "source": backbone.source,
        "sha256": backbone.sha256,
        "architecture": backbone.architecture,
        "size": preprocessing.image_size,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "interpolation": preprocessing.interpolation,
        "tuned": backbone.is_finetuned,
        "recipe": preprocessing.version,
        "integer_range": preprocessing.integer_range,
        "float_range": preprocessing.float_range,
        "region_scale": preprocessing.region_scale,
        "intensity": asdict(preprocessing.intensity),
        "reads_clips": preprocessing.reads_clips,
        "volumes": preprocessing.volumes and asdict(preprocessing.volumes),
        "model_args": backbone.model_args,
        "revision": backbone.revision,
        "has_feature_maps": backbone.has_feature_maps,
    }


def decode_backbone(node: Node) -> BackboneSpec:
    preprocessing = Preprocessing(
        version=node["recipe"],
        image_size=node["size"],
        mean=tuple(node["mean"]),
        std=tuple(node["std"]),
        interpolation=node["interpolation"],
        integer_range=node["integer_range"] and tuple(node["integer_range"]),
        float_range=node["float_range"] and tuple(node["float_range"]),
        region_scale=node["region_scale"],
        intensity=IntensitySettings(**_convert_lists(node["intensity"])),
        reads_clips=node["reads_clips"],
        volumes=node["volumes"] and VolumeSettings(**_convert_lists(node["volumes"])),
    )
    return BackboneSpec(
        source=node["source"],
        sha256=node["sha256"],
        architecture=node["architecture"],
        preprocessing=preprocessing,
        is_finetuned=node["tuned"],
        has_feature_maps=node.get("has_feature_maps", True),
        model_args=node["model_args"],
        revision=node["revision"],
    )


def _convert_lists(node: Node) -> Node:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in node.items()}


def _encode_linear(layer: LinearLayer) -> Node:
    return {"weights": layer.weights, "bias": layer.bias}


def _decode_linear(node: Node) -> LinearLayer:
    return LinearLayer(node["weights"], node["bias"])


def _encode_views(items: Iterable[T], encode: Callable[[T], Node]) -> Node:
    """Encode one item for each fixed view, by its index. A list could not hold arrays."""
    return {str(index): encode(item) for index, item in enumerate(items)}


def _encode_fusion(fusion: ViewFusion) -> Node:
    return {"weights": fusion.weights, "center": fusion.center, "gain": fusion.gain}


def _decode_fusion(node: Node) -> ViewFusion:
    return ViewFusion(node["weights"], node["center"], node["gain"])


def encode_label_probe(probe: Layer) -> Node:
    if isinstance(probe, ViewProbe):
        return {"views": _encode_views(probe.layers, encode_label_probe), "fusion": _encode_fusion(probe.fusion)}
    assert isinstance(probe, LinearLayer)
    return _encode_linear(probe)


def decode_label_probe(node: Node) -> Layer:
    if "views" in node:
        return ViewProbe(tuple(map(_decode_linear, node["views"].values())), _decode_fusion(node["fusion"]))
    return _decode_linear(node)


def encode_predictor(predictor: ConceptPredictor) -> Node:
    if isinstance(predictor, ViewPredictor):
        return {
            "views": _encode_views(predictor.predictors, encode_predictor),
            "concept_fusion": _encode_fusion(predictor.concept_fusion),
            "probe_fusion": _encode_fusion(predictor.probe_fusion),
        }
    if not isinstance(predictor, LinearConceptPredictor):
        raise TypeError(f"the model format has no encoding for a concept predictor of type {type(predictor).__name__}")
    probe = predictor.probe
    prior = predictor.prior
    return {
        "mean": predictor.mean,
        "scale": predictor.scale,
        "direct": _encode_linear(predictor.linear),
        "probe": {"outputs": _encode_linear(probe.linear), "inverse_temperature": probe.inverse_temperature},
        "prior": prior and {"frequencies": prior.frequencies, "trust": prior.prior_weights},
    }


def decode_predictor(node: Node) -> ConceptPredictor:
    if "views" in node:
        predictors = tuple(map(decode_predictor, node["views"].values()))
        return ViewPredictor(predictors, _decode_fusion(node["concept_fusion"]), _decode_fusion(node["probe_fusion"]))
    probe = node["probe"]
    prior = node["prior"]
    return LinearConceptPredictor(
        mean=node["mean"],
        scale=node["scale"],
        linear=_decode_linear(node["direct"]),
        probe=ClassProbe(_decode_linear(probe["outputs"]), probe["inverse_temperature"]),
        prior=prior and ClassPrior(prior["frequencies"], prior["trust"]),
    )


def encode_covariate_indicators(indicators: CovariateIndicators) -> Node:
    return {
        "given": [_encode_covariate(covariate) for covariate in indicators.covariates],
        "items": [
            {"column": indicator.covariate_index, "value": indicator.value, "share": indicator.frequency}
            for indicator in indicators.items
        ],
    }


def decode_covariate_indicators(node: Node) -> CovariateIndicators:
    return CovariateIndicators(
        covariates=tuple(map(_decode_covariate, node["given"])),
        items=tuple(
            CovariateIndicator(indicator["column"], indicator["value"], indicator["share"])
            for indicator in node["items"]
        ),
    )


def _encode_covariate(covariate: Covariate) -> Node:
    return {
        "column": covariate.column,
        "kind": covariate.kind,
        "categories": list(covariate.categories),
        "span": covariate.value_range,
        "unit": covariate.unit,
    }


def _decode_covariate(node: Node) -> Covariate:
    return Covariate(
        node["column"], node["kind"], tuple(node["categories"]), node["span"] and tuple(node["span"]), node["unit"]
    )


def encode_head(head: Head) -> Node:
    return {"kind": head.kind, **head.to_state()}


def decode_head(node: Node, head_name: str) -> Head:
    """Decode the head that is registered as `head_name`. With one trained class, any trainer returns a `RuleHead`."""
    classes = {head_class.kind: head_class for head_class in (RuleHead, HEADS[head_name].import_head_class())}
    head: Head = classes[node["kind"]].from_state(node)
    return head


def encode_residual(residual: Residual) -> Node:
    return {
        "probe_scaling": encode_probe_scaling(residual.probe_scaling),
        "regression": _encode_linear(residual.regression),
        "directions": residual.directions,
        "decision_fraction": residual.decision_fraction,
    }


def decode_residual(node: Node) -> Residual:
    return Residual(
        probe_scaling=decode_probe_scaling(node["probe_scaling"]),
        regression=_decode_linear(node["regression"]),
        directions=node["directions"],
        decision_fraction=node["decision_fraction"],
    )


def encode_probe_scaling(scaling: ProbeScaling) -> Node:
    return {"scales": scaling.scales, "mixed_classes": scaling.mixed_classes, "mixing": _encode_linear(scaling.mixing)}


def decode_probe_scaling(node: Node) -> ProbeScaling:
    return ProbeScaling(node["scales"], node["mixed_classes"], _decode_linear(node["mixing"]))


def encode_site_correction(correction: SiteCorrection) -> Node:
    return {
        "added_offsets": correction.added_offsets,
        "trained_inverse_temperature": correction.trained_inverse_temperature,
    }


def decode_site_correction(node: Node) -> SiteCorrection:
    return SiteCorrection(node["added_offsets"], node["trained_inverse_temperature"])


def encode_ood_detector(detector: OodDetector | ViewOodDetector) -> Node:
    if isinstance(detector, ViewOodDetector):
        return {
            "views": _encode_views(detector.detectors, encode_ood_detector),
            "view_classifier": _encode_linear(detector.view_classifier),
        }
    return {
        "centres": detector.cluster_centers,
        "class_outputs": detector.class_logits,
        "middle": detector.median,
        "spread": detector.scale,
        "usual": detector.training_threshold,
    }


def decode_ood_detector(node: Node) -> OodDetector | ViewOodDetector:
    if "views" in node:
        detectors = tuple(map(_decode_image_detector, node["views"].values()))
        return ViewOodDetector(detectors, _decode_linear(node["view_classifier"]))
    return _decode_image_detector(node)


def _decode_image_detector(node: Node) -> OodDetector:
    return OodDetector(node["centres"], node["class_outputs"], node["middle"], node["spread"], node["usual"])
