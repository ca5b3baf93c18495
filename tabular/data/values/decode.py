"""Decode a source's cells into numeric values and category hashes, for every command."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tabular.config import ReadOptions
from tabular.data.files import cell_types
from tabular.data.files.frames import ObjectColumns
from tabular.data.files.names import Header
from tabular.data.files.source import ParsedChunk, Source, select_columns
from tabular.data.files.table_source import MemorySource
from tabular.data.values import categories, dates, hashing, numbers
from tabular.data.values.column_parser import ChunkState, ColumnParser
from tabular.data.values.format_detection import FormatDetector
from tabular.data.values.parse_errors import ParseErrors
from tabular.data.values.request import ColumnRequestBuilder
from tabular.data.values.rows import DecodedRows
from tabular.errors import InputError, quote_text
from tabular.messages import Option
from tabular.schema import Column, Schema

MAX_BLOCK_CELLS = 1_500_000
MIN_BLOCK_ROWS = 256
MAX_SHARED_DECODERS = 4
MAX_WEIGHT = 1e30
TENSOR_TYPES = {pa.float32(), pa.float64(), pa.int64()}


@dataclass
class DecodedBlock:
    """The rows of one chunk that remain after dropping bad and unlabelled rows."""

    rows: DecodedRows
    string_arrays: list[pa.DictionaryArray]  # one for each of Decoder.string_columns
    parsed_chunk: ParsedChunk
    kept_indices: np.ndarray  # the index in parsed_chunk of each of `rows`
    parse_errors: dict[str, ParseErrors]  # by column name
    unlabelled_count: int
    skipped_count: int
    passthrough_arrays: list[pa.Array]  # every row of parsed_chunk, including dropped rows


@dataclass(frozen=True)
class ReadPlan:
    """Specifies which columns to decode from each source, and how."""

    schema: Schema
    options: ReadOptions
    has_labels: bool = True
    is_inferring_schema: bool = False  # column kinds are provisional: count parse errors only
    optional_columns: Collection[str] = ()  # may be absent or unparsable
    passthrough_columns: Sequence[str] = ()  # returned undecoded, in addition to the schema's
    keep_empty_rows: bool = False  # keep the rows in which every cell is empty
    outputs_per_row: int = 0  # values that the caller computes per row; reduces max_block_rows

    def get_decoder(self, source: Source) -> Decoder:
        """Return a decoder for `source`.

        No format is detected from new in-memory rows, so sources with one header share a decoder.
        """
        if source.file or self.is_inferring_schema:
            return Decoder(source, self)
        return self._get_shared_decoder(source.header, getattr(source, "json_key", None))

    @cached_property
    def _get_shared_decoder(self) -> Callable[[Header, str | None], Decoder]:
        @lru_cache(MAX_SHARED_DECODERS)
        def create_decoder(header: Header, json_key: str | None) -> Decoder:
            empty_columns = ObjectColumns(header.names, [[] for _ in header.names], json_key)
            return Decoder(MemorySource(empty_columns), self)

        return create_decoder

    @cached_property
    def max_block_rows(self) -> int:
        # Categorical columns count twice, because a hash is twice the size of a float32.
        categorical_count = len(self.schema.select_columns("categorical"))
        cells_per_row = self.schema.input_width + categorical_count + self.outputs_per_row
        return max(MAX_BLOCK_CELLS // cells_per_row, MIN_BLOCK_ROWS)


@lru_cache(maxsize=8)
def _build_null_token_array(na: tuple[str, ...], not_na: tuple[str, ...]) -> pa.Array:
    return pa.array(sorted(categories.build_null_tokens(na, not_na)))


class Decoder:
    """Decodes the chunks of `source` according to `plan`.

    A source index is a column's position in the header of `source`. A batch index is its
    position in a ParsedChunk, which holds only the requested columns.
    """

    def __init__(self, source: Source, plan: ReadPlan) -> None:
        schema = plan.schema
        self.source = source
        self.plan = plan
        self.options = plan.options.model_copy(update={"na": schema.na + plan.options.na})

        self.numeric_columns = schema.select_columns("numeric")
        self.date_columns = schema.select_columns("date")
        self.weight_columns: list[Column] = []
        self.string_columns = schema.select_columns("categorical", "text")
        self._tokenized_columns = schema.tokenized_columns
        if plan.has_labels:
            self.string_columns.append(schema.label)
            if schema.weight:
                self.weight_columns.append(Column(name=schema.weight, kind="numeric"))

        value_columns = self.numeric_columns + self.weight_columns + self.date_columns
        self._resolve_column_indices(
            [column.name for column in value_columns + self.string_columns]
        )
        self.offsets = np.array([column.offset for column in self.numeric_columns])
        self.sentinel_values = numbers.parse_numbers(pa.array(self.options.na, pa.string()), ".")

        self.format_detector = self._create_format_detector(value_columns)
        self._request_builder = self._create_request_builder()
        self._column_parser = ColumnParser(
            self.format_detector, plan.optional_columns, count_zero_padded=plan.is_inferring_schema
        )
        self._tensor_schema = pa.schema([])  # the last batch schema that to_tensor could convert
        self._get_parser = lru_cache(1)(self._create_parser)

    def _resolve_column_indices(self, names: list[str]) -> None:
        """Set the source and batch indices. Raise InputError if a required column is absent."""
        header = self.source.header
        passthrough_names = self.plan.passthrough_columns
        required_names = [name for name in names if name not in self.plan.optional_columns]
        header.require_columns([*required_names, *passthrough_names])
        self.source_index_by_name = {name: header.find_column_index(name) for name in names}
        self.passthrough_indices = [header.require_column_index(name) for name in passthrough_names]

        self._numeric_indices = self._get_source_indices(self.numeric_columns + self.weight_columns)
        self._string_indices = self._get_source_indices(self.date_columns + self.string_columns)
        self._string_indices += self.passthrough_indices
        requested_indices = dict.fromkeys(self._numeric_indices + self._string_indices)
        self.batch_index_by_source_index = {
            source_index: batch_index for batch_index, source_index in enumerate(requested_indices)
        }

    def _get_source_indices(self, columns: list[Column]) -> list[int]:
        """Return the source indices of those `columns` that the source has."""
        indices = (self.source_index_by_name[column.name] for column in columns)
        return [index for index in indices if index is not None]

    def _create_format_detector(self, columns: list[Column]) -> FormatDetector:
        column_by_index = {}
        for column in columns:
            source_index = self.source_index_by_name[column.name]
            if source_index is not None:
                column_by_index[source_index] = column
        return FormatDetector(
            self.source, column_by_index, self.options, is_training=self.plan.is_inferring_schema
        )

    def _create_request_builder(self) -> ColumnRequestBuilder:
        detector = self.format_detector
        needs_head = detector.uses_whole_source and any(
            self.source.get_column_type(self.source.header.names[index]) == pa.string()
            for index in detector.columns
        )
        head = self.source.read_head() if needs_head else None
        # Offsets and sentinel values must be applied before rounding to float32.
        needs_float64 = self.offsets.any() or np.isfinite(self.sentinel_values).any()
        return ColumnRequestBuilder(detector, head, pa.float64() if needs_float64 else pa.float32())

    def _create_parser(self, detected_separator_count: int) -> Callable[[Any], ParsedChunk]:
        """Create a chunk parser for the decimal separators detected so far.

        `detected_separator_count` is only the cache key: each detected separator lets a new
        parser convert one more column itself.
        """
        request = self._request_builder.build_request(
            self._numeric_indices, self._string_indices, self.plan.keep_empty_rows
        )
        return self.source.make_parser(request)

    def get_column_cells(self, column: Column, parsed_chunk: ParsedChunk) -> pa.Array:
        """Return the undecoded cells of `column`, or nulls if the source lacks it."""
        source_index = self.source_index_by_name[column.name]
        if source_index is None:
            return pa.nulls(parsed_chunk.batch.num_rows, pa.float64())
        return parsed_chunk.batch.column(self.batch_index_by_source_index[source_index])

    def parse_column_values(self, column: Column, parsed_chunk: ParsedChunk) -> np.ndarray:
        """Return float64 values or epoch seconds for `column`, with NaN for unparsable cells."""
        return self._parse_column(column, ChunkState(parsed_chunk))

    def decode_chunk(self, chunk: Any) -> DecodedBlock:
        """Parse and decode `chunk`, dropping unlabelled rows and applying `options.on_bad_row`."""
        parse_chunk = self._get_parser(len(self.format_detector.decimal_separators))
        parsed_chunk = parse_chunk(chunk)
        null_tokens = _build_null_token_array(self.options.na, self.plan.schema.not_na)
        state = ChunkState(parsed_chunk)
        if self.plan.has_labels:
            label_cells = self.get_column_cells(self.plan.schema.label, parsed_chunk)
            is_unlabelled = pc.is_in(categories.to_normalized_text(label_cells), null_tokens)
            state.unlabelled_mask = is_unlabelled.to_numpy(zero_copy_only=False)

        numeric_values = self._decode_numeric_values(state)
        if self.options.on_bad_row == "error":
            if state.parse_errors and not self.plan.is_inferring_schema:
                raise self._make_parse_error(state.parse_errors)
            state.bad_row_mask[:] = False  # the scan raises once the column kinds are final

        kept_indices = np.flatnonzero(~(state.bad_row_mask | state.unlabelled_mask))
        strings = [self.get_column_cells(column, parsed_chunk) for column in self.string_columns]
        if len(kept_indices) < state.row_count:
            numeric_values = numeric_values[kept_indices]
            strings = [
                cell_types.simplify_array_type(cells).take(kept_indices) for cells in strings
            ]
        string_arrays = [categories.to_dictionary_array(cells) for cells in strings]
        hashes = self._hash_strings(string_arrays, len(kept_indices), null_tokens)
        return DecodedBlock(
            rows=DecodedRows(numeric_values, hashes),
            string_arrays=string_arrays,
            parsed_chunk=parsed_chunk,
            kept_indices=kept_indices,
            parse_errors=state.parse_errors,
            unlabelled_count=int(state.unlabelled_mask.sum()),
            skipped_count=parsed_chunk.skipped_count + int(state.bad_row_mask.sum()),
            passthrough_arrays=[
                parsed_chunk.batch.column(self.batch_index_by_source_index[source_index])
                for source_index in self.passthrough_indices
            ],
        )

    def _make_parse_error(self, parse_errors: dict[str, ParseErrors]) -> InputError:
        problems = [
            parse_errors[column.name].to_problem(column)
            for column in self.format_detector.columns.values()
            if column.name in parse_errors
        ]
        return InputError.from_problems(problems)

    def _hash_strings(
        self, string_arrays: list[pa.DictionaryArray], row_count: int, null_tokens: pa.Array
    ) -> np.ndarray:
        """Return `DecodedRows.hashes`: categorical columns, words, then the label."""
        columns = list(zip(self.string_columns, string_arrays, strict=True))
        categorical = [(column, cells) for column, cells in columns if column.kind != "text"]
        hashes = hashing.hash_categories(categorical, row_count, null_tokens)
        if not self._tokenized_columns:
            return hashes
        cells_by_name = {column.name: cells for column, cells in columns}
        word_hashes = [
            hashing.hash_words(cells_by_name[column.name], column.max_words, null_tokens)
            for column in self._tokenized_columns
        ]
        feature_count = len(categorical) - 1 if self.plan.has_labels else len(categorical)
        return np.hstack([hashes[:, :feature_count], *word_hashes, hashes[:, feature_count:]])

    def _decode_numeric_values(self, state: ChunkState) -> np.ndarray:
        """Return `DecodedRows.numeric_values`: numeric columns, date parts, then the weight."""
        parts = [self._decode_numeric_columns(state)]
        for column in self.date_columns:
            seconds = self._parse_column(column, state)
            parts.append(np.column_stack(dates.compute_date_parts(seconds, column.offset)))
        parts += [self._decode_weights(column, state)[:, None] for column in self.weight_columns]
        values = np.hstack(parts) if len(parts) > 1 else parts[0]
        with np.errstate(over="ignore"):  # values beyond the float32 range become infinite
            return values.astype(np.float32, copy=False)

    def _decode_numeric_columns(self, state: ChunkState) -> np.ndarray:
        """Return the numeric columns minus their offsets, of shape [row_count, column_count]."""
        column_count = len(self.numeric_columns)
        if not column_count or not state.row_count:
            return np.empty((state.row_count, column_count), np.float32)
        batch = state.parsed_chunk.batch
        if self._can_convert_to_tensor(batch.schema):
            self._tensor_schema = batch.schema
            numeric_batch = select_columns(batch, range(column_count))
            values = numeric_batch.to_tensor(null_to_nan=True).to_numpy()
        else:
            values = np.array(
                [self._parse_column(column, state) for column in self.numeric_columns]
            )
            values = values.T.copy()
        if np.isfinite(self.sentinel_values).any():
            values = np.where(np.isin(values, self.sentinel_values), np.nan, values)
        return values - self.offsets if self.offsets.any() else values

    def _can_convert_to_tensor(self, batch_schema: pa.Schema) -> bool:
        """Return whether every numeric column is present and already has a numeric type."""
        if batch_schema.equals(self._tensor_schema):  # faster than listing the types
            return True
        column_count = len(self.numeric_columns)
        has_all_columns = len(self._numeric_indices) == column_count + len(self.weight_columns)
        return has_all_columns and TENSOR_TYPES.issuperset(batch_schema.types[:column_count])

    def _parse_column(self, column: Column, state: ChunkState) -> np.ndarray:
        cells = self.get_column_cells(column, state.parsed_chunk)
        source_index = self.source_index_by_name[column.name]
        return self._column_parser.parse_cells(column, source_index, cells, state)

    def _decode_weights(self, column: Column, state: ChunkState) -> np.ndarray:
        if self.source_index_by_name[column.name] is None:
            return np.ones(state.row_count)
        weights = self._parse_column(column, state)
        is_in_range = (weights >= 0) & (weights < MAX_WEIGHT)
        is_invalid = ~(is_in_range | state.unlabelled_mask)
        if is_invalid.any() and self.options.on_bad_row == "error":
            location = state.parsed_chunk.format_row_location(int(is_invalid.argmax()))
            raise InputError(
                f"{location}, column {quote_text(column.name)}: "
                "a weight must be a finite, non-negative number.",
                t"Fix the cell, or pass {Option('on_bad_row', 'skip')}.",
                column=column.name,
            )
        state.bad_row_mask[is_invalid] = True
        return weights
