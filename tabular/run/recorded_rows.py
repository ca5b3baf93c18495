"""The content of seen.npz. Its keys are "<field of RecordedRows>/<field of SeenRows>"."""

from typing import NamedTuple

import numpy as np

from tabular.data.scan.seen_rows import UNRECORDED_ROWS, SeenRows


class RecordedRows(NamedTuple):
    """The rows that the models of a run have seen, by their origin."""

    inherited: SeenRows = UNRECORDED_ROWS  # those of the warm-start model and its ancestors
    training: SeenRows = UNRECORDED_ROWS
    held_out: SeenRows = UNRECORDED_ROWS  # only a refitted model is trained on these

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> RecordedRows:
        return cls(*(SeenRows.from_arrays(arrays, name) for name in cls._fields))

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {}
        for name, seen_rows in self._asdict().items():
            arrays |= seen_rows.to_arrays(name)
        return arrays

    def get_seen_rows(self, step: int, is_refitted: bool) -> SeenRows:
        """Return the rows that the model of `step` was trained on."""
        if not step:
            return self.inherited
        seen_rows = self.training.merge_with(self.inherited)
        return seen_rows.merge_with(self.held_out) if is_refitted else seen_rows
