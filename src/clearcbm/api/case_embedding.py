"""Embedding of a stream of cases to predict, each of one or more images."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, tee
from typing import Any, NamedTuple

import numpy as np

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.bags import CaseInstances
from clearcbm.data.images.bags import MAX_CASE_IMAGES, ImageBag
from clearcbm.data.images.regions import prefix_row_number
from clearcbm.data.inputs import PredictionInput
from clearcbm.data.text import escape_surrogates
from clearcbm.encoders.loading import EmbeddingResult
from clearcbm.utils.arrays import Array, concatenate_ranges
from clearcbm.utils.errors import InputError, format_list
from clearcbm.utils.progress import log

FIRST_INDEX = np.zeros(1, dtype=np.int64)


class EmbeddedCase(NamedTuple):
    """A case with either its instances or the error that prevents a prediction."""

    input: PredictionInput
    instances: CaseInstances | None = None
    error: str | None = None

    def validate_instances(self, model: CalibratedModel) -> "EmbeddedCase":
        """Return this case, or an error in its place if `model` cannot pool its instances.

        Raise `InputError` if `model` has fixed views, and the input does not say which view each image is.
        """
        if model.views and getattr(self.input.source, "slots", None) is None:
            raise InputError(
                f"the model takes the views {format_list(model.views)}, so a single image is ambiguous: pass a table "
                "with a column for each view, or pass one case's images, in that order, to `explain` or predict_case"
            )
        if self.instances is None or len(self.instances.slots) == 1:
            return self
        try:
            model.require_pooler()
        except InputError as error:
            return EmbeddedCase(self.input, error=str(error))
        return self

    def get_names(self, model: CalibratedModel) -> tuple[str | None, tuple[str | None, ...]]:
        """Return the record's `case` and `images`. The second is empty if the record has neither field."""
        source = self.input.source
        if not isinstance(source, ImageBag):
            return None, (self.input.name,) if model.column_mapping.case else ()
        names = tuple(name and escape_surrogates(name) for name in source.names)
        return source.case_id and escape_surrogates(source.case_id), names


def embed_cases(
    inputs: Iterable[PredictionInput],
    embed: Callable[[Iterable[Any]], Iterator[EmbeddingResult]],
    skip_unreadable: bool = False,
) -> Iterator[EmbeddedCase]:
    """Embed the images of each of `inputs`. `embed` may read ahead.

    An unreadable image makes its case an error, since it may be the one that shows the finding. With
    `skip_unreadable`, a case that has a readable image is predicted without it.
    """
    embedded_inputs, paired_inputs = tee(inputs)
    results = embed(source for item in embedded_inputs for source in _list_sources(item.source))
    for item in paired_inputs:
        yield _combine_results(item, list(islice(results, len(_list_sources(item.source)))), skip_unreadable)
    next(results, None)  # lets `embed` finish, and write its cache


def wrap_features(rows: Iterable[Array]) -> Iterator[EmbeddingResult]:
    """The `embed` function for sources that are rows of features."""
    return (EmbeddingResult(np.array(row, dtype=np.float32)) for row in rows)


def _list_sources(source: object) -> Sequence[object]:
    """Return the sources to embed, which are none for a bag over the size limit."""
    if not isinstance(source, ImageBag):
        return [source]
    return source.sources if len(source.sources) <= MAX_CASE_IMAGES else []


def _combine_results(item: PredictionInput, results: list[EmbeddingResult], skip_unreadable: bool) -> EmbeddedCase:
    bag = item.source
    if not isinstance(bag, ImageBag):
        embedding = results[0].embedding
        if embedding is None:
            return EmbeddedCase(item, error=prefix_row_number(item.source, results[0].error))
        if embedding.ndim == 1:  # a fast path: stacking would slow a prediction from the cache
            return EmbeddedCase(item, CaseInstances(embedding[None], FIRST_INDEX, FIRST_INDEX, FIRST_INDEX))
        return EmbeddedCase(item, _stack_instances(results, None))
    if not results:
        return EmbeddedCase(item, error=f"a case needs 1 to {MAX_CASE_IMAGES:,} images, not {len(bag.sources):,}")
    if bag.names == ("",):
        return EmbeddedCase(item, error="the case has no image")
    errors = [
        f"{name or f'image {index + 1}'}: {result.error}"
        for index, (name, result) in enumerate(zip(bag.names, results, strict=True))
        if result.embedding is None
    ]
    if errors and (not skip_unreadable or len(errors) == len(results)):
        return EmbeddedCase(item, error="; ".join(errors))
    for error in errors:
        log.warning(f"Skipped {error}")
    return EmbeddedCase(item, _stack_instances(results, bag.slots))


def _stack_instances(results: list[EmbeddingResult], slots: Sequence[int] | None) -> CaseInstances:
    stacks = {
        index: np.atleast_2d(result.embedding) for index, result in enumerate(results) if result.embedding is not None
    }
    counts = np.array(list(map(len, stacks.values())))
    source_indices = np.repeat(list(stacks), counts)
    return CaseInstances(
        embeddings=np.concatenate(list(stacks.values())),
        slots=np.zeros_like(source_indices) if slots is None else np.array(slots)[source_indices],
        source_indices=source_indices,
        frame_indices=concatenate_ranges(np.zeros_like(counts), counts),
    )
