"""Names of a case's instances, and sentences about them and about how a model reads volumes, clips and CT."""

from collections.abc import Sequence
from pathlib import PureWindowsPath

from clearcbm.calibration.model import CalibratedModel
from clearcbm.calibration.prediction import Prediction
from clearcbm.data.volumes.settings import WINDOW_PRESETS, IntensitySettings, VolumeSettings, format_instance_name
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.explain.contributions import compute_presence_mask
from clearcbm.reporting.phrases import format_head_input, humanize_name
from clearcbm.utils.errors import format_count, format_list

MAX_LISTED_CONCEPTS = 12


def format_instance_label(case: Prediction, instance_index: int) -> str:
    """Name an instance of `case`, as "image 2 (left.png)", with its frame if its source has several."""
    if case.instances is None:
        return "the image"
    source_index = int(case.instances.source_indices[instance_index])
    parts = [_format_image_label(case, source_index)] if case.images else []
    frame_count = int((case.instances.source_indices == source_index).sum())
    if frame_count > 1:
        frame_index = int(case.instances.frame_indices[instance_index])
        parts.append(format_instance_name(case.calibrated_model.volume_settings, frame_index, frame_count))
    return ", ".join(parts) or "the image"


def has_planes(model: CalibratedModel) -> bool:
    volumes = model.volume_settings
    return volumes is not None and volumes.has_planes


def format_case_title(case: Prediction) -> str:
    """Name a case of several images, as "Case 17, 4 images"."""
    image_count = format_count(len(case.images), "image")
    return image_count if case.case is None else f"Case {case.case}, {image_count}"


def format_unfamiliar_instances(case: Prediction) -> str | None:
    """Name the instances of `case` that made the model abstain, or return None if it has only one, or none did."""
    if case.instances is None or len(case.instances.slots) < 2 or not case.unfamiliar_instances:
        return None
    labels = format_list(format_instance_label(case, index) for index in case.unfamiliar_instances)
    if not case.instances.source_indices.any():  # the instances of one volume or clip cannot be removed
        return f"Unfamiliar: {labels}."
    return f"Unfamiliar: {labels}. If that does not belong to the examination, remove it and predict again."


def format_skipped_images(case: Prediction) -> str | None:
    labels = [_format_image_label(case, index) for index in case.skipped_indices]
    return f"Unreadable, so the answer does not use: {format_list(labels)}." if labels else None


def format_top_instances(case: Prediction, top_instances: Sequence[int]) -> str | None:
    """State which of `top_instances`, one for each score, raises each grade and each finding that is predicted."""
    model = case.calibrated_model
    schema = model.schema
    is_predicted = compute_presence_mask(schema) & (case.inputs[: schema.score_count] >= 0.5)
    names_by_instance: dict[int, list[str]] = {}
    for score_index, instance_index in enumerate(top_instances[: schema.score_count]):
        concept = schema.concepts[schema.concept_indices[score_index]]
        if concept.range or is_predicted[score_index]:
            name = (
                humanize_name(concept.name)
                if concept.range
                else format_head_input(schema, model.covariate_indicators, score_index)
            )
            names_by_instance.setdefault(instance_index, []).append(name)
    clauses = [
        f"{format_instance_label(case, index)} for {format_list(names, MAX_LISTED_CONCEPTS)}"
        for index, names in sorted(names_by_instance.items())
    ]
    subject = "The image that moves" if model.views else "The image that raises"
    return f"{subject} each finding's score most: {'; '.join(clauses)}." if clauses else None


def _format_image_label(case: Prediction, source_index: int) -> str:
    file_name = PureWindowsPath(case.images[source_index] or "").name  # a directory name can identify the patient
    views, instances = case.calibrated_model.views, case.instances
    slots = instances.slots[instances.source_indices == source_index] if views and instances else []
    name = f"{views[slots[0]]} view" if len(slots) else f"image {source_index + 1}"
    return f"{name} ({file_name})" if file_name else name


def describe_stack_reading(preprocessing: Preprocessing) -> str | None:
    """Describe the instances and their intensities, or return None for a model of ordinary pictures."""
    sentences = []
    if preprocessing.volumes is not None:
        sentences.append(_describe_sections(preprocessing.volumes, has_regions=preprocessing.region_scale is not None))
    if preprocessing.intensity.window is not None or preprocessing.volumes is not None:
        sentences.append(_describe_intensity(preprocessing.intensity))
    return " ".join(sentences) or None


def _describe_sections(settings: VolumeSettings, has_regions: bool) -> str:
    if not settings.has_planes:
        return f"Each volume is read whole, as {settings.slice_plane} slices {settings.slice_mm:g} mm thick."
    center = "its region's centre" if has_regions else "its centre (or a marked region's)"
    return (
        f"Each volume is read as axial, coronal and sagittal slabs through {center}, {settings.field_mm:g} mm wide "
        "and in close-up; the model sees nothing outside them."
    )


def _describe_intensity(settings: IntensitySettings) -> str:
    if settings.window is None:
        return "Intensities are scaled by the percentiles of what the model sees of each volume, as for MRI."
    low, high = settings.window
    preset = next((f" ({name})" for name, window in WINDOW_PRESETS.items() if window == settings.window), "")
    return f"The window is {low:g} to {high:g}{' HU' if settings.is_ct else ''}{preset}."
