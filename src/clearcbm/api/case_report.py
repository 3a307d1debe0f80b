"""`CaseReport`: the explanations, counterfactual and heat maps of one case."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from clearcbm.api.case import Case
from clearcbm.data.text import find_name_index
from clearcbm.data.volumes.settings import PLANE_AXES, PLANES
from clearcbm.explain.contributions import compute_presence_mask
from clearcbm.reporting.case.report import format_case_report, plot_case_report, render_case_page
from clearcbm.reporting.completeness import describe_case_residual, uses_residual
from clearcbm.reporting.instances import format_instance_label, has_planes
from clearcbm.utils.arrays import FloatArray, iter_batches
from clearcbm.utils.files import require_suffix, write_text

if TYPE_CHECKING:
    from clearcbm.data.images.regions import Source
    from clearcbm.reporting.case.images import CaptionedImage

MAX_HEAT_MAPS = 3
MAX_PREVIEWS = 16
IMAGES_PER_ROW = 4


class CaseReport:
    """The data behind `clearcbm explain`. It prints as text; `clearcbm.reporting.case.report` does the layout.

    Parameters
    ----------
    case : Case
    why_not : str, optional
        A class to explain next to the predicted class, with the counterfactual that reaches it.
    heat_map_names : sequence of str
        The concept scores to draw heat maps for. The default is `select_salient_scores()`.
    """

    def __init__(self, case: Case, why_not: str | None = None, heat_map_names: Sequence[str] = ()) -> None:
        score_names = case.calibrated_model.schema.score_names
        self.case = case
        self._pictures_by_source: dict[int, list[Source]] = {}
        self.heat_map_indices = [find_name_index(name, score_names, "concept") for name in heat_map_names]
        self.next_question = case.next_question()
        self.counterfactual = None if why_not is None else case.counterfactual(why_not)
        self.explanations = [case.explain()]
        if self.counterfactual and self.counterfactual.target != self.explanations[0].label:
            self.explanations.append(case.explain(self.counterfactual.target))
        # An explanation would suggest a class, so an abstention displays one only on request. The JSON always has it.
        self.displayed_explanations = [] if case.abstain and why_not is None else list(self.explanations)
        explained_classes = [explanation.label for explanation in self.explanations]
        self.explanations += [
            case.explain(name) for name in case.calibrated_model.label_names if name not in explained_classes
        ]

    @cached_property
    def top_instances(self) -> list[int]:
        """The instance that raises each score most, and then any residual. Empty unless the case has several."""
        instances = self.case.instances
        if instances is None or len(instances.slots) < 2:
            return []
        return list(self.case.find_top_instances().values())

    def to_dict(self) -> dict[str, object]:
        """Return the report as JSON-serializable types."""
        return {
            "case": self.case.to_dict(),
            "explanations": [explanation.to_dict() for explanation in self.explanations],
            "counterfactual": self.counterfactual and vars(self.counterfactual),
            "next_question": self.next_question,
            **({"residual_note": note} if (note := describe_case_residual(self.case)) else {}),
            **(self._describe_instances() if self.case.instances else {}),
        }

    def _describe_instances(self) -> dict[str, object]:
        case = self.case
        assert case.instances is not None
        contributions = case.image_contributions()
        images = case.images or (case.image,)
        return {
            "top_images": {
                name: images[case.instances.source_indices[index]] for name, index in case.find_top_instances().items()
            },
            "image_contributions": {name: values.tolist() for name, values in contributions.items()},
        }

    def select_salient_scores(self) -> list[int]:
        """Return the indices of up to `MAX_HEAT_MAPS` scores that denote a present finding.

        They are ranked by the sum of the score and its weight in the rule of the predicted class.
        """
        if not self.displayed_explanations:
            return []
        scores = self.case.scores
        weights = self.displayed_explanations[0].weights[: len(scores)]
        # A heat map shows the concept predictor's evidence, so an intervention alone does not make a finding present.
        predicted_scores = self.case.inputs[: len(scores)]
        denotes_presence = compute_presence_mask(self.case.calibrated_model.schema)
        is_present = denotes_presence & (np.minimum(scores, predicted_scores) >= 0.5)
        ranking = np.argsort(-(weights + scores))
        return ranking[is_present[ranking]][:MAX_HEAT_MAPS].tolist()

    def render_images(self) -> "list[list[CaptionedImage]]":
        """Render the image and its heat maps in rows. A case predicted from features has no rows."""
        case = self.case
        backbone = case.calibrated_model.backbone
        if backbone is None or case.embedder is None:
            return []
        indices = self.heat_map_indices or (self.select_salient_scores() if backbone.has_feature_maps else [])
        if uses_residual(case.calibrated_model) and backbone.has_feature_maps and not case.abstain:
            indices = [len(case.scores), *indices]  # the residual's heat map follows those of the scores
        if has_planes(case.calibrated_model) and case.instances and len(case.instances.slots) == len(PLANES):
            return self._render_planes(indices)
        heat_maps = list(case.heat_maps(close_up=True).values()) if indices else []
        heat_maps_by_instance: dict[int, dict[int, FloatArray]] = {}
        for index in indices:
            heat_maps_by_instance.setdefault(self.top_instances[index] if self.top_instances else 0, {})[index] = (
                heat_maps[index]
            )
        rows = [
            row for instance, maps in heat_maps_by_instance.items() for row in self._render_instance(instance, maps)
        ]
        other_instances = self._select_other_instances(list(heat_maps_by_instance))
        if not rows and len(other_instances) == 1:
            return self._render_instance(other_instances[0], {})
        previews = (self._render_instance(instance, {})[0][0] for instance in other_instances)
        return [*rows, *iter_batches(previews, IMAGES_PER_ROW)]

    def _render_planes(self, indices: list[int]) -> "list[list[CaptionedImage]]":
        """Render a row for each orientation of the case's one volume, with the heat maps of the scores `indices`."""
        from clearcbm.reporting.case.stack_images import merge_plane_maps

        if not indices:
            return [[self._render_instance(instance, {})[0][0] for instance in range(len(PLANE_AXES))]]
        plane_maps = [list(self.case.heat_maps(instance=instance).values()) for instance in range(len(PLANES))]
        merged_maps = {index: merge_plane_maps([maps[index] for maps in plane_maps]) for index in indices}
        return [
            self._render_instance(instance, {index: maps[instance] for index, maps in merged_maps.items()})[0]
            for instance in range(len(PLANE_AXES))
        ]

    def _render_instance(self, instance: int, heat_maps: "dict[int, FloatArray]") -> "list[list[CaptionedImage]]":
        from clearcbm.reporting.case.images import render_case_images
        from clearcbm.reporting.case.stack_images import list_instance_pictures

        case = self.case
        backbone = case.calibrated_model.backbone
        assert backbone is not None
        source, frame_index = case.locate_instance(instance)
        if id(source) not in self._pictures_by_source:  # a scan is read once for all its planes
            self._pictures_by_source[id(source)] = list_instance_pictures(backbone.preprocessing, source)
        label = format_instance_label(case, instance)
        if self.top_instances and instance in case.unfamiliar_instances:
            label += ", unfamiliar"
        return render_case_images(case, backbone, self._pictures_by_source[id(source)][frame_index], heat_maps, label)

    def _select_other_instances(self, mapped_instances: list[int]) -> list[int]:
        """Select the instances to show without a heat map: unfamiliar ones, then the first of each other source."""
        instances = self.case.instances
        source_indices = np.zeros(1, dtype=int) if instances is None else instances.source_indices
        first_instances = np.unique(source_indices, return_index=True)[1].tolist()
        unfamiliar = [index for index in self.case.unfamiliar_instances if index not in mapped_instances]
        shown_sources = source_indices[[*mapped_instances, *unfamiliar]]
        return [*unfamiliar, *(index for index in first_instances if source_indices[index] not in shown_sources)][
            :MAX_PREVIEWS
        ]

    def write(self, path: Path) -> None:
        """Write the report to `path`, as a page for the suffix .html and as a figure for .png or .svg."""
        require_suffix(path, [".png", ".svg", ".html"])
        suffix = path.suffix.lower()
        if suffix == ".html":
            write_text(path, render_case_page(self))
        else:
            plot_case_report(self, is_raster=suffix == ".png").write(path)

    def __str__(self) -> str:
        return format_case_report(self)
