"""The image decoder, which converts any supported source to upright 8-bit RGB, and passes over a table's images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from clearcbm.data.fingerprints import (
    UNREADABLE,
    Encoding,
    FingerprintIndex,
    compute_digest,
    compute_signature,
    pack_image_fingerprint,
    unpack_image_fingerprints,
)
from clearcbm.data.images.bit_depth import (
    compute_covering_range,
    compute_robust_range,
    infer_per_image_range,
    resolve_range,
    to_uint8,
)
from clearcbm.data.images.geometry import (
    TRANSPOSED_ORIENTATIONS,
    Box,
    Size,
    get_upright_size,
    resize_image,
    restore_orientation,
    validate_box,
)
from clearcbm.data.images.opening import FULL_SIZE, compute_image_digest, open_file, open_source, wrap_decoding_errors
from clearcbm.data.images.regions import (
    UNEXPECTED_REGION_ERROR,
    DecodedRegion,
    ImageRegion,
    RegionCrop,
    Source,
    binarize_mask,
    build_mask_error,
    build_missing_region_error,
    get_whole_image,
)
from clearcbm.data.images.source import (
    MAX_PIXELS,
    ImageHeader,
    ImageSource,
    IntensityRange,
    LazyImage,
    Samples,
    UnreadableImageError,
    check_file,
)
from clearcbm.data.images.versions import LATEST_VERSION, PreprocessingVersion
from clearcbm.data.volumes.files import is_volume_path
from clearcbm.data.volumes.intensity import resolve_window, sample_values
from clearcbm.data.volumes.settings import IntensitySettings
from clearcbm.utils.arrays import Array, IntArray
from clearcbm.utils.errors import InputError
from clearcbm.utils.parallel import WeightedSemaphore, get_cpu_count, map_in_threads
from clearcbm.utils.progress import track_progress

DRAFT_MARGIN = 1.5  # a large JPEG is decoded at a reduced size of at least this many times `Decoder.image_size`
JPEG_SIGNATURE = b"\xff\xd8\xff"

# All threads together hold no more decoded pixels than one image may have.
_pixel_budget = WeightedSemaphore(MAX_PIXELS)


class DecodedImage(NamedTuple):
    image: Image.Image
    orientation: int  # the EXIF orientation that was applied
    encoding: Encoding


@dataclass(frozen=True)
class Decoder:
    """One model's image preprocessing. Its methods raise `UnreadableImageError`."""

    image_size: int
    interpolation: str = "bicubic"
    # For high-bit-depth images that declare no range. None if the model was fitted on no image of that type.
    integer_range: IntensityRange | None = None
    float_range: IntensityRange | None = None
    version: PreprocessingVersion = LATEST_VERSION
    region_scale: float | None = None  # see `Box.expand_to_square`; None for a model of whole images
    intensity: IntensitySettings = field(default_factory=IntensitySettings)  # its window overrides every other range

    @property
    def jpeg_draft_size(self) -> int:
        return int(self.image_size * DRAFT_MARGIN)

    def decode_pixels(self, source: Source) -> Array:
        """Return (image_size, image_size, 3) uint8. A whole image is resized, since a crop could cut off the lesion."""
        if isinstance(source, ImageRegion):
            return np.asarray(self.crop_region(source, self.image_size)[0])
        self._check_no_region_needed()
        return np.asarray(self._decode_whole_image(source).image)

    def decode_with_fingerprint(self, source: Source) -> tuple[Array, bytes]:
        """Return `decode_pixels(source)` and the whole image's fingerprint, which is the same for all its regions."""
        if isinstance(source, ImageRegion):
            return self.decode_pixels(source), self._fingerprint_whole_image(source.image)[1]
        self._check_no_region_needed()
        return self._fingerprint_whole_image(source)

    def crop_region(self, source: ImageRegion, image_size: int) -> tuple[Image.Image, RegionCrop]:
        """Crop the region's square at full resolution. Return it resized to `image_size`, and its position."""
        if self.region_scale is None:
            raise InputError(UNEXPECTED_REGION_ERROR)
        region = read_region(source, self.version)
        with wrap_decoding_errors():
            header = open_source(source.image, FULL_SIZE, self.version)
            with _pixel_budget.reserve_capacity(header.pixel_count):
                image, orientation = self._load_uint8(header)
                crop = region.compute_crop(get_upright_size(image, orientation), self.region_scale)
                square = crop.crop_image(image, orientation, image_size, self._resample)
                del header, image  # free the pixels before the budget is released
        return square, crop

    def decode_preview(self, source: Source, max_size: int) -> Image.Image:
        """Return the whole image in its own aspect ratio, with no side over `max_size`."""

        def compute_preview_size(size: Size) -> Size:
            width, height = size
            scale = min(max_size / max(size), 1)
            return max(round(width * scale), 1), max(round(height * scale), 1)

        return self._decode_image(get_whole_image(source), max_size, compute_preview_size, Image.Resampling.BICUBIC)[0]

    def fit_ranges(self, images: Iterable[Path | LazyImage]) -> "Decoder":
        """Return a copy whose ranges cover `images`. Only those that need one are decoded, skipping unreadable ones."""
        candidates = list(filter(_may_need_range, images))
        results = map_in_threads(_measure_range, candidates, get_cpu_count())
        measurements = list(filter(None, track_progress(results, "Checking bit depths", len(candidates))))
        integer_ranges = [image_range for is_float, image_range in measurements if not is_float]
        float_ranges = [image_range for is_float, image_range in measurements if is_float]
        return replace(
            self,
            integer_range=compute_covering_range(integer_ranges, is_float=False),
            float_range=compute_covering_range(float_ranges, is_float=True),
        )

    @property
    def _resample(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _check_no_region_needed(self) -> None:
        if self.region_scale is not None:
            raise build_missing_region_error()

    def _fingerprint_whole_image(self, source: ImageSource) -> tuple[Array, bytes]:
        image, orientation, encoding = self._decode_whole_image(source)
        pixels = np.asarray(image)
        luma = np.asarray(restore_orientation(image, orientation).convert("F"))
        return pixels, pack_image_fingerprint(pixels, compute_signature(luma, encoding))

    def _decode_whole_image(self, source: ImageSource) -> DecodedImage:
        output_size = (self.image_size, self.image_size)
        return self._decode_image(source, self.jpeg_draft_size, lambda _: output_size, self._resample)

    def _decode_image(
        self, source: ImageSource, draft_size: int, get_output_size: Callable[[Size], Size], resample: Image.Resampling
    ) -> DecodedImage:
        with wrap_decoding_errors():
            header = open_source(source, draft_size, self.version)
            with _pixel_budget.reserve_capacity(header.pixel_count):
                image, orientation = self._load_uint8(header)
                resized = resize_image(
                    image, orientation, get_output_size(get_upright_size(image, orientation)), resample
                )
                decoded = DecodedImage(resized, orientation, header.encoding or Encoding(header.pixel_count))
                del header, image  # free the pixels before the budget is released
        return decoded

    def _load_uint8(self, header: ImageHeader) -> tuple[Image.Image, int]:
        """Return the 8-bit image in its stored orientation, and that orientation."""
        raster = header.load_raster()
        if not isinstance(raster.content, Samples):
            return raster.content, raster.orientation
        samples = raster.content
        if self.intensity.window and header.is_windowable:
            sample = sample_values(samples.to_modality(samples.stored_values))
            window = resolve_window(sample, header.modality, self.intensity)
            samples = replace(samples, declared_range=window, transform=samples.to_modality)
        values = to_uint8(samples, self._select_range(samples))
        return Image.fromarray(values), raster.orientation

    def _select_range(self, samples: Samples) -> IntensityRange:
        if samples.declared_range:
            return samples.declared_range
        if self.version == PreprocessingVersion.PER_IMAGE_RANGE:
            return infer_per_image_range(samples)
        return resolve_range(samples, self.float_range if samples.is_float else self.integer_range)


def read_image_size(source: ImageSource) -> Size:
    """Return the upright image's width and height."""
    with wrap_decoding_errors():
        header = open_source(source, FULL_SIZE, LATEST_VERSION)
        with _pixel_budget.reserve_capacity(header.pixel_count):
            raster = header.load_raster()
    if isinstance(raster.content, Samples):
        height, width = raster.content.stored_values.shape[:2]
    else:
        width, height = raster.content.size
    return (height, width) if raster.orientation in TRANSPOSED_ORIENTATIONS else (width, height)


def read_region(source: ImageRegion, version: PreprocessingVersion = LATEST_VERSION) -> DecodedRegion:
    """Validate the box of `source`, or decode its mask."""
    region = source.region
    if region is None:
        raise UnreadableImageError("the region cell is empty: expected a mask path or a box")
    if isinstance(region, tuple):
        return DecodedRegion(validate_box(region))
    try:
        with wrap_decoding_errors():
            header = open_source(region, FULL_SIZE, LATEST_VERSION)
            with _pixel_budget.reserve_capacity(header.pixel_count):
                mask = binarize_mask(header.load_raster(), version)
    except UnreadableImageError as error:
        raise build_mask_error(region, error) from None
    bounding_box = mask.getbbox()
    assert bounding_box is not None  # `binarize_mask` rejects an empty mask
    return DecodedRegion(Box(*bounding_box), mask)


def _may_need_range(image: Path | LazyImage) -> bool:
    """Exclude a JPEG by its first three bytes, so that a table of photographs needs no header parsing."""
    if isinstance(image, LazyImage):
        return image.may_need_range
    if is_volume_path(image):
        return False
    try:
        check_file(image)
        with open(image, "rb", buffering=0) as file:
            return file.read(len(JPEG_SIGNATURE)) != JPEG_SIGNATURE
    except (OSError, ValueError):
        return False


def _measure_range(image: Path | LazyImage) -> tuple[bool, IntensityRange] | None:
    """Return whether `image` has floats, and its robust range. Return None if it needs no range or is unreadable."""
    try:
        with wrap_decoding_errors(), ExitStack() as stack:
            if isinstance(image, LazyImage):
                header = open_source(image, 1, LATEST_VERSION)
            else:  # `open_source` would read the whole file, and most need only their header
                header = open_file(stack.enter_context(open(image, "rb")), 1, LATEST_VERSION)
            if not header.needs_range:
                return None
            with _pixel_budget.reserve_capacity(header.pixel_count):
                samples = header.load_raster().content
                assert isinstance(samples, Samples)
                return samples.is_float, compute_robust_range(samples)
    except UnreadableImageError:
        return None


def scan_images(
    sources: Sequence[Source],
    path_errors: Mapping[int, str],
    compute_fingerprint: Callable[[Source], bytes],
) -> tuple[IntArray, dict[int, str]]:
    """Decode all `sources` without a backbone. Return a digest for each, and {index: error} for the unreadable ones.

    Copies of one image have equal digests, and an unreadable image has UNREADABLE. A message in `path_errors` replaces
    the decoder's less specific one.
    """

    def get_fingerprint_or_error(source: Source) -> bytes | str:
        try:
            return compute_fingerprint(source)
        except UnreadableImageError as error:
            return str(error)

    fingerprints: list[bytes | None] = [None] * len(sources)
    errors = {}
    results = map_in_threads(get_fingerprint_or_error, sources, get_cpu_count())
    for index, result in enumerate(track_progress(results, "Reading images", len(sources))):
        if isinstance(result, str):
            errors[index] = path_errors.get(index, result)
        else:
            fingerprints[index] = result
    return FingerprintIndex().link_copies(unpack_image_fingerprints(fingerprints)), errors


def compute_file_digests(sources: Sequence[Source]) -> IntArray:
    """Hash each source's whole image as it is stored, without decoding a file. An unreadable one has UNREADABLE."""

    def compute_file_digest(source: Source) -> int:
        try:
            return compute_digest(compute_image_digest(get_whole_image(source)))
        except UnreadableImageError:
            return UNREADABLE

    return np.array(list(map(compute_file_digest, sources)), dtype=np.int64)


def compute_region_digests(image_digests: IntArray, sources: Sequence[Source]) -> IntArray:
    """Combine readable images' `image_digests` with their bounding boxes, so that regions of one image differ."""

    def compute_region_digest(image_digest: int, source: Source) -> int:
        if not isinstance(source, ImageRegion):
            return image_digest
        return compute_digest(np.array([image_digest, *read_region(source).box], dtype="<i8"))

    return np.array(list(map(compute_region_digest, image_digests.tolist(), sources)), dtype=image_digests.dtype)
