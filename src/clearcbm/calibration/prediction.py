"""One case's view of a prediction batch, and its JSON record."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import NotRequired, Self, TypedDict, cast

import numpy as np

from clearcbm.calibration.model import CalibratedModel, PredictionBatch
from clearcbm.data.bags import CaseInstances
from clearcbm.data.schema import YES
from clearcbm.data.text import find_name_index, to_key
from clearcbm.models.heads import Head
from clearcbm.models.interventions import apply_interventions
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError

# Reserved for the columns of a table of records.
COLUMN_PREFIXES = ("probability:", "distance:", "residual:", "concept:", "label_set:", "refer:", "table:")
BAG_FIELDS = ("case", "images", "unfamiliar_images", "skipped_images")  # only in the record of several images


class TargetRecord(TypedDict):
    probability: float | None
    label_set: list[str]
    refer: bool | None


class Record(TypedDict):
    """The output of `predict` and the HTTP API. docs/reading-results.md explains each field."""

    image: str | None
    case: NotRequired[str | None]
    images: NotRequired[list[str | None]]
    views: NotRequired[list[str]]
    unfamiliar_images: NotRequired[list[str | None]]
    skipped_images: NotRequired[list[str | None]]
    label: str | None
    nearest: str | None
    label_set: list[str]
    abstain: bool
    outlier_p: float | None
    probabilities: dict[str, float]
    distances: dict[str, float]
    concepts: dict[str, float]
    error: str | None
    expected_grade: NotRequired[float | None]
    residual: NotRequired[dict[str, float]]
    targets: NotRequired[Mapping[str, Mapping[str, object]]]  # TargetRecord, which pydantic rejects before Python 3.12
    risk: NotRequired[float | None]
    refer: NotRequired[bool]
    points: NotRequired[float | None]
    edited: NotRequired[bool]
    edits: NotRequired[dict[str, str]]
    suggested: NotRequired[dict[str, float]]
    given: NotRequired[dict[str, float | str | None]]
    guaranteed: NotRequired[bool]


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Prediction:
    """A view of one row of `batch`. An unreadable image has no batch, only `image` and `error`."""

    image: str | None
    calibrated_model: CalibratedModel
    batch: PredictionBatch | None = None
    row: int = 0
    error: str | None = None
    edits: Mapping[str, str] = field(default_factory=dict)
    kept: Mapping[str, str] | None = None  # the raw cells of the table columns that `keep` named
    case: str | None = None  # the id in the table's case column
    images: tuple[str | None, ...] = ()  # the names of all its images, if the model takes several
    instances: CaseInstances | None = None  # if the model has a pooler

    @property
    def label(self) -> str | None:
        """The predicted class, or None when the model abstains."""
        nearest = self.nearest
        return None if self.abstain else nearest

    @property
    def nearest(self) -> str | None:
        """The predicted class, even when the model abstains. None only for an unreadable image."""
        self._require_single_target("a predicted class")
        if self.batch is None:
            return None
        return self.calibrated_model.classes[int(self.batch.distances[self.row].argmin())]

    @property
    def label_set(self) -> list[str]:
        """The classes in the prediction set, by distance or, for grades, in order. Empty on abstention."""
        self._require_single_target("`label_set`")
        if self.batch is None:
            return []
        class_indices = self.batch.sets[self.row].nonzero()[0]
        if len(class_indices) > 1:
            distances = self.batch.distances[self.row, class_indices]
            class_indices = self.calibrated_model.task.sort_classes(class_indices, distances)
        return [self.calibrated_model.classes[index] for index in class_indices.tolist()]

    @property
    def abstain(self) -> bool:
        """Whether the prediction set is empty. See `MultilabelBatch.abstain` for a model with several."""
        if self.batch is not None and self.batch.targets:
            return bool(self.batch.abstain[self.row])
        return self.batch is None or not self.batch.sets[self.row].any()

    @property
    def targets(self) -> dict[str, TargetRecord]:
        """{label: its probability of yes, its set of "no" and "yes", and its referral}, for a multilabel model.

        `refer` is None for a label that `positive` does not name.
        """
        model = self.calibrated_model
        if self.batch is None:
            return {
                name: TargetRecord(probability=None, label_set=[], refer=name in model.positive_classes or None)
                for name in model.label_names
            }
        batches = zip(model.label_names, self.batch.targets, strict=True)
        return {name: _build_target_record(batch, self.row) for name, batch in batches}

    def select_target(self, label: str) -> Self:
        """Return this case for one label of a multilabel model: a prediction with the classes "not LABEL" and LABEL.

        Parameters
        ----------
        label : str
            The label's name.
        """
        targets = self.calibrated_model.targets
        index = find_name_index(label, names := list(targets), "label")
        batch = self.batch.targets[index] if self.batch and self.batch.targets else self.batch
        return replace(self, calibrated_model=targets[names[index]], batch=batch)

    def split_targets(self) -> list[Self]:
        """Return `select_target` of each label, referred ones first, then by descending probability; or just `self`."""
        if not self.calibrated_model.label_names:
            return [self]
        probabilities = self.probabilities
        targets = {name: self.select_target(name) for name in self.calibrated_model.label_names}
        return [
            targets[name]
            for name in sorted(targets, key=lambda name: (not targets[name].refer, -probabilities.get(name, 0)))
        ]

    @property
    def expected_grade(self) -> float | None:
        """The mean position in the order of the grades, from 0. None for unordered classes or an unreadable image."""
        if self.batch is None or self.batch.expected_grades is None:
            return None
        return float(self.batch.expected_grades[self.row])

    @property
    def risk(self) -> float | None:
        """The total probability of the positive classes. None without any, and for an unreadable image."""
        if self.batch is None or self.batch.risk is None:
            return None
        return float(self.batch.risk[self.row])

    @property
    def refer(self) -> bool | None:
        """Whether the case is referred, as every abstention is. None without positive classes."""
        if not self.calibrated_model.positive_classes:
            return None
        return self.batch is None or self.batch.refer is None or bool(self.batch.refer[self.row])

    @property
    def points(self) -> float | None:
        """A checklist's expected total, which is exact once every item has an intervention. None for another head."""
        if self.batch is None or self.batch.points is None:
            return None
        return float(self.batch.points[self.row])

    @property
    def outlier_p(self) -> float | None:
        """The conformal p-value: the fraction of calibration images with at least this one's OOD score."""
        return float(self.batch.outlier_p[self.row]) if self.batch else None

    @property
    def views(self) -> list[str]:
        """The fixed views that the prediction uses, in the order of `images`."""
        if self.batch is None or self.batch.view_mask is None:
            return []
        return list(compress(self.calibrated_model.views, self.batch.view_mask[self.row]))

    @property
    def unfamiliar_instances(self) -> list[int]:
        """The indices of the instances whose own OOD score makes the model abstain."""
        model = self.calibrated_model
        if self.instances is None or not self.abstain:
            return []
        threshold = model.reference_target.decision_rule.set_thresholds.ood_threshold
        return np.flatnonzero(model.ood_detector.compute_instance_scores(self.instances) > threshold).tolist()

    @property
    def unfamiliar_images(self) -> list[str | None]:
        """Those of `images` that are unlike the training images. Any of them makes the model abstain."""
        if self.instances is None or not self.images:
            return []
        return [self.images[index] for index in np.unique(self.instances.source_indices[self.unfamiliar_instances])]

    @property
    def skipped_indices(self) -> list[int]:
        """The indices of the unreadable `images` that `skip_unreadable` left out of the prediction."""
        if self.instances is None:
            return []
        return sorted(set(range(len(self.images))).difference(self.instances.source_indices.tolist()))

    @property
    def skipped_images(self) -> list[str | None]:
        """The names of the images at `skipped_indices`."""
        return [self.images[index] for index in self.skipped_indices]

    @property
    def probabilities(self) -> dict[str, float]:
        """{class: probability}, or for a multilabel model {label: probability of yes}."""
        return self._map_classes(self.batch.probabilities) if self.batch else {}

    @property
    def distances(self) -> dict[str, float]:
        """{class: the distance to its rule}."""
        self._require_single_target("`distances`")
        return self._map_classes(self.batch.distances) if self.batch else {}

    @property
    def residual(self) -> dict[str, float]:
        """{class: the residual's part of its distance}. A negative part favors the class. Empty without a residual."""
        if self.batch is None or self.batch.residuals is None:
            return {}
        return self._map_classes(self.batch.residuals)

    @property
    def head(self) -> Head:
        """The model's head, with this case's residual in its offsets, so that it gives this case's distances."""
        head, residuals = self.calibrated_model.head, self.require_batch().residuals
        return head if residuals is None else head.add_offsets(residuals[self.row])

    @property
    def concepts(self) -> dict[str, float]:
        """{score name: value from 0 to 1}. An intervention replaces the predicted score."""
        return _zip_to_dict(self.calibrated_model.schema.score_names, self.scores) if self.batch else {}

    @property
    def scores(self) -> FloatArray:
        """`concepts` as an array."""
        predicted = self.inputs[: self.calibrated_model.schema.score_count]
        return apply_interventions(predicted, self.interventions) if self.edits else predicted

    @property
    def suggested(self) -> dict[str, float]:
        """{score name: predicted score}, for the concepts that have an intervention."""
        names = self.calibrated_model.schema.score_names
        return {names[index]: float(self.inputs[index]) for index in np.flatnonzero(~np.isnan(self.interventions))}

    @property
    def given(self) -> dict[str, float | str | None]:
        """{covariate name: its value, or None if it is missing}."""
        indicators = self.calibrated_model.covariate_indicators
        values = self.batch.covariates[self.row] if self.batch else indicators.build_missing_values(1)[0]
        pairs = zip(indicators.covariates, values, strict=True)
        return {covariate.name: covariate.to_json_value(value) for covariate, value in pairs}

    @property
    def inputs(self) -> FloatArray:
        """The head's inputs: the predicted concept scores, then the covariate indicators."""
        return self.require_batch().inputs[self.row]

    @property
    def interventions(self) -> FloatArray:
        """`edits` in the layout of the scores, with NaN where there is no intervention."""
        return self.require_batch().interventions[self.row]

    @property
    def edited(self) -> bool:
        """Whether any concept has an intervention."""
        return bool(self.edits)

    @property
    def influential_edits(self) -> dict[str, str]:
        """The `edits` of concepts that can change a prediction."""
        model = self.calibrated_model
        return {
            name: value
            for name, value in self.edits.items()
            if model.influential_concepts[model.schema.get_index(name)]
        }

    @property
    def guaranteed(self) -> bool:
        """Whether the set was calibrated for this case's number of interventions, and for its covariates."""
        return self.batch is not None and bool(self.batch.is_guaranteed[self.row])

    def require_batch(self) -> PredictionBatch:
        """Return `batch`. For an unreadable image, raise `InputError` with `error` as the reason."""
        if self.batch is None:
            raise InputError(f"{self.case or self.image or 'the image'}: {self.error}")
        return self.batch

    def to_dict(self) -> Record:
        """Return the prediction record, as JSON types."""
        record = self._build_label_record() if self.calibrated_model.label_names else self._build_class_record()
        if self.calibrated_model.task.is_ordered:
            record["expected_grade"] = self.expected_grade
        if self.calibrated_model.options.residual:
            record["residual"] = self.residual
        if self.images:
            record = cast(Record, {"case": self.case, "images": list(self.images), **record})
            if self.calibrated_model.views:
                record["views"] = self.views
            record["unfamiliar_images"] = self.unfamiliar_images
            record["skipped_images"] = self.skipped_images
        if self.edits:
            record["edited"] = True
            record["edits"] = dict(self.edits)
            record["suggested"] = self.suggested
        if self.calibrated_model.covariate_indicators.covariates and self.batch:
            record["given"] = self.given
        if self.edits or self.calibrated_model.covariate_indicators.covariates:
            record["guaranteed"] = self.guaranteed
        return cast(Record, {**record, **self.get_kept_fields()}) if self.kept else record

    def _build_class_record(self) -> Record:
        label_set = self.label_set
        nearest = self.nearest
        record = Record(
            image=self.image,
            label=nearest if label_set else None,
            nearest=nearest,
            label_set=label_set,
            abstain=not label_set,
            outlier_p=self.outlier_p,
            probabilities=self.probabilities,
            distances=self.distances,
            concepts=self.concepts,
            error=self.error,
        )
        if self.refer is not None:
            record["risk"] = self.risk
            record["refer"] = self.refer
        if self.calibrated_model.head.point_scale:
            record["points"] = self.points
        return record

    def _build_label_record(self) -> Record:
        """Return the record of a multilabel model, in which `targets` replaces the fields about one class."""
        record = {"image": self.image, "targets": self.targets, "abstain": self.abstain, "outlier_p": self.outlier_p}
        referral = {} if self.refer is None else {"refer": self.refer}
        return cast(Record, record | referral | {"concepts": self.concepts, "error": self.error})

    def _map_classes(self, values: FloatArray) -> dict[str, float]:
        """Name this row of `values` by the model's classes. For a multilabel model, that is each label's yes."""
        row_values = values[self.row]
        return _zip_to_dict(self.calibrated_model.classes, row_values[:, YES] if row_values.ndim > 1 else row_values)

    def _require_single_target(self, feature: str) -> None:
        self.calibrated_model.require_single_target(feature, "use `targets`, or select_target(label)")

    def get_kept_fields(self) -> dict[str, str | None]:
        """Return `kept` as record fields. A column whose name a record reserves becomes "table:NAME"."""
        return {self._get_field_name(column): cell or None for column, cell in (self.kept or {}).items()}

    def _get_field_name(self, column: str) -> str:
        model = self.calibrated_model
        # A model without these fields leaves their names to the table's columns.
        has_field = dict.fromkeys(BAG_FIELDS, bool(self.images)) | {
            "views": bool(model.views),
            "residual": model.options.residual,
            "expected_grade": model.task.is_ordered,
            "targets": bool(model.label_names),
        }
        key = to_key(column)
        is_field = has_field.get(key, key in Record.__annotations__)
        return f"table:{column}" if is_field or key.startswith(COLUMN_PREFIXES) else column


def _build_target_record(batch: PredictionBatch, row: int) -> TargetRecord:
    """Return the record of one label's `batch`. Its set lists the more probable value first."""
    probability = batch.probabilities.item(row, YES)
    label_set = [value for value, is_member in zip(("no", "yes"), batch.sets[row].tolist(), strict=True) if is_member]
    refer = None if batch.refer is None else batch.refer.item(row)
    return TargetRecord(
        probability=probability, label_set=label_set[::-1] if probability > 0.5 else label_set, refer=refer
    )


def _zip_to_dict(names: tuple[str, ...], values: FloatArray) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))
