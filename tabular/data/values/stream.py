"""Decode sources in one ordered pass, applying a function to each block in parallel."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from tabular.data.files import reader
from tabular.data.files.bundle import BundleChunk, bundle_sources
from tabular.data.files.source import Source
from tabular.data.values.decode import DecodedBlock, Decoder, ReadPlan
from tabular.data.values.encode import Batch, Encoder
from tabular.errors import InputError, find_closest_match, quote_text
from tabular.messages import Option
from tabular.util.parallel import map_in_parallel


class ReadResult(NamedTuple):
    """A decoded block and its origin."""

    decoded: DecodedBlock
    decoder: Decoder
    row_count_by_source: dict[int, int]  # kept rows, by index in the list of sources
    fraction_read: float


class _DecodeTask(NamedTuple):
    get_decoder: Callable[[], Decoder]
    source_chunk: reader.SourceChunk


def map_blocks[T](
    sources: list[Source],
    plan: ReadPlan,
    process_block: Callable[[ReadResult], T],
    max_block_rows: int = 0,
) -> Iterator[T]:
    """Decode `sources` in parallel, and yield `process_block` of each block, in order.

    A nonzero `max_block_rows` overrides that of `plan` and disables the bundling of small
    files, so that passes with different plans have the same block boundaries.
    """
    max_bundled_file_rows = 0 if max_block_rows else plan.max_block_rows
    first_source_indices, bundles = zip(
        *bundle_sources(sources, max_bundled_file_rows), strict=True
    )

    def run_task(task: _DecodeTask) -> list[T]:
        decoder = task.get_decoder()
        bundle_index, chunk, fraction_read = task.source_chunk
        if not isinstance(chunk, BundleChunk):
            source_index = first_source_indices[bundle_index]
            return [process_block(_decode_chunk(decoder, chunk, source_index, fraction_read))]
        result = _try_decode_bundle(decoder, chunk, fraction_read)
        if result is not None:
            return [process_block(result)]
        return [
            process_block(
                _decode_chunk(plan.get_decoder(sources[index]), block, index, fraction_read)
            )
            for index, block in zip(chunk.source_indices, chunk.blocks, strict=True)
        ]

    # Created eagerly, so that a missing column is an error even if there are no rows.
    first_decoder = plan.get_decoder(bundles[0])
    tasks = _iter_tasks(bundles, plan, max_block_rows or plan.max_block_rows, lambda: first_decoder)
    return chain.from_iterable(map_in_parallel(run_task, tasks))


def _iter_tasks(
    sources: Sequence[Source],
    plan: ReadPlan,
    max_block_rows: int,
    get_first_decoder: Callable[[], Decoder],
) -> Iterator[_DecodeTask]:
    """Yield a task for each chunk.

    Each further source's decoder is created on a worker thread, so the main thread keeps reading.
    """
    source_index = 0
    get_decoder = get_first_decoder
    for source_chunk in reader.iter_source_chunks(sources, max_block_rows):
        if source_chunk.source_index != source_index:
            source_index = source_chunk.source_index
            get_decoder = _memoize_with_lock(partial(plan.get_decoder, sources[source_index]))
        yield _DecodeTask(get_decoder, source_chunk)


def _memoize_with_lock[T](create_value: Callable[[], T]) -> Callable[[], T]:
    """Return a thread-safe getter that calls `create_value` on first use."""
    lock = threading.Lock()
    get_cached_value = cache(create_value)

    def get_value() -> T:
        with lock:
            return get_cached_value()

    return get_value


def _decode_chunk(
    decoder: Decoder, chunk: object, source_index: int, fraction_read: float
) -> ReadResult:
    decoded = decoder.decode_chunk(chunk)
    return ReadResult(decoded, decoder, {source_index: len(decoded.kept_indices)}, fraction_read)


def _try_decode_bundle(
    decoder: Decoder, chunk: BundleChunk, fraction_read: float
) -> ReadResult | None:
    """Decode the files of `chunk` as one block. Return None if their formats may differ."""
    try:
        decoded = decoder.decode_chunk(chunk)
    except InputError:
        return None
    has_errors = decoded.parse_errors or decoded.skipped_count
    if has_errors or decoder.format_detector.differs_from_training:
        return None
    boundaries = np.cumsum([0, *(block.line_count for block in chunk.blocks)])
    row_counts = np.diff(decoded.kept_indices.searchsorted(boundaries)).tolist()
    row_count_by_source = dict(zip(chunk.source_indices, row_counts, strict=True))
    return ReadResult(decoded, decoder, row_count_by_source, fraction_read)


def map_blocks_with_progress[T](
    title: str,
    sources: list[Source],
    plan: ReadPlan,
    process_block: Callable[[DecodedBlock], T],
    max_block_rows: int = 0,
) -> Iterator[T]:
    """Run `map_blocks` with a progress bar labelled `title`."""

    def process_and_count(result: ReadResult) -> tuple[T, int, float]:
        output = process_block(result.decoded)  # may drop rows, so they are counted afterwards
        return output, len(result.decoded.kept_indices), result.fraction_read

    outputs = map_blocks(sources, plan, process_and_count, max_block_rows)
    return reader.iter_with_progress(title, outputs)


def format_unseen_label_message(label: str, classes: tuple[str, ...]) -> str:
    """Return a clause that names `label` and the most similar of `classes`."""
    closest_class = find_closest_match(label, classes, cutoff=0) or classes[0]
    return (
        f"the label {quote_text(label)} was not in training; "
        f"the nearest known is {quote_text(closest_class)}"
    )


def encode_with_known_labels(decoded: DecodedBlock, encoder: Encoder, plan: ReadPlan) -> Batch:
    """Encode `decoded`, treating each row whose label was not in training as a bad row.

    Skipped rows are also removed from `decoded`, in place.
    """
    batch = encoder.encode_rows(decoded.rows, plan.has_labels)
    is_known = batch.labels >= 0
    if is_known.all():
        return batch
    if plan.options.on_bad_row == "error":
        raise _make_unseen_label_error(decoded, int(is_known.argmin()), plan)
    decoded.kept_indices = decoded.kept_indices[is_known]
    decoded.rows = decoded.rows.take(is_known)
    decoded.string_arrays = [cells.filter(is_known) for cells in decoded.string_arrays]
    decoded.skipped_count += int((~is_known).sum())
    return batch.take(is_known)


def _make_unseen_label_error(decoded: DecodedBlock, row_index: int, plan: ReadPlan) -> InputError:
    label = decoded.string_arrays[-1][row_index].as_py()
    column_name = plan.schema.label.name
    location = decoded.parsed_chunk.format_row_location(int(decoded.kept_indices[row_index]))
    cause = format_unseen_label_message(label, plan.schema.classes)
    return InputError(
        f"{location}, column {quote_text(column_name)}: {cause}.",
        t"Fix the cell, or pass {Option('on_bad_row', 'skip')}.",
        column=column_name,
        values=[label],
    )
