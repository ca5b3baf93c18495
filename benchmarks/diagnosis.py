"""Inject faults into generated data and count the detections; then count false positives.

    python benchmarks/diagnosis.py [DATASETS]

DATASETS is a directory that contains agaricus-lepiota.data, which is separable without leakage.
"""

import multiprocessing
import sys
import tempfile
from collections import Counter
from itertools import chain
from pathlib import Path

import dependent
import measure
import numpy as np
import pandas as pd

import tabular
from tabular.util import progress


def generate_table(rng, row_count=None, class_count=None, noise=1.0, positive_rate=None):
    """Generate a table with random shape, feature scales, class count and missing values."""
    row_count = row_count or int(10 ** rng.uniform(3.3, 4.3))
    class_count = class_count or rng.choice([2, 2, 3, 5])
    features = rng.normal(size=(row_count, rng.integers(4, 30)))
    frame = pd.DataFrame(
        (features * 10 ** rng.uniform(-1, 3, features.shape[1])).round(3)
    ).add_prefix("x")
    logits = features[:, :4] @ rng.normal(size=(4, class_count)) * 1.5
    for index in range(rng.integers(1, 5)):
        codes = rng.integers(rng.integers(2, 12), size=row_count)
        logits += rng.normal(0, 0.5, (12, class_count))[codes]
        frame[f"k{index}"] = pd.Series(codes).map("v{}".format).mask(rng.random(row_count) < 0.05)
    logits += noise * rng.gumbel(size=logits.shape)
    score = logits[:, 1] - logits[:, 0]
    labels = score > np.quantile(score, 1 - positive_rate) if positive_rate else logits.argmax(1)
    return frame.assign(label=pd.Series(labels).map("class {}".format))


def sort_by_label(frame):
    return frame.sort_values("label", kind="stable")


def arrange_in_label_runs(frame, rng):
    frame = sort_by_label(frame)
    run_ids = np.arange(len(frame)) // rng.integers(30, 150)
    return frame.iloc[np.argsort(rng.random(run_ids[-1] + 1)[run_ids], kind="stable")]


def get_majority_class_mask(frame):
    return (frame.label == frame.label.mode()[0]).to_numpy()


def add_noise(values, rng):
    return values + rng.random(len(values))


def sample_rows(frame, rng):
    return frame.sample(frac=rng.uniform(0.1, 0.4), random_state=rng)


def add_date_difference_leak(frame, rng):
    arrival = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(700, size=len(frame)), "D")
    days = 10 * pd.factorize(frame.label)[0] + rng.integers(9, size=len(frame))
    return frame.assign(arrival=arrival, status=arrival + pd.to_timedelta(days, "D"))


def add_two_column_leak(frame, rng):
    due = rng.normal(size=len(frame))
    return frame.assign(bad=due, paid=due + 0.4 * pd.factorize(frame.label)[0])


