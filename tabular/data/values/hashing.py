"""Hash strings, and assign hash buckets to words and out-of-vocabulary categories."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tabular.schema import Column

SIPHASH_KEY = "0123456789123456"  # pandas and TensorFlow both implement SipHash
# pandas applies the SplitMix64 finalizer to the SipHash. These are its steps, last first,
# as (xorshift bits, the multiplier that precedes the xorshift).
SPLITMIX_REVERSED_STEPS = ((31, 0x94D049BB133111EB), (27, 0xBF58476D1CE4E5B9), (30, 1))

# (pattern, replacement) pairs that RE2 applies in order, here and in the exported model.
UNICODE_TOKENIZER_RULES = (
    # In scripts without spaces, each character is a token.
    (r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}!?])", r" \1 "),
    # Libraries differ in how they lowercase a dotted I (U+0307) and a final sigma (U+03C2).
    (r"['\x{2019}\x{307}]", ""),
    (r"\x{3C2}", "\u03c3"),
    (r"[^\pL\pM\pN!?]+", " "),
)
# Equivalent on ASCII text. Arrow compiles a pattern on every call, which takes milliseconds for
# the Unicode classes.
ASCII_TOKENIZER_RULES = (("([!?])", r" \1 "), ("'", ""), ("[^a-z0-9!?]+", " "))
CHARACTERS_PER_WORD = 12  # a cell is truncated to max_words times this before tokenizing
WORD_PADDING = 0


def hash_text(values: np.ndarray) -> np.ndarray:
    """Return stable uint64 hashes, which represent strings until the vocabulary is known."""
    return pd.util.hash_array(values, hash_key=SIPHASH_KEY, categorize=False)


def compute_hash_buckets(hashes: np.ndarray, bucket_count: int | np.ndarray) -> np.ndarray:
    """Return the int32 buckets that `tf.strings.to_hash_bucket_strong` gives the same strings.

    `hashes` come from `hash_text`. Inverting pandas' finalizer recovers the plain SipHash.
    """
    for shift, multiplier in SPLITMIX_REVERSED_STEPS:
        hashes = hashes ^ (hashes >> np.uint64(shift)) ^ (hashes >> np.uint64(2 * shift))
        hashes *= np.uint64(pow(multiplier, -1, 2**64))
    return (hashes % np.asarray(bucket_count, np.uint64)).astype(np.int32)


def hash_categories(
    columns: Sequence[tuple[Column, pa.DictionaryArray]], row_count: int, null_tokens: pa.Array
) -> np.ndarray:
    """Return uint64 hashes of shape [row_count, len(columns)] for (column, cells) pairs."""
    hashes = np.empty((row_count, len(columns)), np.uint64)
    if not hashes.size:
        return hashes
    dictionaries = [
        apply_training_format(cells.dictionary, column, null_tokens) for column, cells in columns
    ]
    # One call hashes every column. Passing bytes rather than str shortens the time under the GIL.
    distinct_values = pa.concat_arrays(dictionaries).view(pa.binary())
    distinct_hashes = hash_text(distinct_values.to_numpy(zero_copy_only=False))
    start = 0
    for column_index, (_, cells) in enumerate(columns):
        hashes[:, column_index] = distinct_hashes[start:][cells.indices.to_numpy()]
        start += len(dictionaries[column_index])
    return hashes


def hash_words(cells: pa.DictionaryArray, max_words: int, null_tokens: pa.Array) -> np.ndarray:
    """Return the uint64 hashes of each cell's first words, of shape [len(cells), max_words].

    Shorter cells are padded with WORD_PADDING. A cell in `null_tokens` has no words.
    """
    text = pc.if_else(pc.is_in(cells.dictionary, null_tokens), "", cells.dictionary)
    word_lists = _tokenize_text(text, max_words * CHARACTERS_PER_WORD)
    words = word_lists.flatten().dictionary_encode()
    distinct_words = words.dictionary.to_numpy(zero_copy_only=False)
    word_hashes = np.where(distinct_words == "", np.uint64(WORD_PADDING), hash_text(distinct_words))

    list_indices = pc.list_parent_indices(word_lists).to_numpy()
    positions = np.arange(len(list_indices)) - word_lists.offsets.to_numpy()[list_indices]
    is_kept = positions < max_words
    kept_hashes = word_hashes[words.indices.to_numpy()[is_kept]]
    hashes = np.full((len(text), max_words), WORD_PADDING, np.uint64)
    hashes[list_indices[is_kept], positions[is_kept]] = kept_hashes
    return hashes[cells.indices.to_numpy()]


def _tokenize_text(text: pa.Array, max_characters: int) -> pa.ListArray:
    """Split the first `max_characters` of each cell into lowercase words."""
    is_ascii = not pc.string_is_ascii(text).false_count
    if not is_ascii:  # compose accents, which may be separate code points
        text = pa.array([unicodedata.normalize("NFC", cell) for cell in text.to_pylist()])
    text = pc.utf8_lower(pc.utf8_slice_codeunits(text, 0, max_characters))
    rules = ASCII_TOKENIZER_RULES if is_ascii else UNICODE_TOKENIZER_RULES
    for pattern, replacement in rules:
        text = pc.replace_substring_regex(text, pattern, replacement)
    return pc.split_pattern(pc.utf8_trim(text, " "), " ")


def build_integer_format_rules(column: Column) -> list[tuple[str, str]]:
    """Return (pattern, replacement) pairs that pad 7.0 or 007 to `column.zero_pad_width`."""
    width = column.zero_pad_width
    if not width:
        return []
    prepend_zeros = (r"^\+?(\d+)(\.0*)?$", "0" * width + r"\1")
    strip_excess_zeros = (rf"^0+(\d{{{width},}})$", r"\1")
    return [prepend_zeros, strip_excess_zeros]


def apply_training_format(values: pa.Array, column: Column, null_tokens: pa.Array) -> pa.Array:
    """Give `values` the case and zero padding of the training data, so that buckets match."""
    if not column.bucket_count:
        return values
    formatted = values
    if column.case:
        formatted = getattr(pc, f"ascii_{column.case}")(values)
    for pattern, replacement in build_integer_format_rules(column):
        formatted = pc.replace_substring_regex(formatted, pattern, replacement)
    return pc.if_else(pc.is_in(values, null_tokens), values, formatted)
