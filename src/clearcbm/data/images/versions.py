"""The versions of image preprocessing. A saved model keeps its version, so that its predictions never change.

Loading a model imports this module, so it must not import Pillow.
"""

from enum import IntEnum


class PreprocessingVersion(IntEnum):
    PER_IMAGE_RANGE = 1  # each high-bit-depth image is scaled by its own values, and every DICOM window is linear
    FIXED_RANGE = 2  # a declared or fitted intensity range; DICOM VOI lookup tables and functions
    NORMALIZED = 3  # adds `dicom.normalize_display_tags`, and removes stray pixels and borders from masks


LATEST_VERSION = max(PreprocessingVersion)
