"""Fingerprints, which identify a row and its copies without storing its image, its path or its patient's id.

A *digest* is an exact hash. An image's *signature* also matches its mirrored, rotated and recompressed copies. It is
the magnitudes of the lowest luma DCT coefficients, followed by a tolerance. Mirroring changes only the coefficients'
signs, and a quarter turn transposes them. Unlike in a perceptual hash, structure that two images share, such as a
vignette or an overlay, does not bring their signatures closer.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from clearcbm.data.splits import find_connected_components
from clearcbm.data.text import to_key
from clearcbm.utils.arrays import Array, IntArray, find_first_true

if TYPE_CHECKING:  # loading a model needs no table reader
    from clearcbm.data.tables.columns import Column

UNREADABLE = -1  # the digest of an image that could not be read
MAX_SHARING_CASES = 8  # an image in more cases is not specific to a patient

FREQUENCY_COUNT = 6  # on each axis
SIGNATURE_LENGTH = FREQUENCY_COUNT**2 + 1
SIGNATURE_DTYPE = np.dtype("<i2")
# An image's fingerprint, as the decoder returns it and the embedding cache stores it.
PACKED_DTYPE = np.dtype([("digest", "<i8"), ("signature", SIGNATURE_DTYPE, SIGNATURE_LENGTH)])
MEAN_WEIGHT = 1 / 8  # of coefficient (0, 0), which accumulates any rounding bias
MAX_SCALE = 224  # keeps every coefficient within int16
LOWER_TRIANGLE = np.tri(FREQUENCY_COUNT, dtype=bool)

# Euclidean distances between signatures.
ROUNDING_TOLERANCE = 8
TOLERANCE_PER_QUANTIZATION_STEP = 8
MAX_QUANTIZATION_STEP = 16  # JPEG quality 50
# Two copies must also be much closer to each other than to a flat image, and than to their 16th nearest neighbor.
# Otherwise images that differ only by their noise would match.
MIN_CONTRAST_RATIO = 8
MIN_NEIGHBOR_RATIO = 4
NEIGHBOR_COUNT = 16

# Matching of recomputed features.
PROJECTION_COUNT = 8
MAX_DISTANCE_RATIO = 0.05  # of a recomputed row's distances to its nearest and second nearest reference rows
MIN_RECOMPUTED_ROWS = 3
MIN_RECOMPUTED_FRACTION = 0.2  # features of intrinsic dimension d match by chance in MAX_DISTANCE_RATIO**d of rows


class Encoding(NamedTuple):
    """How an image was stored, before it was resized."""

    pixel_count: int
    quantization_step: int = 0  # of the mean luma, as in a JPEG's table. 0 if the file is lossless
    # Of the width and the height. Decoding a JPEG at a reduced size pads its right and bottom to whole pixels.
    content_fractions: tuple[float, float] = (1, 1)


@dataclass(frozen=True)
class Fingerprints:
    """Each row's exact digest, and a signature that also matches its inexact copies."""

    digests: IntArray
    signatures: Array  # images: (rows, SIGNATURE_LENGTH). Features: (rows,), the digests after rounding to float16
    projections: Array | None = None  # features only: (rows, PROJECTION_COUNT), insensitive to rounding errors
    case_digests: IntArray | None = None  # if the rows are the images of cases: see `FingerprintIndex.link_cases`


def compute_digest(content: Array | bytes) -> int:
    """Compute a non-negative 63-bit hash of decoded pixels, a row of features, or bytes."""
    buffer = content if isinstance(content, bytes) else np.ascontiguousarray(content).data
    return int.from_bytes(hashlib.sha256(buffer).digest()[:8], "big") >> 1


def compute_row_digests(features: Array) -> IntArray:
    return np.array([compute_digest(row.astype("<f4")) for row in np.asarray(features)], dtype=np.int64)


def compute_name_digests(names: Iterable[str], salt: str) -> IntArray:
    """Hash `names` with a `salt` that differs between data sets, so that two models' digests cannot be joined."""
    return np.array([compute_digest(f"{salt}/{to_key(name)}".encode()) for name in names], dtype=np.int64)


def compute_signature(luma: Array, encoding: Encoding) -> Array:
    """Compute the signature of an image's (size, size) float32 `luma`, in its file's orientation."""
    size = len(luma)
    column_basis, row_basis = (_get_dct_basis(size, fraction) for fraction in encoding.content_fractions)
    # einsum bypasses BLAS, whose threads would spin against those that decode and embed other images.
    luma_rows = np.einsum("fr,rc->fc", row_basis, luma)
    # At the scale of the source's orthonormal DCT, compression noise does not depend on the source's size.
    scale = min(math.sqrt(encoding.pixel_count), MAX_SCALE)
    magnitudes = np.abs(luma_rows @ column_basis.T) * scale
    magnitudes[0, 0] *= MEAN_WEIGHT
    invariants = np.where(LOWER_TRIANGLE, np.maximum(magnitudes, magnitudes.T), np.minimum(magnitudes, magnitudes.T))
    tolerance = ROUNDING_TOLERANCE * max(scale / size, 1)
    tolerance += TOLERANCE_PER_QUANTIZATION_STEP * min(encoding.quantization_step, MAX_QUANTIZATION_STEP)
    return np.rint(np.append(invariants, tolerance)).astype(SIGNATURE_DTYPE)


