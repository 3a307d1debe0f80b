"""Expansion of the `inputs` of a prediction into a stream of cases: from files, directories, tables and memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from numbers import Real
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from clearcbm.data.column_mapping import ColumnMapping
from clearcbm.data.covariates import Covariate
from clearcbm.data.dataset import Dataset
from clearcbm.data.encoding import read_covariates, read_interventions
from clearcbm.data.features import FeatureSource, open_features
from clearcbm.data.images.bags import MAX_CASE_IMAGES, BagCollection, ImageBag
from clearcbm.data.images.paths import iter_image_paths
from clearcbm.data.images.regions import UNEXPECTED_REGION_ERROR, ImageRegion, to_region
from clearcbm.data.images.source import ImageSource
from clearcbm.data.schema import ConceptSchema
from clearcbm.data.tables.grid import TABLE_SUFFIXES, TableSource, is_dataframe
from clearcbm.data.tables.model_tables import align_views, read_table_chunks
from clearcbm.data.tables.torch_dataset import is_torch_dataset, iter_dataset_images, reject_data_loader
from clearcbm.data.text import escape_surrogates, find_name_index
from clearcbm.data.validation import check_case_column, check_regions
from clearcbm.data.volumes.files import is_itk_image
from clearcbm.data.volumes.reading import iter_volume_paths
from clearcbm.data.volumes.settings import VolumeSettings
from clearcbm.utils.array_api import is_tensor
from clearcbm.utils.arrays import FloatArray
from clearcbm.utils.errors import InputError, format_list, format_option

MAX_CHANNELS = 4


class PredictionInput(NamedTuple):
    """One case to predict."""

    name: str | None  # None for an in-memory image that is not in a table
    source: object  # unvalidated until it is decoded
    covariates: FloatArray | None = None  # the values of the model's covariates, if the case is a table's row
    interventions: FloatArray | None = None  # its filled concept cells, encoded as scores, if they were requested
    kept_cells: Mapping[str, str] | None = None  # its cells of `InputSpec.kept_columns`


@dataclass(frozen=True)
class InputSpec:
    """The data to read from each table among the inputs."""

    column_mapping: ColumnMapping
    root: str | Path | None = None
    needs_images: bool = True  # False if features are supplied, so that the rows provide only names
    case_features: FeatureSource | None = None  # of the only input, if its cases can have several images
    covariates: tuple[Covariate, ...] = ()
    intervention_schema: ConceptSchema | None = None
    kept_columns: tuple[str, ...] = ()  # copied to the output
    case_id: str | None = None  # selects one case of a table
    volumes: VolumeSettings | None = None  # of a model of volumes

    @property
    def accepts_regions(self) -> bool:
        return self.column_mapping.region is not None or (self.volumes is not None and self.volumes.accepts_regions)

    @property
    def columns(self) -> list[str]:
        """The names of the covariate and concept columns to read."""
        covariate_names = [name for covariate in self.covariates for name in (covariate.column, covariate.name)]
        return covariate_names + list(self.intervention_schema.names if self.intervention_schema else ())


def expand_inputs(inputs: object, spec: InputSpec, region: object = None) -> Iterator[PredictionInput]:
    """Yield the cases of `inputs`. `region` is a column name for a table, and otherwise one image's box or mask."""
    if region is None:
        return _iter_inputs(inputs, spec)
    if not spec.accepts_regions:
        raise InputError(UNEXPECTED_REGION_ERROR)
    if not spec.needs_images:
        raise InputError(
            f"a region is cropped from an image, so it cannot be used with features: remove {format_option('region')}"
        )
    items = list_inputs(inputs)
    if any(map(is_table, items)):
        if not isinstance(region, str):
            raise InputError(
                f"with a table, {format_option('region')} must name its column of masks or boxes, not {region!r:.80}"
            )
        return _iter_inputs(items, replace(spec, column_mapping=replace(spec.column_mapping, region=region)))
    cases = list(islice(_iter_inputs(items, spec), 2))
    if len(cases) > 1:
        raise InputError(
            f"{format_option('region')} applies to exactly one image: for several images, pass a table with a region "
            "column"
        )
    return (case._replace(source=_attach_region(case.source, region)) for case in cases)


