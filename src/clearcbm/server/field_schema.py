"""The fields that a reader can set, and the canonical spelling of their values."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.covariates import Covariate, find_covariate
from clearcbm.data.schema import ConceptSchema
from clearcbm.data.tables.labels import CODE_BY_WORD
from clearcbm.data.text import find_name_index, is_missing_value, to_key
from clearcbm.data.volumes.settings import VolumeSettings
from clearcbm.server.event_store import LABEL_FIELD, get_label_field, is_decision_field
from clearcbm.utils.errors import InputError, format_list

UNKNOWN_VALUE = "unknown"  # of a yes/no label. It is exported as an empty cell
LABEL_VALUES = ("no", "yes", UNKNOWN_VALUE)


@dataclass(frozen=True)
class FieldSchema:
    """The fields of a model or a codebook. A *field* is the class or a yes/no label, a concept or a covariate."""

    column_mapping: ColumnMapping
    concept_schema: ConceptSchema
    classes: tuple[str, ...]
    covariates: tuple[Covariate, ...]
    volumes: VolumeSettings | None = None  # of a model of volumes

    def __post_init__(self) -> None:
        if names := [name for name in self.label_fields if self.concept_schema.find_index(name) is not None]:
            raise InputError(
                f"{format_list(map(repr, names))} is both a label and a concept, and the export has one column for a "
                "name: rename the concept's column, or declare the label as [labels.NAME] in a codebook, and fit again"
            )

    @classmethod
    def from_model(cls, model: CalibratedModel) -> "FieldSchema":
        covariates = model.covariate_indicators.covariates
        return cls(model.column_mapping, model.schema, model.classes, covariates, model.volume_settings)

    @property
    def has_optional_regions(self) -> bool:
        """Whether a case may have a region, although the model was fitted without."""
        return not self.column_mapping.region and bool(self.volumes and self.volumes.accepts_regions)

    @cached_property
    def label_fields(self) -> dict[str, str]:
        """{label: its field}, for a multilabel task."""
        return {spec.name: get_label_field(spec.name) for spec in self.column_mapping.labels}

    @property
    def decision_fields(self) -> list[str]:
        return list(self.label_fields.values()) or [LABEL_FIELD]

    @property
    def fields(self) -> list[str]:
        return [*self.decision_fields, *self.concept_schema.names, *(covariate.column for covariate in self.covariates)]

    def resolve_field(self, name: str) -> str:
        """Return the field called `name`, ignoring letter case and a covariate's leading underscore."""
        if name in self.decision_fields:
            return name
        if name == LABEL_FIELD:
            raise InputError(f"this model has yes/no labels, so name one: {format_list(self.label_fields)}")
        if self.concept_schema.find_index(name) is None:
            for label, field in self.label_fields.items():
                if to_key(label) == to_key(name):
                    return field
            covariate_index = find_covariate(self.covariates, name)
            if covariate_index is not None:
                return self.covariates[covariate_index].column
        return self.concept_schema.names[self.concept_schema.get_index(name)]

    def normalize_value(self, field: str, raw_value: object) -> str:
        """Return the canonical spelling of `raw_value`, which is the one that is stored, compared and exported."""
        if field == LABEL_FIELD:
            return self.classes[find_name_index(raw_value, self.classes, "class")]
        if is_decision_field(field):
            code = CODE_BY_WORD.get(to_key(raw_value))
            if code is None and raw_value is not None and to_key(raw_value) != UNKNOWN_VALUE:
                raise InputError(f"the label {field.strip()!r} is yes, no or unknown, not {raw_value!r:.80}")
            return UNKNOWN_VALUE if code is None else LABEL_VALUES[code]
        concept_index = self.concept_schema.find_index(field)
        if concept_index is not None:
            concept = self.concept_schema.concepts[concept_index]
            return concept.format_code(concept.parse_value(raw_value))
        covariate = next(covariate for covariate in self.covariates if covariate.column == field)
        return str(covariate.to_json_value(covariate.parse_value(raw_value)))

    def normalize_decision(self, label: str | None, labels: Mapping[str, object] | None) -> dict[str, str]:
        """Return the canonical values by field: of the class `label` or, for a multilabel task, of `labels`."""
        if not self.label_fields:
            if label is None or labels is not None:
                raise InputError('this model gives a case one class: send `label`, as in {"label": CLASS}')
            return {LABEL_FIELD: self.normalize_value(LABEL_FIELD, label)}
        if label is not None or not labels:
            raise InputError('this model has yes/no labels: send `labels`, as in {"labels": {LABEL: "yes"}}')
        fields = [self.decision_fields[find_name_index(name, list(self.label_fields), "label")] for name in labels]
        return {field: self.normalize_value(field, value) for field, value in zip(fields, labels.values(), strict=True)}

    def normalize_interventions(self, interventions: Mapping[str, object]) -> dict[str, str]:
        """Return the canonical concept and covariate values of `interventions` by field, omitting missing values."""
        if LABEL_FIELD in interventions:
            raise InputError("each key of `edits` must name a concept or a covariate, but one is empty")
        raw_values = {self.resolve_field(name): value for name, value in interventions.items()}
        for field in filter(is_decision_field, raw_values):
            raise InputError(f"{field.strip()!r} is a label, and not a concept or a covariate: record it with /decide")
        return {
            field: self.normalize_value(field, raw_value)
            for field, raw_value in raw_values.items()
            if not is_missing_value(raw_value)
        }

    def is_valid_value(self, field: str, value: str) -> bool:
        """Return whether the schema has `field` and `value`. One saved under another codebook or model may not."""
        with suppress(InputError):
            return bool(self.normalize_value(self.resolve_field(field), value))
        return False

    def normalize_cell(self, field: str, cell: str) -> str:
        """Return the canonical spelling of `cell`, or the stripped `cell` if it is not a valid value of `field`."""
        if cell.strip():
            with suppress(InputError):
                return self.normalize_value(self.resolve_field(field), cell)
        return cell.strip()


def to_cell(field: str, value: str) -> str:
    """Return the cell that holds a reader's `value` of `field`."""
    return "" if value == UNKNOWN_VALUE and field != LABEL_FIELD and is_decision_field(field) else value
