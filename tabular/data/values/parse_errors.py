"""Collect and report the cells that contradict a column's numeric or date kind."""

from pydantic import BaseModel

from tabular.errors import Problem, format_names, make_problem, quote_text
from tabular.messages import Option
from tabular.schema import Column

MAX_STORED_EXAMPLES = 50
MAX_REPORTED_EXAMPLES = 5
MAX_OPTION_VALUE_LENGTH = 80


class ParseErrors(BaseModel):
    """One column's unparsable cells, and its zero-padded cells such as 007."""

    unparsable_count: int = 0
    examples: list[str] = []  # distinct unparsable cells
    first_row_location: str = ""
    zero_padded_count: int = 0

    def merge_errors(self, other: ParseErrors) -> None:
        """Add the errors of `other`, which covers later rows, in place."""
        self.unparsable_count += other.unparsable_count
        self.examples = list(dict.fromkeys(self.examples + other.examples))[:MAX_STORED_EXAMPLES]
        self.first_row_location = self.first_row_location or other.first_row_location
        self.zero_padded_count += other.zero_padded_count

    def to_problem(self, column: Column, suggest_categorical: bool = False) -> Problem:
        """Return a Problem that reports the unparsable cells of `column`."""
        first_example, *other_examples = self.examples
        expected = "a date" if column.kind == "date" else "a number"
        cause = (
            f"{self.first_row_location}, column {quote_text(column.name)}: "
            f"{quote_text(first_example)} is not {expected}"
        )
        if other_examples:
            cause += f", nor is {format_names(other_examples, MAX_REPORTED_EXAMPLES)}"

        options = t"{Option('on_bad_row', 'skip')}"
        if _can_suggest_as_null_tokens(self.examples):
            options = t"{Option('na', tuple(self.examples))} or {options}"
        suggestions = [t"Fix the cell, or pass {options}."]
        if suggest_categorical:
            categorical = Option("categorical", column.name)
            suggestions.append(t"If the column holds codes, pass {categorical}.")
        return make_problem(f"{cause}.", *suggestions, column=column.name, values=self.examples)


def _can_suggest_as_null_tokens(cells: list[str]) -> bool:
    """Return whether `cells` are few and short enough to be typed as option values."""
    return len(cells) <= MAX_REPORTED_EXAMPLES and all(
        len(cell) <= MAX_OPTION_VALUE_LENGTH and cell.isprintable() for cell in cells
    )