def _attach_region(source: object, region: object) -> object:
    """Pair an image with `region`, or each image of a bag with its item of the list `region`."""
    if not isinstance(source, ImageBag):
        return ImageRegion(cast(ImageSource, source), to_region(region))
    is_region_list = isinstance(region, list | tuple) and not any(isinstance(item, Real) for item in region)
    regions = cast(Sequence[object], region) if is_region_list else [region]
    if len(regions) != len(source.sources):
        raise InputError(
            f"{format_option('region')} has {len(regions)} for the case's {len(source.sources)} images: pass a list "
            "with one for each image, or a table with a region column"
        )
    return replace(source, sources=tuple(map(_attach_region, source.sources, regions)))


def is_table(item: object) -> bool:
    if isinstance(item, str | Path):
        return Path(item).suffix.lower() in TABLE_SUFFIXES and not Path(item).is_dir()
    return isinstance(item, Dataset) or is_dataframe(item) or is_torch_dataset(item)


def has_bags(inputs: object, spec: InputSpec) -> bool:
    """Return whether `inputs` has cases of several images. Features then need it to be one table or one case."""

    def is_bag_input(item: object) -> bool:
        if isinstance(item, Dataset):
            return item.images.has_bags
        return spec.column_mapping.has_bags if is_table(item) else isinstance(item, list | tuple | Mapping)

    items = list_inputs(inputs)
    if len(items) > 1 and any(map(is_bag_input, items)):
        raise InputError(f"with {format_option('features')}, cases of several images must be in one table: pass one")
    return any(map(is_bag_input, items))


def _iter_inputs(inputs: object, spec: InputSpec) -> Iterator[PredictionInput]:
    for item in _to_iterable(inputs):
        if isinstance(item, Dataset):
            yield from _iter_dataset_inputs(align_views(item, spec.column_mapping), spec)
        elif is_torch_dataset(item) and not (spec.columns or spec.kept_columns or spec.column_mapping.region):
            yield from (PredictionInput(name, image) for name, image in iter_dataset_images(item))
        elif is_table(item):
            yield from _iter_table_inputs(cast(TableSource, item), spec)
        elif spec.intervention_schema is not None:
            raise InputError(
                f"{format_option('readings', True)} takes each row's concept cells from a table: pass a table instead "
                "of images"
            )
        elif spec.kept_columns:
            raise InputError(f"{format_option('keep')} copies columns of a table: pass a table instead of images")
        elif isinstance(item, list | tuple | Mapping):
            bag = _build_bag(item, spec)
            yield PredictionInput(next(iter(bag.names), None), bag)
        elif not isinstance(item, str | Path):
            yield PredictionInput(None, item)
        elif Path(item).is_dir():
            yield from _iter_directory_inputs(Path(item), spec)
        else:
            yield PredictionInput(escape_surrogates(str(item)), Path(item))


def _build_bag(images: Sequence[object] | Mapping[str, object], spec: InputSpec) -> ImageBag:
    """Build one case from a list of images or directories, or from one image or None for each fixed view.

    The views can also be a mapping from their names.
    """
    views = spec.column_mapping.views
    if isinstance(images, Mapping):
        if not views:
            raise InputError("a dict names the fixed views of a case, and this model has none: pass the images alone")
        bag = ImageBag.from_views(views, images)
    elif views:
        if len(images) != len(views):
            raise InputError(
                f"a case is a list of {len(views)} images, for the views {format_list(views)}, not of {len(images)}: "
                "for a missing view, pass None, or '' on the command line"
            )
        bag = ImageBag.from_views(views, dict(zip(views, images, strict=True)))
    else:
        if any(is_table(image) or isinstance(image, list | tuple) for image in images):
            raise InputError("the list of a case's images cannot contain a table or another list")
        members = list(islice(_iter_inputs(images, spec), MAX_CASE_IMAGES + 1))
        bag = ImageBag(tuple(member.source for member in members), tuple(member.name for member in members))
    if spec.case_features is None:
        return bag
    return replace(bag, sources=tuple(open_features(spec.case_features, len(bag.sources))))


def list_inputs(inputs: object) -> list[object]:
    return list(_to_iterable(inputs))


