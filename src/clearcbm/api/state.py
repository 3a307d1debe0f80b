"""The state of a fitted `ConceptBottleneck`: the calibrated model, its runtime options and its embedder.

Loading a model imports this module, so the encoder runtimes and the report renderer are imported on first use.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from clearcbm.api.evaluation_result import Evaluation
from clearcbm.calibration.model import CalibratedModel
from clearcbm.encoders.backbone import BackboneSpec
from clearcbm.models.options import FitOptions
from clearcbm.serialization.model_directory import load_model, save_model
from clearcbm.utils.errors import InputError, format_option

if TYPE_CHECKING:
    from clearcbm.api.tables import TableFeatures
    from clearcbm.encoders.embedder import Embedder
    from clearcbm.training.embedding import RowEmbedder


@dataclass(eq=False)
class ModelState:
    """A calibrated model with everything that is needed to run it in this process. It is thread-safe and picklable."""

    model: CalibratedModel
    options: FitOptions  # may differ from `model.options` in `device`, `precision` and `skip_unreadable`
    table_features: TableFeatures | None = None
    table_name: str | None = None  # of the training table; it is not saved with the model
    directory_name: str | None = None  # set by saving or loading, as is `identity`
    identity: str | None = None
    embedder: Embedder | None = None  # created by `get_embedder`
    _embedder_lock: threading.Lock = field(default_factory=threading.Lock, init=False)

    @classmethod
    def from_directory(
        cls, directory: str | Path, backbone_directory: str | Path | None, **runtime_options: Any
    ) -> ModelState:
        """Load a saved model. `runtime_options` that are not None override the options of the fit."""
        model, identity = load_model(directory)
        if backbone_directory is not None and model.backbone is not None:
            model = replace(model, backbone=replace(model.backbone, source=str(Path(backbone_directory).resolve())))
        overrides = {name: value for name, value in runtime_options.items() if value is not None}
        options = replace(model.options, **overrides)
        return cls(model, options, directory_name=Path(directory).resolve().name, identity=identity)

    @property
    def evaluation(self) -> Evaluation | None:
        """The held-out metrics of the fit, or None if no row was evaluated."""
        return Evaluation(self.model.evaluation, table=self.table_name) if self.model.evaluation else None

    def save_directory(self, directory: str | Path) -> None:
        """Write the model with its card and report to `directory`, and record its identity."""
        from clearcbm.reporting.evaluation.report import render_model_documents

        directory_name = Path(directory).resolve().name
        metrics = self.evaluation.metrics if self.evaluation else None
        documents = render_model_documents(self.model, metrics, directory_name, self.table_name)
        self.model, self.identity = save_model(self.model, directory, documents)
        self.directory_name = directory_name

    def require_backbone(self) -> BackboneSpec:
        """Return the model's backbone, or raise `InputError` if the model was fitted on features."""
        if self.model.backbone is None:
            raise InputError(
                f"the model was fitted on features, so it cannot read images: pass {format_option('features')}"
            )
        return self.model.backbone

    def get_embedder(self) -> Embedder:
        """Return the local embedder, creating it on the first call."""
        from clearcbm.encoders.embedder import Embedder

        with self._embedder_lock:
            if self.embedder is None:
                self.embedder = Embedder(self.require_backbone(), self.options.device, self.options.precision)
            return self.embedder

    def create_row_embedder(self) -> RowEmbedder:
        """Return an embedder of table rows that links their fingerprints to those that the model has recorded."""
        from clearcbm.training.embedding import RowEmbedder

        return RowEmbedder(self.get_embedder, self.options.skip_unreadable, self.model)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"embedder": None, "_embedder_lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _embedder_lock=threading.Lock())
