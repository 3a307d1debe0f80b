"""The stored settings that turn an image into a backbone's input.

Loading a model imports this module, so Pillow is imported lazily.
"""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from clearcbm.data.images.versions import PreprocessingVersion
from clearcbm.data.volumes.settings import IntensitySettings, VolumeSettings, Window
from clearcbm.utils.errors import InputError

if TYPE_CHECKING:
    from clearcbm.data.images.decoding import Decoder
    from clearcbm.data.images.regions import Source
    from clearcbm.data.images.source import LazyImage
    from clearcbm.data.volumes.instances import InstanceDecoder, Instances

REGION_SCALE = 1.5  # the side of the square crop, divided by the longer side of the region

# A version names what `Decoder` and `PooledNetwork` compute. A change to either requires a new version.
INITIAL_PREPROCESSING_VERSION = "whole-image/five-pools"
CURRENT_PREPROCESSING_VERSION = "whole-image/normalized/five-pools"
MODULE_PREPROCESSING_VERSION = "whole-image/normalized/module-graph"
DECODER_VERSIONS = {
    INITIAL_PREPROCESSING_VERSION: PreprocessingVersion.PER_IMAGE_RANGE,
    "whole-image/fixed-range/five-pools": PreprocessingVersion.FIXED_RANGE,
    CURRENT_PREPROCESSING_VERSION: PreprocessingVersion.NORMALIZED,
    MODULE_PREPROCESSING_VERSION: PreprocessingVersion.NORMALIZED,
}

WHOLE_IMAGE_STEPS = "draft a JPEG, apply the EXIF rotation, convert to 8-bit RGB, resize the whole image; no scaling"
REGION_STEPS = (
    "decode at full size, apply the EXIF rotation, convert to 8-bit RGB; take the region's box (left, top, right, "
    "bottom; the last two exclusive); side = ceil(region_scale * its longer side); the square of that side starts at "
    "floor((left + right - side) / 2), floor((top + bottom - side) / 2); crop the part of the square that is in the "
    "image; multiply that part's edges, measured from the square's corner, by size / side, and round them outwards; "
    "resize the part to there, on a black image of size x size; no scaling"
)
VOLUME_STEPS = (
    "the graph takes a volume's resampled planes or slices, not its voxels: "
    "clearcbm.load(MODEL).embedder().decode_pixels(path) returns them, and needs no torch"
)


@dataclass(frozen=True)
class Preprocessing:
    """The one preprocessing record, shared by training, prediction, the review server and ONNX export."""

    version: str
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    interpolation: str
    # (black, white) for high-bit-depth images that declare no range. None if training had no image of that type.
    integer_range: tuple[float, float] | None = None
    float_range: tuple[float, float] | None = None
    region_scale: float | None = None  # None if the model reads whole images
    intensity: IntensitySettings = field(default_factory=IntensitySettings)
    reads_clips: bool = False  # beside pictures
    volumes: VolumeSettings | None = None  # None if the model reads pictures

    def __post_init__(self) -> None:
        if self.version not in DECODER_VERSIONS:
            raise InputError(f"the model has the unknown preprocessing version {self.version!r}: upgrade clearcbm")

    @property
    def reads_stacks(self) -> bool:
        """Whether a source may have several instances."""
        return self.reads_clips or self.volumes is not None

    def create_decoder(self) -> "Decoder":
        """Return the decoder of pictures."""
        from clearcbm.data.images.decoding import Decoder

        ranges = (self.integer_range, self.float_range)
        version = DECODER_VERSIONS[self.version]
        return Decoder(self.image_size, self.interpolation, *ranges, version, self.region_scale, self.intensity)

    def create_instance_decoder(self) -> "InstanceDecoder":
        """Return the decoder of all that the model reads: pictures, clips or volumes."""
        from clearcbm.data.volumes.instances import InstanceDecoder

        return InstanceDecoder(self.create_decoder(), self.reads_clips, self.volumes)

    def decode_instances(self, source: "Source") -> "Instances":
        return self.create_instance_decoder().decode_instances(source)

    def fit_to_images(self, images: Iterable["Path | LazyImage"], has_regions: bool) -> Self:
        """Return a copy with the intensity ranges of `images`, which crops to each one's region if `has_regions`."""
        decoder = self.create_decoder().fit_ranges(images)
        return replace(
            self,
            integer_range=decoder.integer_range,
            float_range=decoder.float_range,
            region_scale=REGION_SCALE if has_regions else None,
        )

    def fit_to_stacks(self, sources: Sequence["Source"], window: str | Window | None, crop_mm: float | None) -> Self:
        """Return a copy with the settings for the volumes, clips or CT slices among `sources`."""
        from clearcbm.data.volumes.fitting import fit_stack_settings

        return replace(self, **fit_stack_settings(sources, window, crop_mm)._asdict())

    def to_onnx_metadata(self) -> dict[str, object]:
        """Return the settings that another program needs to reproduce the input pixels, as plain JSON."""
        metadata: dict[str, object] = {
            "size": self.image_size,
            "interpolation": self.interpolation,
            "jpeg_draft": self.create_decoder().jpeg_draft_size,
            "steps": WHOLE_IMAGE_STEPS,
            "recipe": self.version,
            "integer_range": self.integer_range,
            "float_range": self.float_range,
        }
        if self.intensity.window is not None:
            metadata["window"] = self.intensity.window
        if self.volumes is not None:
            metadata = {key: metadata[key] for key in ("size", "recipe")} | {"window": self.intensity.window}
            return metadata | asdict(self.volumes) | {"steps": VOLUME_STEPS}
        if self.region_scale is None:
            return metadata
        return metadata | {"jpeg_draft": None, "region_scale": self.region_scale, "steps": REGION_STEPS}
