"""The conversion of a source to its instances: a picture's one image, a clip's frames, or a volume's sections.

Models of pictures use this module too, so SimpleITK is imported only for a stack.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clearcbm.data.fingerprints import MAX_SCALE, Encoding, compute_signature, pack_image_fingerprint
from clearcbm.data.images.decoding import Decoder
from clearcbm.data.images.opening import wrap_decoding_errors
from clearcbm.data.images.regions import (
    UNEXPECTED_REGION_ERROR,
    ImageRegion,
    Source,
    build_missing_region_error,
    get_whole_image,
)
from clearcbm.data.images.source import UnreadableImageError
from clearcbm.data.volumes.intensity import compute_percentile_window, resolve_window, sample_values, scale_to_window
from clearcbm.data.volumes.reading import is_stack, read_stack
from clearcbm.data.volumes.settings import VolumeSettings, Window, format_instance_name
from clearcbm.utils.arrays import Array
from clearcbm.utils.errors import format_option
from clearcbm.utils.parallel import WeightedSemaphore

if TYPE_CHECKING:
    from clearcbm.data.volumes.regions import VolumeRegion
    from clearcbm.data.volumes.resampling import Section
    from clearcbm.data.volumes.stack import Stack

MAX_OPEN_STACKS = 4  # in all threads together, so that memory does not grow with the number of cores
OVERVIEW_SIZE = 48  # voxels along each side of the resampled volume that identifies a scan
# Another format changes a few pixels by one level. A picture's tolerance would match different volumes, because
# averaging their instances removes the noise that distinguishes them.
SIGNATURE_TOLERANCE = 3
NO_GEOMETRY_CAUSE = "the file has no spacing between its slices, so it is a clip or a single slice, not a volume"

_open_stacks = WeightedSemaphore(MAX_OPEN_STACKS)


class Instances(NamedTuple):
    pixels: Array  # (instances, image_size, image_size, 3) uint8
    names: tuple[str, ...]  # such as "axial plane". A picture has none
    fingerprint: bytes  # of the whole source, and equal for all its regions

    @property
    def is_stack(self) -> bool:
        return bool(self.names)


class LocatedVolume(NamedTuple):
    """A volume, with all that a model's settings determine about it."""

    stack: "Stack"
    window: Window  # of the sections
    overview_window: Window  # of the whole volume, which is equal for all its regions
    region: "VolumeRegion | None"
    sections: "list[Section]"


@dataclass(frozen=True)
class InstanceDecoder:
    """One model's preprocessing of any source. Its methods raise `UnreadableImageError`."""

    decoder: Decoder
    reads_clips: bool = False
    volumes: VolumeSettings | None = None  # a model of volumes reads nothing else

    def decode_instances(self, source: Source) -> Instances:
        if self.volumes is not None:
            with _open_stacks.reserve_capacity(1):
                return self._render_volume(self.locate_volume(source))
        if self.reads_clips and is_stack(get_whole_image(source)):
            with _open_stacks.reserve_capacity(1):
                return self._render_clip(source)
        pixels, fingerprint = self.decoder.decode_with_fingerprint(source)
        return Instances(pixels[None], (), fingerprint)

    def compute_fingerprint(self, source: Source) -> bytes:
        return self.decode_instances(source).fingerprint

    def locate_volume(self, source: Source) -> LocatedVolume:
        """Read the volume `source`, and validate it and its region against the model's settings."""
        assert self.volumes is not None
        if self.decoder.region_scale is not None and not isinstance(source, ImageRegion):
            raise build_missing_region_error(is_volume=True)
        if isinstance(source, ImageRegion) and not self.volumes.accepts_regions:
            raise UnreadableImageError(UNEXPECTED_REGION_ERROR)
        image = get_whole_image(source)
        if not is_stack(image):
            raise UnreadableImageError(
                "the model was fitted on volumes, and this is not a NIfTI, NRRD, MHA or multi-frame DICOM file, or a "
                "DICOM series' directory"
            )
        stack = read_stack(image)
        if not stack.is_volume:
            raise UnreadableImageError(f"{NO_GEOMETRY_CAUSE}: save it as NIfTI, with its voxel spacing")
        from clearcbm.data.volumes.regions import locate_region
        from clearcbm.data.volumes.resampling import list_sections, sample_cube

        with wrap_decoding_errors():
            window = resolve_window(sample_values(stack.values), stack.modality, self.decoder.intensity)
            region = locate_region(source.region, stack.image) if isinstance(source, ImageRegion) else None
            sections = list_sections(stack.image, region, self.volumes)
            section_window = window
            if self.volumes.has_planes and self.decoder.intensity.window is None:
                # The percentiles of a whole scan would clip a bright lesion, and differ from those of its crop.
                section_window = compute_percentile_window(
                    sample_cube(stack.image, sections[0].center, sections[0].field_mm)
                )
            return LocatedVolume(stack, section_window, window, region, sections)

    def read_frames(self, source: Source) -> list[Source]:
        """Return each frame of the clip `source` as an 8-bit picture, with the region of `source` if it has one."""
        stack = read_stack(get_whole_image(source))
        if stack.is_volume:
            raise UnreadableImageError("this is a volume, but the model reads 2-D images: fit a model on volumes")
        if isinstance(source, ImageRegion) and isinstance(source.region, tuple) and len(source.region) in (3, 6):
            raise UnreadableImageError(f"{NO_GEOMETRY_CAUSE}, and takes a 2-D {format_option('region')}")
        values = stack.values
        if values.dtype == np.uint8:
            frames = list(values.copy())
        else:
            window = resolve_window(sample_values(values), stack.modality, self.decoder.intensity)
            frames = [np.rint(scale_to_window(frame, window)).astype(np.uint8) for frame in values]
        return [ImageRegion(frame, source.region) if isinstance(source, ImageRegion) else frame for frame in frames]

    def _render_clip(self, source: Source) -> Instances:
        frames = self.read_frames(source)
        pixels = np.stack([self.decoder.decode_pixels(frame) for frame in frames])
        names = tuple(format_instance_name(None, index, len(frames)) for index in range(len(frames)))
        if not isinstance(source, ImageRegion):
            return Instances(pixels, names, _compute_fingerprint(pixels[..., 1]))
        return Instances(pixels, names, self.decoder.decode_with_fingerprint(frames[len(frames) // 2])[1])

    def _render_volume(self, volume: LocatedVolume) -> Instances:
        from clearcbm.data.volumes.resampling import render_overview, render_plane_channels, render_section

        assert self.volumes is not None
        image = volume.stack.image
        render = render_plane_channels if self.volumes.has_planes else render_section
        pixels = np.empty((len(volume.sections), self.decoder.image_size, self.decoder.image_size, 3), np.uint8)
        for index, section in enumerate(volume.sections):
            pixels[index] = np.atleast_3d(render(image, section, volume.window, self.decoder.image_size))
        overview = (
            pixels[..., 1] if volume.region is None else render_overview(image, volume.overview_window, OVERVIEW_SIZE)
        )
        return Instances(pixels, tuple(section.name for section in volume.sections), _compute_fingerprint(overview))


def _compute_fingerprint(images: Array) -> bytes:
    """Compute the fingerprint of (count, size, size) uint8 `images`. Its signature is that of their mean."""
    signature = compute_signature(images.mean(axis=0, dtype=np.float32), Encoding(MAX_SCALE**2))
    signature[-1] = SIGNATURE_TOLERANCE
    return pack_image_fingerprint(images, signature)
