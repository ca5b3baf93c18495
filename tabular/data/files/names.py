"""Look up columns by name, ignoring letter case, extra whitespace and underscores."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from tabular.errors import InputError, find_closest_match, format_names, quote_text
from tabular.messages import Option, Text, join_messages

MAX_LISTED_MISSING_COLUMNS = 30


@lru_cache(maxsize=65_536)
def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


class _NameIndex(NamedTuple):
    names: list[str]  # unique
    renamed_duplicates: list[str]
    indices_by_normalized_name: dict[str, list[int]]


@lru_cache(maxsize=8)  # the files of a dataset usually have the same header
def _build_name_index(original_names: tuple[str, ...]) -> _NameIndex:
    """Index the names. Duplicates become `x.1`, `x.2` as in pandas, so that its frames match."""
    names = list(original_names)
    renamed_duplicates = []
    reserved_names = set(original_names)
    seen_names = set()
    for index, name in enumerate(original_names):
        if name in seen_names:
            candidates = (f"{name}.{suffix}" for suffix in count(1))
            new_name = next(
                candidate for candidate in candidates if candidate not in reserved_names
            )
            names[index] = new_name
            renamed_duplicates.append(new_name)
            reserved_names.add(new_name)
        seen_names.add(name)
    indices_by_normalized_name = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_normalized_name[normalize_name(name)].append(index)
    return _NameIndex(names, renamed_duplicates, indices_by_normalized_name)


class Header:
    """The column names of a source. `source_name` identifies the source in error messages."""

    def __init__(self, names: Sequence[str], source_name: str) -> None:
        name_index = _build_name_index(tuple(names))
        self.source_name = source_name
        self.names = name_index.names
        self.renamed_duplicates = name_index.renamed_duplicates
        self._indices_by_normalized_name = name_index.indices_by_normalized_name

    def find_column_index(self, name: str) -> int | None:
        """Return the index of the column `name`, or None. Raise InputError if it is ambiguous."""
        matches = self._indices_by_normalized_name.get(normalize_name(name), [])
        if len(matches) > 1:
            exact_matches = [index for index in matches if self.names[index] == name]
            matches = exact_matches or matches
        if len(matches) > 1:
            raise InputError(
                f"{self.source_name} has the column {quote_text(name)} twice, as columns "
                f"{matches[0] + 1} and {matches[1] + 1}.",
                "Rename or remove one.",
                column=name,
            )
        return matches[0] if matches else None

    def require_column_index(self, name: str, option: Text | Option = "") -> int:
        """Return the index of the column `name`, or raise InputError.

        `option` is the option that named the column, or a phrase of context. The error message
        shows it in parentheses.
        """
        index = self.find_column_index(name)
        if index is None:
            raise self._make_missing_columns_error([name], option)
        return index

    def require_columns(self, names: Iterable[str]) -> None:
        """Raise one InputError for all of the `names` that are missing."""
        missing_names = [name for name in names if self.find_column_index(name) is None]
        if missing_names:
            raise self._make_missing_columns_error(missing_names)

    def resolve_column_name(self, name: str, option: Text | Option) -> str:
        """Return `name` as the header writes it. For `option`, see `require_column_index`."""
        return self.names[self.require_column_index(name, option)]

    def _make_missing_columns_error(
        self, missing_names: list[str], option: Text | Option = ""
    ) -> InputError:
        name, *other_names = missing_names
        context = t" ({option})" if option else ""
        sentences: list[Text] = [t"{self.source_name} has no column {quote_text(name)}{context}."]
        if closest_name := find_closest_match(name, self.names):
            sentences.append(f"Did you mean {quote_text(closest_name)}?")
        else:
            sentences.append(f"It has {format_names(self.names)}.")
        if other_names:
            listed_names = format_names(other_names, MAX_LISTED_MISSING_COLUMNS)
            sentences.append(f"It also lacks {listed_names}.")

        suggestions = []
        if self.names[:1] == ["c0"]:
            sentences.append("No header was found, so the columns are numbered.")
            if not option:
                suggestions.append(
                    t"If they are in the training order, pass {Option('no_header', True)}."
                )
        elif len(self.names) == 1:
            suggestions.append(t"If the file has more than one column, pass {Option('delimiter')}.")
        return InputError(
            join_messages(" ", sentences), *suggestions, missing_columns=missing_names
        )