@lru_cache(maxsize=256)
def _get_dct_basis(size: int, content_fraction: float) -> Array:
    """Return (FREQUENCY_COUNT, size): each orthonormal cosine of the content, integrated over each pixel."""
    edges = np.minimum(np.arange(size + 1) / (size * content_fraction), 1)
    basis = np.diff(edges * np.sinc(np.outer(np.arange(FREQUENCY_COUNT), edges)))
    basis[1:] *= math.sqrt(2)
    return basis.astype(np.float32)


def pack_image_fingerprint(pixels: Array, signature: Array) -> bytes:
    return np.array((compute_digest(pixels), signature), dtype=PACKED_DTYPE).tobytes()


def unpack_image_fingerprints(packed: Sequence[bytes | None]) -> Fingerprints:
    """Concatenate results of `pack_image_fingerprint`. None represents an unreadable image."""
    unreadable_record = np.array((UNREADABLE, 0), dtype=PACKED_DTYPE).tobytes()
    records = np.frombuffer(b"".join(record or unreadable_record for record in packed), dtype=PACKED_DTYPE)
    return Fingerprints(records["digest"].copy(), records["signature"].copy())


def compute_feature_fingerprints(features: Array) -> Fingerprints:
    digests = compute_row_digests(features)
    weights = 1 + np.sin(np.arange(features.shape[1])) / 2  # unequal, so that rows of integers do not collide
    strides = [slice(index, None, PROJECTION_COUNT) for index in range(PROJECTION_COUNT)]
    projections = [features[:, stride] @ weights[stride] for stride in strides]
    with np.errstate(over="ignore"):
        signatures = digests if features.dtype == np.float16 else compute_row_digests(features.astype(np.float16))
    return Fingerprints(digests, signatures, np.column_stack(projections))


def _create_empty_digests() -> IntArray:
    return np.empty(0, dtype=np.int64)


@dataclass(frozen=True)
class FingerprintIndex:
    """The sorted digests of the images and groups that trained a model, and of those that calibrated it."""

    salt: str = ""
    training_digests: IntArray = field(default_factory=_create_empty_digests)
    calibration_digests: IntArray = field(default_factory=_create_empty_digests)
    references: Fingerprints | None = None  # the fingerprints of those rows. None in a model that stored none

    def link_copies(self, fingerprints: Fingerprints) -> IntArray:
        """Return one digest for each row, equal among copies. A copy of an indexed row gets that row's digest."""
        combined = _concatenate_fingerprints(fingerprints, self.references)
        is_readable = combined.digests != UNREADABLE
        digests, signatures = combined.digests[is_readable], combined.signatures[is_readable]
        if not digests.size:
            return fingerprints.digests
        if signatures.ndim == 1:  # two rows that merely round to the same float16 values are not copies
            is_present = np.isin(signatures, np.concatenate([digests, self.training_digests, self.calibration_digests]))
            edges = np.stack([digests[is_present], signatures[is_present]])
            edges = np.hstack([edges, _match_recomputed_features(fingerprints, self.references)])
        else:
            edges = digests[np.stack(_match_signatures(signatures))]
        return self._merge_digests(fingerprints.digests, edges[:, edges[0] != edges[1]])

    def link_cases(self, digests: IntArray, case_indices: IntArray, case_count: int) -> tuple[IntArray, IntArray]:
        """Return a digest for each case, equal among cases that share an image, and that digest for each image.

        `digests` come from `link_copies`. A case that has an indexed image gets an indexed digest. An image that many
        cases share, such as a scanner's title screen, identifies none of them: it links only those with no other image.
        It has UNREADABLE in the second array, as an unreadable image has.
        """
        pair_digests, _ = np.unique([digests, case_indices], axis=1)
        distinct_digests, case_counts = np.unique(pair_digests, return_counts=True)
        is_readable = digests != UNREADABLE
        is_linked = is_readable & np.isin(digests, distinct_digests[case_counts <= MAX_SHARING_CASES])
        is_linked |= is_readable & ~np.isin(case_indices, case_indices[is_linked])
        first_images = find_first_true(is_linked, case_indices, case_count)
        first_digests = np.where(first_images < 0, UNREADABLE, digests[first_images])
        edges = np.stack([first_digests[case_indices], digests])[:, is_linked]
        case_digests = self._merge_digests(first_digests, edges[:, edges[0] != edges[1]])
        return case_digests, np.where(is_linked, case_digests[case_indices], UNREADABLE)

    def add_references(self, fingerprints: Fingerprints) -> "FingerprintIndex":
        """Return a copy that stores the `fingerprints` of indexed rows. Their digests must come from `link_copies`."""
        if self.references is not None and self.references.signatures.ndim != fingerprints.signatures.ndim:
            return self  # an image model that is calibrated on features keeps its training images' signatures
        if fingerprints.case_digests is not None:  # every image of an indexed case is indexed
            training_digests, calibration_digests = (
                np.union1d(digests, fingerprints.digests[np.isin(fingerprints.case_digests, digests)])
                for digests in (self.training_digests, self.calibration_digests)
            )
            index = replace(self, training_digests=training_digests, calibration_digests=calibration_digests)
            return index.add_references(replace(fingerprints, case_digests=None))
        combined = _concatenate_fingerprints(fingerprints, self.references)
        is_indexed = np.isin(combined.digests, np.append(self.training_digests, self.calibration_digests))
        records = np.column_stack([combined.digests, combined.signatures])[is_indexed]
        indices = np.flatnonzero(is_indexed)[np.unique(records, axis=0, return_index=True)[1]]  # hides the row order
        projections = None if combined.projections is None else combined.projections[indices]
        references = Fingerprints(combined.digests[indices], combined.signatures[indices], projections)
        return replace(self, references=references)

    def compute_identities(self, digests: IntArray, groups: "Column | None", indices: IntArray) -> IntArray:
        """Return (rows, 2): the `digests` of the rows `indices`, and their groups', or their own if they have none."""
        if groups is None:
            return np.column_stack([digests, digests])
        group_digests = np.append(compute_name_digests(groups.values, self.salt), 0)[groups.codes[indices]]
        return np.column_stack([digests, np.where(groups.is_filled[indices], group_digests, digests)])

    def _merge_digests(self, digests: IntArray, edges: IntArray) -> IntArray:
        """Map each connected component of (2, count) `edges` to one member, preferring training, then calibration."""
        if not edges.size:
            return digests
        nodes = np.union1d(digests, edges)
        components = find_connected_components(len(nodes), np.searchsorted(nodes, edges))
        priority_order = np.lexsort((~np.isin(nodes, self.calibration_digests), ~np.isin(nodes, self.training_digests)))
        representatives = nodes[priority_order[np.unique(components[priority_order], return_index=True)[1]]]
        return representatives[components[np.searchsorted(nodes, digests)]]


