"""The type and encoding of each column (Schema), and its training statistics (Profile)."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, PlainSerializer

from tabular.config import DateOrder, DecimalSeparator

ColumnKind = Literal["numeric", "categorical", "date", "text", "ignored"]
# "free text" occurs only in runs from before format version 3.
IgnoreReason = Literal["dropped", "identifier", "constant", "free text", "group", "unstable"]
LabelType = Literal["text", "bool", "int", "float"]
# An array takes a fifth of the memory of a list, which matters with thousands of columns.
FloatArray = Annotated[Sequence[float], AfterValidator(partial(array, "d")), PlainSerializer(list)]

DATE_PARTS = ("day", "day of year", "weekday", "hour")

# The integer codes of a categorical column: unseen, missing, the vocabulary, then hash buckets.
UNSEEN_CODE = 0
MISSING_CODE = 1
FIRST_VALUE_CODE = 2

MAX_COLUMNS = 20_000
MAX_CLASSES = 1_000


class Column(BaseModel, frozen=True):
    """The type of one column, and the parameters for parsing and encoding it."""

    name: str
    kind: ColumnKind
    reason: IgnoreReason | None = None  # why the model does not use it
    offset: float = 0.0  # subtracted before rounding to float32, to keep large values distinct

    # The format in the training data:
    unit: Literal["duration", "flag"] | None = None  # parsed to seconds, or to 0 and 1
    decimal: DecimalSeparator | None = None
    has_thousands_separator: bool = False
    date_order: DateOrder | None = None

    values: tuple[str, ...] = ()  # the vocabulary, or the label's classes
    aliases: dict[str, str] = {}  # maps a variant seen in training to its entry in `values`
    case_sensitive: bool = False
    max_words: int = 0  # the maximum number of words that are read from a cell
    bucket_count: int = 0  # hash buckets for words, or for out-of-vocabulary values

    # The format of hashed values in training. New values are converted to it before hashing.
    case: Literal["lower", "upper"] | None = None
    zero_pad_width: int = 0  # the digit count of zero-padded integers; 0 if not integers

    @property
    def first_bucket_code(self) -> int:
        """The code of the first hash bucket."""
        return FIRST_VALUE_CODE + len(self.values)

    def decode_value(self, code: int) -> str:
        return self.values[code - FIRST_VALUE_CODE]


class Schema(BaseModel, frozen=True):
    """The columns of a model, which determine the layout of parsed rows.

    The order is numeric columns, date parts and the weight; then categorical columns, words and
    the label.
    """

    columns: tuple[Column, ...]
    label: Column
    weight: str | None = None
    label_type: LabelType = "text"
    positive: str | None = None  # the positive class, if the user specified one
    na: tuple[str, ...] = ()
    not_na: tuple[str, ...] = ()
    header: tuple[str, ...] = ()  # all column names, in the order of the training file

    def select_columns(self, *kinds: ColumnKind) -> list[Column]:
        """Return the columns of `kinds`, grouped by kind in the order given."""
        return [column for kind in kinds for column in self.columns if column.kind == kind]

    @property
    def features(self) -> list[Column]:
        return self.select_columns("numeric", "date", "categorical", "text")

    @property
    def tokenized_columns(self) -> list[Column]:
        """The text columns and, during the scan, categorical columns that may be free text."""
        return [column for column in self.columns if column.max_words]

    @property
    def word_slots(self) -> list[tuple[str, int]]:
        """(column name, word index) for each position of the word input."""
        return [
            (column.name, word_index)
            for column in self.tokenized_columns
            for word_index in range(column.max_words)
        ]

    @property
    def numeric_slots(self) -> list[tuple[str, str]]:
        """(column name, date part or "") for each position of the numeric input."""
        slots = [(column.name, "") for column in self.select_columns("numeric")]
        for column in self.select_columns("date"):
            slots += [(column.name, part) for part in DATE_PARTS]
        return slots

    @property
    def feature_slices(self) -> dict[str, tuple[str, slice]]:
        """For each feature, the field of a Batch that holds it and its slice of that field."""
        names_by_field = {
            "numeric": [name for name, _ in self.numeric_slots],
            "codes": [column.name for column in self.select_columns("categorical")],
            "words": [name for name, _ in self.word_slots],
        }
        feature_slices: dict[str, tuple[str, slice]] = {}
        for field, names in names_by_field.items():
            for index, name in enumerate(names):
                start = feature_slices[name][1].start if name in feature_slices else index
                feature_slices[name] = field, slice(start, index + 1)
        return feature_slices

    @property
    def input_width(self) -> int:
        """The number of values in a row of the model's input, including the label."""
        word_count = sum(column.max_words for column in self.columns)
        return len(self.numeric_slots) + len(self.select_columns("categorical")) + word_count + 1

    @property
    def classes(self) -> tuple[str, ...]:
        return self.label.values

    @property
    def typed_classes(self) -> list[Any]:
        """The classes cast to `label_type`, so that predictions compare equal to labels."""
        return [cast_label(name, self.label_type) for name in self.classes]


def cast_label(name: str, label_type: LabelType) -> Any:
    if label_type == "bool":
        return name.lower() == "true"
    return {"text": str, "int": int, "float": float}[label_type](name)


class ColumnProfile(BaseModel):
    """Summary statistics of one column."""

    kind: ColumnKind
    reason: IgnoreReason | None = None
    missing: int | None = None  # the count of missing values; None if the column was not read
    distinct: int | None = None  # a lower bound for numeric and high-cardinality columns
    minimum: float | None = None
    maximum: float | None = None
    deciles: list[float] | None = None
    edges: FloatArray = array("d")  # the upper edges of bins; the last is the maximum
    shares: FloatArray = array("d")  # the fraction of values in each bin
    top: dict[str, int] | None = None  # the row counts of the most frequent categories
    rare: int | None = None  # the count of rows whose category is too rare for the vocabulary

    # Autocorrelation lengths in rows, of the value, of whether it exceeds the median, and of
    # whether it is missing:
    rows_of_one_value: int = 0
    rows_of_one_level: int = 0
    rows_of_one_gap: int = 0

    @property
    def has_one_value_per_bin(self) -> bool:
        return self.distinct == len(self.edges)


class Profile(BaseModel):
    """Summary statistics of a dataset."""

    rows: int
    labels: dict[str, int]  # the row count of each class
    columns: dict[str, ColumnProfile]
    # For each of the most frequent classes, its fraction of each consecutive segment of rows.
    label_shares_along_file: dict[str, list[float]]

    @property
    def label_fractions(self) -> list[float]:
        return [count / self.rows for count in self.labels.values()]
