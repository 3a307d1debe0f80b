"""`Case`: one prediction with its explanations and interventions, shared by Python, the command line and HTTP."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from clearcbm.api.case_edits import parse_edits
from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.data.schema import YES
from clearcbm.data.text import find_name_index
from clearcbm.explain.contributions import RESIDUAL_LABEL
from clearcbm.explain.counterfactuals import find_counterfactual
from clearcbm.explain.interventions import find_greedy_interventions, rank_shared_queries
from clearcbm.explain.saliency import Attribution, attribute_case
from clearcbm.models.model import ConceptPredictions
from clearcbm.reporting.case.explanation import Explanation
from clearcbm.reporting.phrases import format_interventions
from clearcbm.utils.arrays import BoolArray, FloatArray
from clearcbm.utils.errors import InputError, format_count

if TYPE_CHECKING:
    from clearcbm.encoders.embedder import Embedder


@dataclass(frozen=True)
class Counterfactual:
    """A minimal set of interventions that makes a class the predicted class. It prints as a sentence.

    Attributes
    ----------
    target : str
        The class.
    edits : dict
        {concept: value}, for `Case.correct`. Empty if `target` is already the predicted class, or is unreachable.
    reachable : bool
        Whether such interventions were found.
    proven : bool
        Whether the search proved that `edits` is minimal, or that `target` is unreachable.
    phrase : str
        `edits` as text.
    """

    target: str
    edits: dict[str, str]
    reachable: bool
    proven: bool
    phrase: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        if not self.reachable:
            verb = "makes" if self.proven else "was found to make"
            return f"No edit of the concepts {verb} {self.target} the nearest class. That does not rule it out."
        if not self.edits:
            return f"{self.target} is already the nearest class."
        intervention_count = format_count(len(self.edits), "reading")
        return f"{self.target} would be the nearest class with {intervention_count} ({self.phrase})."


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Case(Prediction):
    """The immutable prediction for one image or case, as returned by `ConceptBottleneck.predict`.

    Attributes
    ----------
    image : str or None
        The image's name, if it came from a file or a table.
    case, images
        If the model takes several images for a case: its id, and their names. `image` is then the first of them.
    targets : dict
        For a multilabel model, {label: {"probability", "label_set", "refer"}}. It replaces `label` and `label_set`.
    error : str or None
        The reason that the image could not be read.
    edits : dict
        The interventions applied so far, as {concept: value}.
    kept : dict or None
        The raw cells of the columns that `keep` named.

    Examples
    --------
    >>> case = model.predict("lesion.jpg")[0]
    >>> case.label, case.label_set, case.abstain
    >>> print(case.explain())
    >>> case.correct({case.next_question(): "yes"}).probabilities
    """

    source: Any = None  # the image, in any form that the decoder accepts
    embedder: "Callable[[], Embedder] | None" = None  # for heat maps

    def explain(self, label: str | None = None) -> Explanation:
        """Decompose the distance to a class into one contribution for each concept.

        Parameters
        ----------
        label : str, optional
            The class. By default, the predicted class. For a multilabel model, a label or "not LABEL", and by default
            the most probable of the referred labels, or of all.

        Examples
        --------
        >>> case.explain("melanoma").parts
        """
        self.require_batch()
        return Explanation.from_prediction(*self._find_class(label))

    def correct(self, edits: Mapping[str, object]) -> "Case":
        """Return a new case with concept interventions and covariate values applied. An outlier remains an outlier.

        The default head combines an intervention with the predicted score, as evidence. Other heads replace the score.

        Parameters
        ----------
        edits : dict or pandas.Series
            {concept or covariate: value}. They add to the case's earlier values, and missing values are skipped. A
            table row may also have unrelated columns.

        Examples
        --------
        >>> case.correct({"streaks": "irregular", "veil": True, "age": 63}).label_set
        >>> case.correct(frame.iloc[7])
        """
        model = self.calibrated_model
        old_batch = self.require_batch()
        rows = [self.row]
        concept_values, covariates = parse_edits(model, edits, old_batch.covariates[self.row])
        interventions = model.schema.encode_interventions(concept_values, self.interventions)
        batch = model.predict_from_concepts(
            old_batch.concept_predictions.select_rows(rows), covariates[None], interventions[None]
        )
        batch = replace(batch, outlier_p=old_batch.outlier_p[rows])
        all_edits = {**self.edits, **model.schema.format_interventions(concept_values)}
        return replace(self, batch=batch, row=0, edits=all_edits)

    def counterfactual(self, label: str) -> Counterfactual:
        """Find the fewest interventions that make a class the predicted class.

        Parameters
        ----------
        label : str
            The target class. For a multilabel model, a label or "not LABEL".

        Examples
        --------
        >>> edits = case.counterfactual("nevus").edits
        >>> case.correct(edits).nearest
        'nevus'
        """
        target, class_index = self._find_class(label)
        model = target.calibrated_model
        concept_values, is_proven = find_counterfactual(
            target.head, model.schema, self.inputs, self.interventions, class_index
        )
        edits = model.schema.format_interventions(concept_values or {})
        phrase = format_interventions(model.schema, edits)
        return Counterfactual(model.classes[class_index], edits, concept_values is not None, is_proven, phrase)

    def greedy_edits(self, label: str, by: str = "gain") -> dict[str, int] | None:
        """Return the CLPC paper's greedy interventions in order, as {score: 0 or 1}, or None if they miss the class.

        Parameters
        ----------
        label : str
            The target class.
        by : "gain" or "importance"
            The ordering: the paper's, or that of its baseline.

        Examples
        --------
        >>> len(case.greedy_edits("nevus"))
        """
        model = self.calibrated_model
        target, class_index = self._find_class(label)
        score_values = find_greedy_interventions(target.head, self.inputs, self.interventions, class_index, by)
        if score_values is None:
            return None
        return {model.schema.score_names[score_index]: value for score_index, value in score_values.items()}

    def next_question(self) -> str | None:
        """Return the most informative concept to check, or None if no remaining intervention could change the class.

        Examples
        --------
        >>> case.next_question()
        'streaks'
        """
        model = self.calibrated_model
        concept_indices = rank_shared_queries(
            [target.head for target in self.split_targets()], model.schema, self.inputs, self.interventions
        )
        return model.schema.names[concept_indices[0]] if concept_indices else None

    def image_contributions(self, label: str | None = None) -> dict[str, FloatArray]:
        """Return {score: each instance's contribution to its logit}, relative to the mean training case.

        An instance is one of `images`, in order, or one of a volume's planes or a clip's frames. The contributions sum
        to the logit, less its intercept and the class prior. A model with a residual adds "(residual)".

        Parameters
        ----------
        label : str, optional
            The class that a positive contribution to the residual favors. By default, the predicted class.

        Examples
        --------
        >>> case.images[case.image_contributions()["streaks=irregular"].argmax()]
        """
        names, attribution = self._attribute_outputs(label)
        if self.instances is None:
            raise InputError("image_contributions() compares a case's images, and this case has no separate images")
        return dict(zip(names, attribution.contributions.T, strict=True))

    def find_top_instance(self, score: str) -> int:
        """Return the index of the instance that raises a score most (see `image_contributions`).

        With fixed views, for a score that is below that of the mean training case, it is the one that lowers it most.

        Parameters
        ----------
        score : str
            A key of `concepts`.

        Examples
        --------
        >>> case.heat_maps(instance=case.find_top_instance("veil"))
        """
        top_instances = self.find_top_instances()
        return list(top_instances.values())[find_name_index(score, list(top_instances), "concept")]

    def find_top_instances(self) -> dict[str, int]:
        """Return `find_top_instance` of each key of `image_contributions`.

        Examples
        --------
        >>> {score: case.images[index] for score, index in case.find_top_instances().items()}
        """
        names, attribution = self._attribute_outputs(None)
        return dict(zip(names, attribution.top_instances.tolist(), strict=True))

    def heat_maps(
        self, close_up: bool = False, label: str | None = None, instance: int | None = None
    ) -> dict[str, FloatArray]:
        """Return {score: grid}, where each cell of the grid is that image area's contribution to the score's logit.

        A grid covers the whole image. With a region, it is 0 outside the square crop that the model receives.
        For a volume, it covers one plane or slice, as `model.embedder().decode_pixels(case.source)` returns them.
        A model with a residual adds the grid "(residual)", which is positive where the residual favors `label`.

        Parameters
        ----------
        close_up : bool
            With a region, return grids that cover only the crop.
        label : str, optional
            The class of the residual's grid. By default, the predicted class.
        instance : int, optional
            With several images, the one to map. By default, each score's `find_top_instance`.

        Examples
        --------
        >>> plt.imshow(case.heat_maps()["streaks=irregular"])
        """
        names, attribution = self._attribute_outputs(label)
        return dict(zip(names, self._compute_heat_maps(attribution, close_up, instance), strict=True))

    def locate_instance(self, instance: int) -> tuple[Any, int]:
        """Return the source that an instance comes from, and the instance's index among that source's.

        Parameters
        ----------
        instance : int
            An index into the arrays of `image_contributions`.
        """
        from clearcbm.data.images.bags import ImageBag

        instance_count = 1 if self.instances is None else len(self.instances.slots)
        if not 0 <= instance < instance_count:
            raise InputError(f"instance={instance} is out of range: it must be between 0 and {instance_count - 1}")
        if self.instances is None:
            return self.source, 0
        sources = self.source.sources if isinstance(self.source, ImageBag) else [self.source]
        return sources[self.instances.source_indices[instance]], int(self.instances.frame_indices[instance])

    def _attribute_outputs(self, label: str | None) -> tuple[tuple[str, ...], Attribution]:
        """Return the names and the attribution of the scores, followed by any residual's for the class `label`."""
        self.require_batch()
        model = self.calibrated_model
        target, class_index = self._find_class(label)
        residual = target.calibrated_model.residual
        if residual is None:
            return model.schema.score_names, attribute_case(model, self.instances)
        attribution = attribute_case(model, self.instances, -residual.directions[:, [class_index]])
        return (*model.schema.score_names, RESIDUAL_LABEL), attribution

    def _compute_heat_maps(self, attribution: Attribution, close_up: bool, instance: int | None) -> list[FloatArray]:
        """Return a grid for each output of `attribution`, on `instance` or else on the output's top instance."""
        from clearcbm.reporting.case.stack_images import list_instance_pictures

        backbone = self.calibrated_model.backbone
        if backbone is None or self.embedder is None:
            raise InputError(
                "heat_maps() requires an image, but this case was predicted from features: predict from the image"
            )
        if not backbone.has_feature_maps:
            raise InputError(
                f"the backbone {backbone.architecture} returns no feature map, which heat_maps() requires: "
                "fit with a module that returns (N, C, H, W) or patch tokens (N, T, D)"
            )
        instances = [index if instance is None else instance for index in attribution.top_instances.tolist()]
        preprocessing = backbone.preprocessing
        grids_by_instance = {}
        for index in set(instances):
            source, frame_index = self.locate_instance(index)
            grids = attribution.compute_heat_maps(index, self.embedder().compute_feature_maps(source, frame_index))
            if preprocessing.region_scale is not None and not close_up and preprocessing.volumes is None:
                picture = list_instance_pictures(preprocessing, source)[frame_index]
                _, placement = preprocessing.create_decoder().crop_region(cast(Any, picture), preprocessing.image_size)
                grids = placement.project_maps(grids)
            grids_by_instance[index] = grids
        return [grids_by_instance[index][output] for output, index in enumerate(instances)]

    @classmethod
    def from_dict(cls, model: CalibratedModel, record: Mapping[str, Any]) -> "Case":
        """Rebuild a case, without its image, from a `record` of `to_dict` and the calibrated `model` that made it."""
        schema = model.schema
        if record["concepts"].keys() != set(schema.score_names):
            raise InputError("the record's `concepts` differ from the model's concepts: predict the image again")
        edits = record.get("edits") or {}
        original_scores = record.get("suggested") or {}
        interventions = schema.encode_interventions(schema.parse_interventions(edits))
        intervened_names = {schema.score_names[index] for index in np.flatnonzero(~np.isnan(interventions))}
        has_effects = any(target.head.intervention_effects for target in model.targets.values())
        if has_effects and original_scores.keys() != intervened_names:
            raise InputError("a record with `edits` needs its `suggested` scores: send the complete record")
        scores = [original_scores.get(name, record["concepts"][name]) for name in schema.score_names]
        ood_scores = np.array([np.inf if record["abstain"] else -np.inf])
        residuals = _parse_residuals(model, record) if model.options.residual else None
        view_mask = _parse_view_mask(model, record) if model.views else None
        concepts = ConceptPredictions(
            np.array([scores], dtype=np.float64), ood_scores, residuals=residuals, view_mask=view_mask
        )
        batch = model.predict_from_concepts(concepts)
        batch = replace(batch, outlier_p=np.array([record["outlier_p"]]))
        case = cls(record["image"], model, batch, case=record.get("case"), images=tuple(record.get("images") or ()))
        return case.correct({**(record.get("given") or {}), **edits})

    def __repr__(self) -> str:
        name = repr(self.image) if self.case is None else f"case={self.case!r}"
        if self.error:
            return f"Case({name}, error={self.error!r})"
        edits = f", edits={self.edits}" if self.edits else ""
        if targets := self.targets:
            prediction = f"label_sets={ {label: target['label_set'] for label, target in targets.items()} }"
        else:
            prediction = f"label={self.label!r}, label_set={self.label_set}"
        return f"Case({name}, {prediction}, abstain={self.abstain}{edits})"

    def _find_class(self, label: object) -> tuple["Case", int]:
        """Return this case for the target that has the class `label`, and the index of that class.

        None selects the predicted class, or the first label of `split_targets`.
        """
        if label is None:
            target = self.split_targets()[0]
            label = target.nearest if target is self else target.calibrated_model.classes[YES]
        targets = self.calibrated_model.targets
        classes = [(name, index) for name, model in targets.items() for index in range(len(model.classes))]
        class_names = [targets[name].classes[index] for name, index in classes]
        name, class_index = classes[find_name_index(label, class_names, "class")]
        return self.select_target(name), class_index


def _parse_view_mask(model: CalibratedModel, record: Mapping[str, Any]) -> BoolArray:
    """Return the (1, views) mask of the `views` of `record`."""
    if not record.get("views"):
        raise InputError("the thresholds depend on the views that a case has, so a record needs `views`: send it too")
    indices = [find_name_index(view, model.views, "view") for view in record["views"]]
    return np.isin(np.arange(len(model.views)), indices)[None]


def _parse_residuals(model: CalibratedModel, record: Mapping[str, Any]) -> FloatArray:
    """Return the `residual` of `record` as one row. The parts for a label's no and yes sum to 0."""
    residuals = record.get("residual") or {}
    if residuals.keys() != set(model.classes):
        raise InputError("the model has a residual, so a record needs `residual` for every class: send all its fields")
    values = np.array([[residuals[name] for name in model.classes]], dtype=np.float64)
    return np.stack([-values, values], axis=2) if model.label_names else values
