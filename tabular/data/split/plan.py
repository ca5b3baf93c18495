"""The strategy and parameters of a train/validation split."""

from typing import Literal

from pydantic import BaseModel

from tabular.errors import quote_text
from tabular.schema import IgnoreReason

# The values are stored, and appear in JSON output.
SplitStrategy = Literal[
    "position",  # at random by row index, regardless of the content
    "random",  # at random, stratified by class
    "group",  # whole groups of `column`
    "twins",  # whole clusters of near-duplicates
    "originals",  # rows that are not interpolated between others
    "time",  # the latest rows by `column`
    "last",  # the last rows in file order
]


class SplitDoubt(BaseModel, frozen=True):
    """A dependence that the split ignores, because new rows may well share it."""

    strategy: SplitStrategy
    column: str | None
    evidence: str
    chosen_auc: float  # the probe's AUC under the chosen split
    auc: float  # and under `strategy`


class SplitPlan(BaseModel, frozen=True):
    """How the validation rows are selected."""

    strategy: SplitStrategy = "random"
    column: str | None = None  # the group or time column
    fraction: float = 0.0  # the target fraction of validation rows
    seed: int = 0
    groups_duplicates: bool = False  # whether exact duplicates get the same role
    radius: float = 0.0  # the distance within which two rows are near-duplicates
    design_effect: float = 1.0  # the number of rows that is equivalent to one independent row
    evidence: str = ""  # set only if the dependence between rows was detected, not declared
    keeps_column: bool = False  # whether the group column stays a feature
    unstable_column: str | None = None  # not a feature, since it misleads on later rows
    period_count: int = 1  # a temporal split holds out this many periods of the later half
    period_deviations: dict[str, float] = {}  # each metric's standard deviation between periods
    doubts: tuple[SplitDoubt, ...] = ()

    @property
    def is_random(self) -> bool:
        return self.strategy in ("position", "random")

    @property
    def is_temporal(self) -> bool:
        return self.strategy in ("time", "last")

    @property
    def excluded_columns(self) -> dict[str, IgnoreReason]:
        """The columns that would not generalize to the validation rows, with their reasons."""
        if self.strategy == "group" and self.column and not self.keeps_column:
            return {self.column: "group"}
        return {self.unstable_column: "unstable"} if self.unstable_column else {}

    @property
    def validation_description(self) -> str:
        """A noun phrase for the validation rows, to follow "the" in a message."""
        if self.period_count > 1:
            order = f"by {quote_text(self.column)}" if self.column else "in file order"
            return f"rows of {self.period_count} recent periods {order}"
        return {
            "originals": "rows that are not interpolated",
            "group": f"rows of unseen {quote_text(self.column or '')} groups",
            "twins": "rows with no near-duplicate in the training set",
            "time": f"latest rows by {quote_text(self.column or '')}",
            "last": "last rows",
        }.get(self.strategy, "held-out rows")