def _to_iterable(inputs: object) -> Iterable[object]:
    """Return `inputs` if it is a collection or a batch of images, and otherwise `[inputs]`."""
    reject_data_loader(inputs)
    if (
        isinstance(inputs, str | bytes | Path | Mapping)
        or is_table(inputs)
        or is_itk_image(inputs)
        or not isinstance(inputs, Iterable)
    ):
        return [inputs]
    shape = tuple(getattr(inputs, "shape", ()))
    if len(shape) != 3:
        return [inputs] if len(shape) == 2 else inputs
    if shape[2] <= MAX_CHANNELS or (is_tensor(inputs) and shape[0] == 3):
        return [inputs]
    if shape[0] <= 1:
        return inputs
    if is_tensor(inputs):
        raise InputError(
            f"expected a tensor of shape (3, H, W) or (N, 3, H, W), not {shape}. For a batch of greyscale images, "
            "pass tensor[:, None]; for one RGBA image, pass tensor[None]. Pass a volume as a SimpleITK image"
        )
    raise InputError(
        f"an array of shape {shape} could be a channels-first image, a volume or a batch. For an image, pass "
        "numpy.moveaxis(array, 0, -1); for a batch of greyscale images, pass list(array). A volume needs its "
        "voxel spacing, so pass it as a SimpleITK image"
    )


def _iter_table_inputs(table: TableSource, spec: InputSpec) -> Iterator[PredictionInput]:
    chunks = read_table_chunks(
        table, spec.column_mapping, spec.root, spec.columns, spec.needs_images, spec.kept_columns
    )
    for chunk in chunks:
        yield from _iter_dataset_inputs(chunk, spec)


def _iter_dataset_inputs(dataset: Dataset, spec: InputSpec) -> Iterator[PredictionInput]:
    check_case_column(dataset, spec.column_mapping.case)
    if spec.needs_images:
        check_regions(dataset, spec.column_mapping.region, spec.volumes)
    names = map(escape_surrogates, dataset.images.names)
    sources = _get_sources(dataset, spec)
    covariates = read_covariates(dataset, spec.covariates) if spec.covariates else repeat(None)
    interventions = read_interventions(dataset, spec.intervention_schema) if spec.intervention_schema else repeat(None)
    kept_cells = _read_kept_cells(dataset, spec.kept_columns) if spec.kept_columns else repeat(None)
    cases = map(PredictionInput, names, sources, covariates, interventions, kept_cells)
    return cases if spec.case_id is None else islice(cases, index := _find_case(dataset, spec.case_id), index + 1)


def _find_case(dataset: Dataset, case_id: str) -> int:
    ids = dataset.images.ids if isinstance(dataset.images, BagCollection) else None
    if ids is None:
        raise InputError(f"{dataset.name} has no case ids: the model was fitted without {format_option('case')}")
    return find_name_index(case_id, ids, "case")


def _get_sources(dataset: Dataset, spec: InputSpec) -> Iterable[object]:
    """Return each row's source. In a bag, each image's row of `spec.case_features` replaces it."""
    images = dataset.images
    if spec.needs_images:
        return images.sources
    if spec.case_features is None or not isinstance(images, BagCollection):
        return repeat(None)
    features = dataset.attach_features(spec.case_features).select_features(np.arange(len(images.members)))
    return images.build_bags(list(features))


def _read_kept_cells(dataset: Dataset, column_names: Sequence[str]) -> list[dict[str, str]]:
    """Return {column name: raw cell} for each row."""
    table = dataset.raw_table
    hint = f"Correct {format_option('keep')}"
    columns = [table.require_column(name, hint) for name in table.rejoin_names(column_names)]
    names = [column.name for column in columns]
    table.reject_conflicts(names)
    rows = zip(*(column.cells() for column in columns), strict=True)
    return [dict(zip(names, cells, strict=True)) for cells in rows]


def _iter_directory_inputs(directory: Path, spec: InputSpec) -> Iterator[PredictionInput]:
    is_empty = True
    for path in iter_volume_paths(directory) if spec.volumes else iter_image_paths(directory):
        is_empty = False
        yield PredictionInput(escape_surrogates(str(path)), path)
    if is_empty:
        contents = "volumes" if spec.volumes else "2-D images"
        raise InputError(f"{directory} contains no {contents} in a supported format, and the model reads {contents}")
