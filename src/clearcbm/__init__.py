"""Concept bottleneck models with interpretable rules, per-case explanations and conformal prediction sets."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clearcbm.api.bottleneck import ConceptBottleneck, load
    from clearcbm.api.case import Case
    from clearcbm.api.estimator import PrototypeClassifier
    from clearcbm.data.dataset import Dataset
    from clearcbm.data.tables.reading import read_table
    from clearcbm.utils.errors import InputError

__version__ = "0.3.0"
__all__ = ["Case", "ConceptBottleneck", "Dataset", "InputError", "PrototypeClassifier", "load", "read_table"]

# Both libraries read these once, as they start.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Each name is imported on first access, so that `--help` imports no numerical library.
_MODULE_BY_NAME = {
    "Case": "api.case",
    "ConceptBottleneck": "api.bottleneck",
    "Dataset": "data.dataset",
    "InputError": "utils.errors",
    "PrototypeClassifier": "api.estimator",
    "load": "api.bottleneck",
    "read_table": "data.tables.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'clearcbm' has no attribute {name!r}")
    return getattr(import_module(f"clearcbm.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