def _concatenate_fingerprints(fingerprints: Fingerprints, references: Fingerprints | None) -> Fingerprints:
    """Append `references`, unless one set describes images and the other features."""
    if references is None or references.signatures.ndim != fingerprints.signatures.ndim:
        return fingerprints
    projections = None
    if fingerprints.projections is not None and references.projections is not None:
        projections = np.concatenate([fingerprints.projections, references.projections])
    digests = np.concatenate([fingerprints.digests, references.digests])
    return Fingerprints(digests, np.concatenate([fingerprints.signatures, references.signatures]), projections)


def _match_signatures(signatures: Array) -> tuple[IntArray, IntArray]:
    """Return the indices of pairs of `signatures` that are copies of one image. The pairs connect all its copies."""
    from scipy.spatial import KDTree

    unique_signatures, first_indices, inverse = np.unique(signatures, axis=0, return_index=True, return_inverse=True)
    points = unique_signatures[:, :-1].astype(np.float64)
    tolerances = unique_signatures[:, -1].astype(np.float64)
    contrasts = np.linalg.norm(points[:, 1:], axis=1)
    search_radius = MIN_NEIGHBOR_RATIO * tolerances.max()
    distances, neighbors = KDTree(points).query(points, NEIGHBOR_COUNT + 1, distance_upper_bound=search_radius)
    # One direction is enough: a compressed copy finds its original within its own tolerance.
    radii = np.minimum.reduce([tolerances, contrasts / MIN_CONTRAST_RATIO, distances[:, -1] / MIN_NEIGHBOR_RATIO])
    matched_points, ranks = np.nonzero(distances < radii[:, None])
    matchable_indices = np.flatnonzero(radii[inverse.ravel()] > 0)  # each is paired with its first equal signature
    return (
        np.append(first_indices[matched_points], matchable_indices),
        np.append(first_indices[neighbors[matched_points, ranks]], first_indices[inverse.ravel()[matchable_indices]]),
    )


def _match_recomputed_features(fingerprints: Fingerprints, references: Fingerprints | None) -> IntArray:
    """Return (2, count) digests of `fingerprints` and of the `references` that they equal up to numerical errors.

    Such errors come from another device or batch size, or from saving as text, so they affect many rows at once.
    """
    projections = fingerprints.projections
    is_new = np.isin(fingerprints.digests, references.digests if references else [], invert=True)
    if references is None or references.projections is None or projections is None or not is_new.any():
        return np.empty((2, 0), dtype=np.int64)
    from scipy.spatial import KDTree

    distances, neighbors = KDTree(references.projections).query(projections[is_new], 2)
    is_match = distances[:, 0] < MAX_DISTANCE_RATIO * distances[:, 1]
    is_match &= is_match.sum() >= max(MIN_RECOMPUTED_ROWS, MIN_RECOMPUTED_FRACTION * len(is_match))
    return np.stack([fingerprints.digests[is_new][is_match], references.digests[neighbors[is_match, 0]]])
