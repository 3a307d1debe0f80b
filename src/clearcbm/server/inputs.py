"""The cases and tables of the `review` command, read without running the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from pathlib import Path
from typing import cast

import numpy as np

from clearcbm.data.features import map_features, open_features
from clearcbm.data.fingerprints import compute_row_digests
from clearcbm.data.images.bags import ImageBag
from clearcbm.data.inputs import InputSpec, expand_inputs, has_bags, is_table
from clearcbm.data.tables.model_tables import apply_site_codebook
from clearcbm.data.tables.reading import resolve_codebook, resolve_image_root
from clearcbm.server.case_identity import CaseSource, ContentIdCache, combine_content_ids
from clearcbm.server.export_table import ExportTable, TableSource
from clearcbm.server.field_schema import FieldSchema
from clearcbm.server.service import CaseInput, build_case_input, get_case_name
from clearcbm.utils.errors import InputError, format_count, format_option


@dataclass(frozen=True)
class ReviewInputs:
    """The `CaseProvider` of a review. Each field corresponds to an argument of the command."""

    inputs: Sequence[str]
    features: str | None = None
    root: str | None = None
    image: str | None = None
    region: str | None = None
    merge: Path | None = None
    merge_root: str | None = None
    codebook: str | None = None
    case: str | None = None

    def __post_init__(self) -> None:
        if self.merge and self.features:
            raise InputError(
                f"{format_option('merge')} cannot be combined with {format_option('features')}, because the merged "
                "rows would have no features: export first, then concatenate the tables and the feature files"
            )

    def iter_cases(self, field_schema: FieldSchema, content_ids: ContentIdCache) -> Iterator[CaseInput]:
        """Yield the cases in the order of `ConceptBottleneck.stream`."""
        codebook = resolve_codebook(
            {"codebook": self.codebook, "image": self.image, "case": self.case, "features": self.features}
        )
        column_mapping = apply_site_codebook(field_schema.column_mapping, field_schema.concept_schema, codebook)
        spec = InputSpec(column_mapping, self.root, needs_images=not self.features, volumes=field_schema.volumes)
        if self.features and has_bags(list(self.inputs), spec):
            for item in expand_inputs(list(self.inputs), replace(spec, case_features=self.features)):
                bag = cast(ImageBag, item.source)
                row_ids = [f"{digest:016x}" for digest in compute_row_digests(np.array(bag.sources))]
                yield CaseInput(item.name or "", None, combine_content_ids(row_ids), get_case_name(bag))
            return
        items = expand_inputs(list(self.inputs), spec, self.region)
        if not self.features:
            for item in items:
                yield build_case_input(item.name or "", cast(CaseSource, item.source), content_ids)
            return
        names = [item.name for item in items]
        open_features(self.features, len(names) or None, validate_values=False)
        digests = compute_row_digests(map_features(self.features))
        for index, (name, digest) in enumerate(zip(names or repeat(None), digests, strict=False)):
            yield CaseInput(name or f"row {index}", None, f"{digest:016x}")

    def read_tables(self, field_schema: FieldSchema, content_ids: ContentIdCache) -> ExportTable:
        sources: dict[Path, TableSource] = {}
        if self.merge:
            sources[self.merge.resolve()] = TableSource(self.merge, resolve_image_root(self.merge, self.merge_root))
        case = resolve_codebook({"codebook": self.codebook, "case": self.case}).case
        for path in map(Path, filter(is_table, self.inputs)):
            root = resolve_image_root(path, self.root)
            sources[path.resolve()] = TableSource(path, root, self.image, self.region, self.codebook, case)
        return ExportTable(field_schema, list(sources.values()), content_ids, is_positional=bool(self.features))

    def validate_table(self, table: ExportTable, case_count: int) -> None:
        for source in table.sources_without_images:
            if source.path == self.merge:
                raise InputError(
                    f"{format_option('merge', str(self.merge))}: none of its images was found relative to "
                    f"{source.root}: pass their root directory as {format_option('merge_root')}"
                )
        if self.features and len(table.rows) not in (0, case_count):
            raise InputError(
                f"the tables have {format_count(len(table.rows), 'row')} for {format_count(case_count, 'row')} of "
                f"features: with {format_option('features')}, pass each table once, and no image files"
            )
