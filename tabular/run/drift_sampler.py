"""Sample the rows that a model scores, to compare them with its training data."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from tabular.data.files.names import Header
from tabular.data.scan.describe import compute_bin_fractions
from tabular.data.scan.sketches import Reservoir
from tabular.data.values.decode import DecodedBlock
from tabular.data.values.encode import Batch
from tabular.findings import select_failures
from tabular.messages import Option
from tabular.metrics.accumulator import (
    PredictionBatch,
    get_confidence_scores,
    select_positive_class_index,
)
from tabular.run.predictor import Predictor
from tabular.schema import UNSEEN_CODE
from tabular.validation.drift import DriftDetector, DriftReport
from tabular.validation.histograms import compute_psi

MIN_SAMPLE_ROWS = 400
MAX_SAMPLE_ROWS = 20_000
MAX_SAMPLE_CELLS = 2_000_000

# Examples of unseen categories come from the first rows of a block, if enough of them are unseen.
MAX_UNSEEN_SEARCH_ROWS = 1_000
MIN_UNSEEN_FRACTION = 0.1
MAX_UNSEEN_EXAMPLES = 3

ScoredBlock = tuple[DecodedBlock, Batch, PredictionBatch]


def _list_leaking_features(predictor: Predictor) -> list[str]:
    """Return the features that the run's findings about label leakage name."""
    names = {
        name
        for finding in select_failures(predictor.state.result.findings, strict=True)
        if "leak" in finding.code
        for name in finding.evidence.get("columns") or ()
    }
    return [column.name for column in predictor.schema.features if column.name in names]


class DriftSampler:
    """Keeps a reservoir sample of scored rows, and measures its drift.

    Columns named in `may_change` are never reported as broken.
    """

    def __init__(self, predictor: Predictor, may_change: Iterable[str] = ()) -> None:
        schema = predictor.schema
        state = predictor.state
        header = Header(schema.header, "The training data")
        self._detector = DriftDetector(
            schema=schema,
            profile=predictor.profile,
            predict_probabilities=predictor.ensemble.predict_probabilities,
            importance=state.result.importance,
            time_column=state.split.column if state.split.is_temporal else None,
            exempt_columns=[
                header.resolve_column_name(name, Option("may_change")) for name in may_change
            ],
            leaking_columns=_list_leaking_features(predictor),
            has_temporal_split=state.split.is_temporal,
        )
        self.row_count = 0
        self._reference_distribution = state.details.predictions
        # The reference distribution is for the positive class of training, so ignore any override.
        self._positive_index = select_positive_class_index(
            predictor.profile.labels, predictor.ensemble.schema.positive
        )
        row_budget = MAX_SAMPLE_CELLS // schema.input_width
        self._reservoir = Reservoir(min(MAX_SAMPLE_ROWS, max(row_budget, MIN_SAMPLE_ROWS)))
        self._categorical_names = [column.name for column in schema.select_columns("categorical")]
        self._unseen_examples: dict[str, list[str]] = {}

    def add_block(self, block: DecodedBlock, batch: Batch, predictions: PredictionBatch) -> None:
        self.row_count += batch.row_count
        confidences = get_confidence_scores(predictions.probabilities, self._positive_index)
        self._reservoir.add_rows(*batch, confidences)
        self._collect_unseen_examples(block, batch)

    def _collect_unseen_examples(self, block: DecodedBlock, batch: Batch) -> None:
        is_unseen = batch.codes[:MAX_UNSEEN_SEARCH_ROWS] == UNSEEN_CODE
        has_many_unseen = is_unseen.sum(0) > MIN_UNSEEN_FRACTION * len(is_unseen)
        for column_index in np.flatnonzero(has_many_unseen):
            name = self._categorical_names[column_index]
            if name in self._unseen_examples:
                continue
            unseen_rows = np.flatnonzero(is_unseen[:, column_index])
            counts = Counter(block.string_arrays[column_index].take(unseen_rows).to_pylist())
            most_common = counts.most_common(MAX_UNSEEN_EXAMPLES)
            self._unseen_examples[name] = [value for value, _ in most_common]

    def compute_drift(self) -> tuple[DriftReport, dict[str, float]]:
        """Return the drift report, and the population stability index of the predictions.

        The index has the key "predictions", and is absent if training recorded no distribution.
        """
        if not self.row_count:
            return DriftReport(), {}
        _, *batch_arrays, confidences = self._reservoir.get_sample()
        sample = Batch(*batch_arrays).take(np.random.default_rng(0).permutation(len(confidences)))
        psi_by_output = {}
        if reference := self._reference_distribution:
            reference_fractions = np.array(reference["shares"])
            current_fractions = compute_bin_fractions(confidences, np.array(reference["deciles"]))
            row_counts = (reference["rows"], len(confidences))
            psi_by_output["predictions"] = compute_psi(
                reference_fractions, current_fractions, row_counts
            )
        report = self._detector.measure_drift(sample, self.row_count, self._unseen_examples)
        return report, psi_by_output
