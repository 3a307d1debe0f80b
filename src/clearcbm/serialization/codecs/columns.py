"""The stored form of the column mapping and the concept schema."""

from clearcbm.data.codebook import ConceptSpec
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.column_values import is_qualified_by
from clearcbm.data.recoding import Recoding, RecodingTarget
from clearcbm.data.schema import Concept
from clearcbm.serialization.codecs import Node


def encode_column_mapping(mapping: ColumnMapping) -> Node:
    """Encode `mapping`, omitting accepted values of the group and image columns: those are patient ids and paths."""
    id_columns = list(filter(None, [mapping.group, mapping.case, mapping.image, *mapping.views]))
    return {
        "image": mapping.image,
        "views": list(mapping.views),
        "label": mapping.label,
        "task": mapping.task,
        "order": list(mapping.order),
        "split": mapping.split,
        "group": mapping.group,
        "case": mapping.case,
        "unknown": list(mapping.unknown),
        "blank_absent": list(mapping.blank_absent),
        "blank_unknown": list(mapping.blank_unknown),
        "given": list(mapping.covariates),
        "region": mapping.region,
        "one_hot": list(mapping.one_hot),
        "classes": _encode_recoding(mapping.classes),
        "labels": [_encode_concept_spec(spec) for spec in mapping.labels],
        "concepts": [_encode_concept_spec(spec) for spec in mapping.concepts],
        "only_entries": mapping.declared_concepts_only,
        "accept": [item for item in mapping.accept if not any(is_qualified_by(item, name) for name in id_columns)],
        "unannotated": list(mapping.unannotated),
    }


def decode_column_mapping(node: Node) -> ColumnMapping:
    return ColumnMapping(
        image=node["image"],
        views=tuple(node["views"]),
        label=node["label"],
        task=node["task"],
        order=tuple(node["order"]),
        split=node["split"],
        group=node["group"],
        case=node["case"],
        unknown=tuple(node["unknown"]),
        blank_absent=tuple(node["blank_absent"]),
        blank_unknown=tuple(node["blank_unknown"]),
        covariates=tuple(node["given"]),
        region=node["region"],
        one_hot=tuple(node["one_hot"]),
        classes=_decode_recoding(node["classes"]),
        labels=tuple(map(_decode_concept_spec, node["labels"])),
        concepts=tuple(map(_decode_concept_spec, node["concepts"])),
        declared_concepts_only=node["only_entries"],
        accept=tuple(node["accept"]),
        unannotated=tuple(node["unannotated"]),
    )


def _encode_recoding(recoding: Recoding) -> list[Node]:
    return [{"name": target.name, "patterns": list(target.patterns)} for target in recoding.targets]


def _decode_recoding(nodes: list[Node]) -> Recoding:
    return Recoding(tuple(RecodingTarget(node["name"], tuple(node["patterns"])) for node in nodes))


def _encode_concept_spec(spec: ConceptSpec) -> Node:
    return {
        "name": spec.name,
        "column": spec.column,
        "values": _encode_recoding(spec.values),
        "contains": list(spec.contains),
        "range": spec.range,
        "unknown": list(spec.unknown),
        "about": spec.about,
        "unit": spec.unit,
    }


def _decode_concept_spec(node: Node) -> ConceptSpec:
    return ConceptSpec(
        name=node["name"],
        column=node["column"],
        values=_decode_recoding(node["values"]),
        contains=tuple(node["contains"]),
        range=node["range"] and tuple(node["range"]),
        unknown=tuple(node["unknown"]),
        about=node["about"],
        unit=node["unit"],
    )


def encode_concept(concept: Concept) -> Node:
    return {
        "name": concept.name,
        "categories": list(concept.categories),
        "range": concept.range,
        "about": concept.description,
    }


def decode_concept(node: Node) -> Concept:
    return Concept(node["name"], tuple(node["categories"]), node["range"] and tuple(node["range"]), node["about"])