# Fault name: (expected finding code, expected substring of its evidence, injector).
# An injector maps (frame, rng) to data or to (data, options).
# The names here and in HEALTHY_GENERATORS seed the RNG, so renaming one changes its data.
DATA_FAULTS = {
    "sorted": ("label_order", "sorted", lambda frame, rng: sort_by_label(frame)),
    "long runs": ("label_order", "runs", arrange_in_label_runs),
    "drift": (
        "label_order",
        "drift",
        lambda frame, rng: frame.iloc[
            add_noise(
                np.where(get_majority_class_mask(frame), rng.uniform(0.1, 0.3), 0.0), rng
            ).argsort()
        ],
    ),
    "one class a file": (
        "label_order",
        "per_file",
        lambda frame, rng: [group for _, group in frame.groupby("label")],
    ),
    "one class": (
        "label_single_class",
        "",
        lambda frame, rng: frame[get_majority_class_mask(frame)],
    ),
    "continuous label": (
        "label_continuous",
        "",
        lambda frame, rng: frame.assign(label=frame.x0 + 0.5),
    ),
    "imbalance": (
        "label_imbalance",
        "",
        lambda frame, rng: frame[get_majority_class_mask(frame) | (rng.random(len(frame)) < 0.03)],
    ),
    "rare class": (
        "label_rare_class",
        "odd",
        lambda frame, rng: frame.assign(label=frame.label.mask(frame.index < 3, "odd")),
    ),
    "missing labels": (
        "label_missing",
        "",
        lambda frame, rng: frame.assign(label=frame.label.mask(frame.index % 40 == 0)),
    ),
    "class only in evaluation": (
        "label_mismatch",
        "unseen",
        lambda frame, rng: (frame, {"eval_data": frame[:99].assign(label="new")}),
    ),
    "leak by category": (
        "label_leakage",
        "category",
        lambda frame, rng: frame.assign(bad=frame.label.mask(rng.random(len(frame)) < 0.01, "x")),
    ),
    "leak by threshold": (
        "label_leakage",
        "threshold",
        lambda frame, rng: frame.assign(bad=add_noise(pd.factorize(frame.label)[0], rng)),
    ),
    "leak by missingness": (
        "label_leakage",
        "missingness",
        lambda frame, rng: frame.assign(
            bad=(frame.x0 + frame.x1).mask(get_majority_class_mask(frame))
        ),
    ),
    "row counter": (
        "id_column",
        "bad",
        lambda frame, rng: sort_by_label(frame).assign(
            bad=np.arange(len(frame)) + rng.integers(9999)
        ),
    ),
    "text identifier": (
        "id_column",
        "bad",
        lambda frame, rng: frame.assign(
            bad=[f"u{n:x}" for n in rng.integers(2**40, size=len(frame))]
        ),
    ),
    "constant column": (
        "constant_column",
        "bad",
        lambda frame, rng: frame.assign(bad=rng.choice(["7", "same"])),
    ),
    "mostly missing": (
        "mostly_missing",
        "x1",
        lambda frame, rng: frame.assign(x1=frame.x1.where(rng.random(len(frame)) < 0.04)),
    ),
    "duplicate column": (
        "duplicate_column",
        "bad",
        lambda frame, rng: frame.assign(bad=frame[rng.choice(["x2", "k0"])]),
    ),
    "extreme values": (
        "extreme_values",
        "x3",
        lambda frame, rng: frame.assign(x3=frame.x3.mask(frame.index == 50, 99_999_999)),
    ),
    "duplicate rows": (
        "duplicate_rows",
        "",
        lambda frame, rng: pd.concat([frame, sample_rows(frame, rng)]),
    ),
    "conflicting labels": (
        "conflicting_labels",
        "",
        lambda frame, rng: pd.concat([frame, sample_rows(frame, rng).assign(label=frame.label[0])]),
    ),
    "repeated subjects": (
        "rows_dependent",
        "group",
        lambda frame, rng: dependent.generate_visits(rng, int(rng.integers(40, 900)))[0],
    ),
    "near twins": (
        "rows_dependent",
        "twins",
        lambda frame, rng: dependent.generate_visits(
            rng, int(rng.integers(40, 900)), has_key=False
        )[0],
    ),
    "neighbours in time": (
        "rows_dependent",
        "last",
        lambda frame, rng: dependent.generate_sensor_readings(rng, len(frame))[0],
    ),
    "a rate for each day": (
        "rows_dependent",
        "time",
        lambda frame, rng: dependent.generate_daily_rates(rng, len(frame))[0],
    ),
    "leak between two dates": ("label_leakage", "minus", add_date_difference_leak),
    "shared evaluation rows": (
        "eval_overlap",
        "",
        lambda frame, rng: (frame[300:], {"eval_data": frame[:400]}),
    ),
}
COLLAPSE_OPTIONS = {"input": "text", "shuffle_buffer": 50, "batch_size": 32, "force": True}
RUN_FAULTS = {
    "collapse": ("loss_collapse", "", lambda frame, rng: (sort_by_label(frame), COLLAPSE_OPTIONS)),
    "not finite": (
        "loss_not_finite",
        "",
        lambda frame, rng: (frame, {"optimizer": "sgd", "learning_rate": 1e9}),
    ),
    "divergence": ("loss_diverged", "", lambda frame, rng: (frame, {"learning_rate": 20})),
    "labels of other rows": (
        "no_better_than_baseline",
        "",
        lambda frame, rng: frame.assign(label=rng.permutation(frame.label)),
    ),
    "constant predictions": (
        "constant_predictions",
        "",
        lambda frame, rng: (frame, {"optimizer": "ftrl", "l1": 100}),
    ),
    "overfitting": (
        "overfitting",
        "",
        lambda frame, rng: (
            frame[:300],
            {"eval_data": frame[300:], "max_steps": 1000, "eval_every": 1000, "dropout": 0},
        ),
    ),
    "leak in two columns": ("label_leakage", "bad", add_two_column_leak),
    "part of the data": ("partial_data", "", lambda frame, rng: (frame, {"epochs": 0.3})),
}
# Dataset name: (run count, generator).
HEALTHY_GENERATORS = {
    "ordinary": (16, generate_table),
    "weak signal": (5, lambda rng: generate_table(rng, noise=8)),
    "separable": (
        6,
        lambda rng: generate_table(rng, noise=0).assign(label=lambda frame: frame.x0 > 0),
    ),
    "sorted, default input": (4, lambda rng: sort_by_label(generate_table(rng))),
    "0.1% positives": (
        6,
        lambda rng: generate_table(
            rng, int(rng.choice([10_000, 30_000, 60_000])), 2, positive_rate=0.001
        ),
    ),
    "tiny": (12, lambda rng: generate_table(rng, int(rng.integers(15, 200)), 2)),
    "many classes": (5, lambda rng: generate_table(rng, 6_000, int(rng.integers(20, 200)))),
}


