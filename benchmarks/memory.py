"""Measure peak memory on extreme table shapes.

python benchmarks/memory.py DIRECTORY [SHAPE ...]
"""

import sys
from pathlib import Path

import measure


def write_dataset(shape, path):
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    row_count = {"long-text": 9_000, "classes": 200_000, "numbers": 3_000, "categories": 20_000}[
        shape
    ]
    signal = rng.normal(size=row_count)
    frame = pd.DataFrame(
        {"x": signal.round(4), "label": (signal + rng.logistic(size=row_count) > 0).astype(int)}
    )
    if shape == "long-text":
        frame["note"] = [f"note {index} " + "lorem ipsum " * 5_000 for index in range(row_count)]
    elif shape == "classes":
        frame["label"] = pd.qcut(signal + rng.normal(0, 0.1, row_count), 1_000, labels=False)
        frame["region"] = rng.integers(50, size=row_count).astype(str).astype(object) + "-north"
    elif shape == "numbers":
        values = rng.normal(size=(row_count, 19_000)) + np.outer(
            signal, np.arange(19_000) % 50 == 0
        )
        frame = frame.join(pd.DataFrame(values.round(3)).add_prefix("n"))
    else:
        categories = np.array([f"v{index}" for index in range(30)], object)[
            rng.integers(30, size=(row_count, 2_000))
        ]
        categories[:, :20] = np.where(
            signal[:, None] + rng.normal(size=(row_count, 20)) > 0, "high", "low"
        )
        frame = frame.join(pd.DataFrame(categories).add_prefix("k"))
    frame.to_csv(path, index=False)


SHAPES = {
    "long-text": "9,000 rows with a 60 KB text cell",
    "classes": "200,000 rows, 1,000 classes",
    "numbers": "3,000 rows, 19,000 numeric columns",
    "categories": "20,000 rows, 2,000 categorical columns",
}


def main(directory, shapes):
    directory.mkdir(parents=True, exist_ok=True)
    measure.print_header("peak GB (seconds)", "train", "evaluate", "predict", "training rows/s")
    for shape in shapes or SHAPES:
        path = directory / f"{shape}.csv"
        run_directory = directory / "run"
        if not path.exists():
            measure.run_timed(sys.executable, __file__, "--write", shape, path)
        slice_options = ["--by", "region"] if shape == "classes" else []
        runs = [
            measure.run_tabular(
                "train", path, "--label", "label", "--model-dir", run_directory, "--overwrite"
            ),
            measure.run_tabular("evaluate", run_directory, path, *slice_options),
            measure.run_tabular(
                "predict", run_directory, path, "--output", directory / "scores.parquet"
            ),
        ]
        cells = [f"{run.peak_gb:.2f} ({run.seconds:.0f})" for run in runs]
        measure.print_row(
            SHAPES[shape], *cells, f"{runs[0].result['training']['rows_per_second']:,.0f}"
        )


if __name__ == "__main__":
    if sys.argv[1] == "--write":
        write_dataset(*sys.argv[2:])
    else:
        main(Path(sys.argv[1]), sys.argv[2:])
