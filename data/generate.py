"""Generate a classification CSV of any size, sorted by label unless --shuffled is given.

    python data/generate.py sample data/sample.csv --rows 4000
    python data/generate.py sample data/test.csv --rows 1000 --seed 1 --shuffled
    python data/generate.py wide big.csv --rows 1700000      # 10 GB
    python data/generate.py tall tall.csv --rows 20000000
    python data/generate.py clicks clicks.csv --rows 2000000

All seeds sample the same distribution, so a different --seed generates a test set.
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

Rng = np.random.Generator
Chunk = tuple[pa.Table, np.ndarray]  # the rows, and the mask of the positive rows

DISTRIBUTION_SEED = 20_240_101
CHUNK_ROW_COUNT = 10_000


def draw_labels(rng: Rng, logits: np.ndarray) -> np.ndarray:
    return logits + rng.logistic(size=len(logits)) > 0


def generate_churn_chunk(rng: Rng, row_count: int) -> Chunk:
    """Generate customer churn rows with mixed column types and missing values."""
    plan = rng.choice(["basic", "plus", "premium"], row_count, p=[0.5, 0.3, 0.2])
    region = rng.choice(["north", "south", "east", "west", "islands"], row_count)
    months = rng.integers(1, 73, row_count)
    calls = rng.poisson(1.5, row_count)
    age = rng.integers(18, 85, row_count)
    bill = rng.lognormal(3.4 + np.where(plan == "basic", 0.0, 0.5), 0.35).round(2)
    autopay = rng.random(row_count) < 0.45
    logits = 1.0 - 0.05 * months + np.where(plan == "basic", 0.9 * calls, 0.0)
    logits += np.where(bill > 60, 1.8, 0.0)
    logits += (
        np.where(age < 28, 1.2, 0.0)
        + np.where(region == "islands", 0.8, 0.0)
        - np.where(autopay, 1.6, 0.0)
    )
    churned = draw_labels(rng, logits)
    columns = {
        "age": pa.array(age, mask=rng.random(row_count) < 0.06),
        "plan": plan,
        "region": pa.array(region, mask=rng.random(row_count) < 0.03),
        "months_active": months,
        "monthly_bill": pa.array(bill, mask=rng.random(row_count) < 0.02),
        "support_calls": calls,
        "autopay": np.where(autopay, "yes", "no"),
        "churned": np.where(churned, "yes", "no"),
    }
    return pa.table(columns), churned


def generate_wide_chunk(rng: Rng, row_count: int) -> Chunk:
    """Generate 799 floats; 90 are informative: 40 linear, 20 thresholded, 30 in products."""
    column_count = 799
    distribution_rng = np.random.default_rng(DISTRIBUTION_SEED)
    informative_indices = distribution_rng.permutation(column_count)[:90]
    weights = distribution_rng.choice([-1, 1], 75) * distribution_rng.uniform(0.5, 1.5, 75)
    thresholds = distribution_rng.normal(0, 0.7, (20, 1))
    is_skewed = distribution_rng.random(column_count) < 0.25
    scales = 10 ** distribution_rng.uniform(-1, 1, (column_count, 1))

    values = rng.standard_normal((column_count, row_count))
    signal = values[informative_indices]
    terms = [
        0.27 * signal[:40],
        0.28 * np.sign(signal[40:60] - thresholds) - 0.28 * np.tanh(-0.85 * thresholds),
        0.33 * signal[60:75] * signal[75:90],
    ]
    is_positive = draw_labels(rng, weights @ np.vstack(terms))
    values[is_skewed] = np.exp(values[is_skewed])
    columns = {f"x{index}": column for index, column in enumerate((values * scales).round(4))}
    return pa.table({**columns, "label": is_positive.astype(np.int8)}), is_positive


def generate_tall_chunk(rng: Rng, row_count: int) -> Chunk:
    """Generate 39 mixed columns, including two categoricals with a cardinality of a million."""
    values = rng.standard_normal((27, row_count))
    logits = 0.5 * values[:6].sum(0) + values[6] * values[7] + np.sign(values[8] - 0.5) * 0.6
    columns = {
        f"x{index}": pa.array(
            column.round(3), mask=rng.random(row_count) < (0.1 if index % 5 == 0 else 0.0)
        )
        for index, column in enumerate(values)
    }
    for index, cardinality in enumerate([2, 3, 5, 8, 12, 30, 60, 200, 1000, 20_000, 10**6, 10**6]):
        codes = (cardinality * rng.random(row_count) ** 3).astype(np.int64)  # skewed toward 0
        if index % 2 == 0:
            logits += 0.5 * np.sin(codes * (1.7 + index) + index)
        text = pc.cast(pa.array(codes), pa.string())
        columns[f"k{index}"] = pc.binary_join_element_wise("v", text, "")
    is_positive = draw_labels(rng, logits)
    return pa.table({**columns, "label": is_positive.astype(np.int8)}), is_positive


def generate_click_chunk(rng: Rng, row_count: int) -> Chunk:
    """Generate a click log: 13 counts, and 26 long-tailed keys of cardinality 3 to 10 million."""
    counts = np.floor(rng.lognormal(np.linspace(0, 4, 13)[:, None], 1.2, (13, row_count)))
    log_counts = np.log1p(counts) - np.linspace(0.6, 4, 13)[:, None]
    logits = -1.5 + 0.2 * (
        log_counts[0] - log_counts[4] + np.abs(log_counts[8]) + log_counts[2] * log_counts[6]
    )
    columns = {
        f"n{index}": pa.array(
            column.astype(np.int64), mask=rng.random(row_count) < (0.2 if index % 3 == 0 else 0.0)
        )
        for index, column in enumerate(counts)
    }
    latent_factors = []
    for index, cardinality in enumerate(np.geomspace(3, 1e7, 26)):
        ranks = (
            (cardinality**0.1 - 1) * rng.random(row_count) + 1
        ) ** 10  # Zipf's law, with exponent 0.9
        keys = (ranks.astype(np.int64) * 2_654_435_761 + index * 40_503) % 2**32
        if index % 3 != 1:
            logits += 0.45 * np.sin(keys * 0.7)
        latent_factors.append(np.sin(keys * 1.3))
        columns[f"k{index}"] = pa.array([f"{key:08x}" for key in keys.tolist()])
    logits += 0.6 * (latent_factors[3] * latent_factors[9] + latent_factors[6] * latent_factors[12])
    is_positive = draw_labels(rng, logits)
    return pa.table({**columns, "label": is_positive.astype(np.int8)}), is_positive


CHUNK_GENERATORS: dict[str, Callable[[Rng, int], Chunk]] = {
    "sample": generate_churn_chunk,
    "wide": generate_wide_chunk,
    "tall": generate_tall_chunk,
    "clicks": generate_click_chunk,
}


def write_dataset(
    shape: str, path: Path, row_count: int, seed: int = 0, sort_by_label: bool = True
) -> None:
    rng = np.random.default_rng(seed)
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    with path.open("wb") as output, tempfile.TemporaryFile(dir=path.parent) as positives_file:
        for start in range(0, row_count, CHUNK_ROW_COUNT):
            table, is_positive = CHUNK_GENERATORS[shape](
                rng, min(CHUNK_ROW_COUNT, row_count - start)
            )
            if start == 0:
                output.write(",".join(table.column_names).encode() + b"\n")
            is_deferred = is_positive if sort_by_label else np.zeros_like(is_positive)
            pyarrow.csv.write_csv(table.filter(~is_deferred), output, options)
            pyarrow.csv.write_csv(table.filter(is_deferred), positives_file, options)
        positives_file.seek(0)
        shutil.copyfileobj(positives_file, output)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", choices=CHUNK_GENERATORS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--rows", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shuffled", action="store_true", help="leave the rows in random order")
    args = parser.parse_args()
    write_dataset(args.shape, args.path, args.rows, args.seed, not args.shuffled)