def collect_findings(data, should_train, label="label", **options):
    """Return the findings of `train` if `should_train`, otherwise those of `check`."""
    progress.logger.disabled = True
    with tempfile.TemporaryDirectory() as directory:
        if not isinstance(data, Path):
            for index, frame in enumerate(data if isinstance(data, list) else [data]):
                frame.to_csv(Path(directory, f"{index}.csv"), index=False)
            data = Path(directory, "*.csv")
        try:
            if should_train:
                return tabular.train(data, label, Path(directory, "run"), **options).findings
            return tabular.check(data, label, **options).findings
        except tabular.CheckFailed as error:
            return error.findings


def is_fault_detected(fault_name, seed):
    expected_code, expected_evidence, inject_fault = (DATA_FAULTS | RUN_FAULTS)[fault_name]
    rng = np.random.default_rng([seed, *fault_name.encode()])
    injected = inject_fault(generate_table(rng), rng)
    data, options = injected if isinstance(injected, tuple) else (injected, {})
    reported = [
        finding
        for finding in collect_findings(data, fault_name in RUN_FAULTS, **options)
        if finding.is_notable
    ]
    return any(
        finding.code == expected_code and expected_evidence in str(finding.evidence)
        for finding in reported
    )


def collect_false_positives(dataset, seed):
    """Return the codes of the failures and of the warnings from training on healthy `dataset`."""
    if isinstance(dataset, Path):
        findings = collect_findings(dataset, should_train=True, label="c0")
    else:
        findings = collect_findings(
            HEALTHY_GENERATORS[dataset][1](np.random.default_rng([seed, *dataset.encode()])),
            should_train=True,
        )
    return [
        [finding.code for finding in findings if finding.status == status]
        for status in ("fail", "warn")
    ]


def main(dataset_directories):
    with multiprocessing.get_context("spawn").Pool() as pool:
        measure.print_header("fault", "detected", "cases")
        all_detections = []
        for name in DATA_FAULTS | RUN_FAULTS:
            detections = pool.starmap(
                is_fault_detected,
                [(name, seed) for seed in range(4 if name in RUN_FAULTS else 10)],
            )
            measure.print_row(name, sum(detections), len(detections))
            all_detections += detections
        measure.print_row(
            f"all {len(DATA_FAULTS | RUN_FAULTS)} kinds", sum(all_detections), len(all_detections)
        )

        measure.print_header("healthy", "runs", "failures", "warnings")
        run_counts = {name: run_count for name, (run_count, _) in HEALTHY_GENERATORS.items()}
        for name, run_count in (
            run_counts
            | {Path(directory, "agaricus-lepiota.data"): 1 for directory in dataset_directories}
        ).items():
            results = pool.starmap(
                collect_false_positives, [(name, seed) for seed in range(run_count)], 1
            )
            counts = [Counter(chain.from_iterable(codes)) for codes in zip(*results, strict=True)]
            measure.print_row(
                Path(name).name, run_count, *(dict(code_counts) or 0 for code_counts in counts)
            )


if __name__ == "__main__":
    main(sys.argv[1:])
