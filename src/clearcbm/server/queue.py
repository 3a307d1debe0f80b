"""The review service with a model's prediction for each case."""

import secrets
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from clearcbm.api.bottleneck import ConceptBottleneck
from clearcbm.api.case import Case
from clearcbm.api.predictions import has_distribution_shift
from clearcbm.data.images.bags import ImageBag
from clearcbm.data.images.regions import ImageRegion
from clearcbm.data.text import escape_surrogates
from clearcbm.encoders.preprocessing import Preprocessing
from clearcbm.server.case_identity import CaseSource, compute_content_id, get_source_paths, list_images, list_slots
from clearcbm.server.event_store import RequestContext, Review
from clearcbm.server.field_schema import FieldSchema
from clearcbm.server.inputs import ReviewInputs
from clearcbm.server.service import CaseEntry, CaseInput, ReviewService, get_upload_id
from clearcbm.server.uploads import Upload
from clearcbm.utils.errors import InputError, format_option
from clearcbm.utils.parallel import get_cpu_count
from clearcbm.utils.progress import track_progress


class ReviewQueue(ReviewService):
    def __init__(
        self, model: ConceptBottleneck, inputs: Sequence[str], store_directory: Path, **input_options: Any
    ) -> None:
        """Predict `inputs` and the store's uploads. `input_options` are the other fields of `ReviewInputs`."""
        calibrated_model = model.calibrated_model
        provider = ReviewInputs(inputs, **input_options)
        option_names = ("root", "image", "case", "region", "codebook")
        options: dict[str, Any] = {name: input_options.get(name) for name in option_names}
        has_inputs = inputs or provider.features
        predictions = model.stream(inputs or None, provider.features, **options) if has_inputs else ()
        super().__init__(FieldSchema.from_model(calibrated_model), provider, store_directory)
        self.model = model
        self.backbone = None if self.is_positional else calibrated_model.backbone
        self.model_identity = model.identity or "unsaved"
        self._decode_semaphore = threading.Semaphore(get_cpu_count())
        self._shift_cache: tuple[str, bool] | None = None  # (case_list_version, is_shifted)

        input_entries = [entry for entry in self.entries.values() if not entry.is_upload]
        upload_entries = [entry for entry in self.entries.values() if entry.is_upload]
        cases = track_progress(predictions, "Predicting", len(input_entries))
        self.cases: dict[str, Case] = {
            entry.id: case if case.image else replace(case, image=entry.name)
            for entry, case in zip(input_entries, cases, strict=True)
        }
        if self.backbone:
            self._predict_entries(upload_entries)
            self._warm_up_runtime(self.backbone.preprocessing)
        else:
            for entry in upload_entries:
                self._unregister_case(entry.id)

    @property
    def is_shifted(self) -> bool:
        """Whether the cases, including uploads, show a distribution shift from the calibration data."""
        with self.lock:
            if self._shift_cache is None or self._shift_cache[0] != self.case_list_version:
                is_shifted = has_distribution_shift(self.model.calibrated_model, self.cases.values())
                self._shift_cache = self.case_list_version, is_shifted
            return self._shift_cache[1]

    @contextmanager
    def predict_upload(self, upload: Upload) -> Iterator[Case]:
        """Yield the prediction of `upload`. Its source is valid only inside the block."""
        with self._decode_semaphore, upload.open_source() as source:
            yield next(self.model.from_images([(escape_surrogates(upload.name), source)]))

    def load_case(self, case_id: str, image_index: int) -> Case:
        """Return the case's prediction, with the source of its image `image_index` loaded and verified."""
        case, image = self.cases[case_id], self.load_image_source(case_id, image_index)
        if not isinstance(case.source, ImageBag):
            return replace(case, source=image)
        sources = tuple(image if index == image_index else source for index, source in enumerate(case.source.sources))
        return replace(case, source=replace(case.source, sources=sources))

    def get_corrected_case(self, case_id: str, review: Review | None = None) -> Case:
        """Return the case with its saved interventions applied, skipping those that this model's schema rejects."""
        interventions = (review or self.get_review(case_id)).interventions
        case = self.cases[case_id]
        with suppress(InputError):
            return case.correct(interventions) if interventions else case
        for name, value in interventions.items():
            with suppress(InputError):
                case = case.correct({name: value})
        return case

    def add_upload(
        self,
        upload: Upload,
        covariates: Mapping[str, object] | None = None,
        context: RequestContext = RequestContext(),
    ) -> str:
        """Store the files of `upload` unless a case already has that content, and return the case's id."""
        if self.is_positional:
            raise InputError(
                f"cannot add an image to cases that come from features: restart without {format_option('features')}"
            )
        with self.predict_upload(upload) as case:
            case.require_batch()  # validate first, so that a rejected request stores nothing
            content_id = compute_content_id(case.source)
        values = self.field_schema.normalize_interventions(covariates or {})
        assert content_id is not None
        with self.lock:
            case_id = self._find_duplicate(content_id) or self._store_upload(case, content_id, upload)
            self._validate_views(self.entries[case_id], upload)
        self.save_interventions(case_id, values, context)
        return case_id

    def remove_upload(self, case_id: str) -> None:
        """Delete an upload's files. Its events stay in the store, and apply again if it is uploaded again."""
        with self.lock:
            entry = self.entries[case_id]
            if not entry.is_upload or entry.source is None:
                raise InputError(f"only an upload can be removed, and {entry.name} is a command-line input")
            for filename in self.event_store.get_uploads():
                if get_upload_id(filename) == entry.content_id:
                    self.event_store.remove_upload(filename)
            self._unregister_case(case_id)
            del self.cases[case_id]
            for path in self._list_upload_paths(entry.source):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)

    def _warm_up_runtime(self, preprocessing: Preprocessing) -> None:
        """Predict a synthetic image, so that the first upload does not wait for compilation."""
        if preprocessing.volumes:
            self.model.embedder().runtime(np.zeros((1, *[preprocessing.image_size] * 2, 3), dtype=np.uint8))
            return
        image = np.zeros((8, 8, 3), dtype=np.uint8)
        source: CaseSource = ImageRegion(image, (0, 0, 8, 8)) if preprocessing.region_scale else image
        if self.field_schema.column_mapping.views:
            source = ImageBag((source,), (None,), (0,))
        next(self.model.from_images([(None, source)]))

    def _list_upload_paths(self, source: CaseSource) -> list[Path]:
        """Return the entries of the upload directory that hold the files of `source`."""
        directory = self.upload_directory
        paths = [path for path in get_source_paths(source) if path.is_relative_to(directory)]
        return list(dict.fromkeys(directory / path.relative_to(directory).parts[0] for path in paths))

    def _validate_views(self, entry: CaseEntry, upload: Upload) -> None:
        """Raise InputError if `entry`, which has the same images as `upload`, has any of them as another view."""
        if entry.source is None or not upload.column_mapping.views:
            return
        with upload.open_source() as new_source:
            old_views, new_views = (
                set(zip(list_slots(source), map(compute_content_id, list_images(source)), strict=True))
                for source in (entry.source, new_source)
            )
        if old_views != new_views:
            raise InputError(f"the case {entry.name} has these images as other views: remove or correct it first")

    def _find_duplicate(self, content_id: str) -> str | None:
        """Return the id of a case whose file still hashes to `content_id`."""
        for case_id in self.case_ids_by_content.get(content_id, ()):
            source = self.entries[case_id].source
            if source and self.content_ids.get_content_id(source) == content_id:
                return case_id
        return None

    def _store_upload(self, case: Case, content_id: str, upload: Upload) -> str:
        name = case.image or ""
        source = upload.write_files(self.upload_directory / content_id)
        self.source_store.save_source(content_id, source)
        self.event_store.add_upload(self._list_upload_paths(source)[0].name, name)
        entry = self._register_case(CaseInput(name, source, content_id), is_upload=True)
        self.cases[entry.id] = replace(case, source=source)
        self.case_list_version = secrets.token_hex(8)
        return entry.id

    def _predict_entries(self, entries: Sequence[CaseEntry]) -> None:
        cases = self.model.from_images((entry.name, entry.source) for entry in entries)
        self.cases.update(zip((entry.id for entry in entries), cases, strict=True))

    def _handle_file_change(self, old_entry: CaseEntry, new_entry: CaseEntry) -> None:
        """Predict the new image. The row's covariates still apply, because they describe the patient."""
        self._predict_entries([new_entry])
        del self.cases[old_entry.id]
        for covariate in self.field_schema.covariates:
            for value in self.export_table.get_case_values(new_entry.content_id, covariate.column)[:1]:
                with suppress(InputError):
                    self.cases[new_entry.id] = self.cases[new_entry.id].correct({covariate.column: value})

    def _save_event(
        self, case_id: str, values: Mapping[str, str], context: RequestContext, replaced_values: Sequence[str] = ()
    ) -> int:
        self.verify_case(case_id)
        self.cases[case_id].require_batch()
        return super()._save_event(case_id, values, context, replaced_values)
