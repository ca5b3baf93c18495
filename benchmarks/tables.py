"""The quality benchmark's datasets, each a directory with train.csv, test.csv and `label`.

    python benchmarks/tables.py DATASETS SUITE

writes three train/test splits of each of the seven public files in DATASETS, to SUITE/adult-0 and
so on. The other datasets have one split each, and are described in docs/benchmarks.md.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import measure

SPLIT_COUNT = 3


class Table(NamedTuple):
    used_for_tuning: bool
    categorical_columns: tuple[str, ...] = ()  # integer-coded categorical columns
    text_columns: tuple[str, ...] = ()  # passed to the tree models as word counts


TABLES = {
    "adult": Table(True),
    "letter": Table(True),
    "spambase": Table(True),
    "cells": Table(True),
    "reviews": Table(True, text_columns=("review",)),
    "movielens": Table(True, ("movieId", "userId")),
    "flights": Table(True, ("flight",)),
    "fashion": Table(True),
    "nba": Table(True, ("TEAM_ID", "PLAYER_ID")),
    "poker": Table(True, ("S1", "S2", "S3", "S4", "S5")),
    "bank": Table(False),
    "credit": Table(False, ("SEX", "EDUCATION", "MARRIAGE")),
    "magic": Table(False),
    "telco": Table(False),
    "diamonds": Table(False),
}
# Dataset name: file name, label column, pandas.read_csv options, identifier columns
SOURCE_FILES = {
    "adult": (
        "adult.data",
        "c14",
        {"header": None, "skipinitialspace": True, "na_values": "?"},
        [],
    ),
    "bank": ("bank-full.csv.gz", "y", {"sep": ";"}, []),
    "credit": (
        "default of credit card clients.csv",
        "default payment next month",
        {"header": 1},
        ["ID"],
    ),
    "letter": ("letter-recognition.data", "c0", {"header": None}, []),
    "magic": ("magic04.data", "c10", {"header": None}, []),
    "spambase": ("spambase.data", "c57", {"header": None}, []),
    "telco": ("Telco-Customer-Churn.csv", "Churn", {"na_values": " "}, ["customerID"]),
}


def list_split_directories(suite: Path, name: str) -> list[Path]:
    return (
        [suite / f"{name}-{index}" for index in range(SPLIT_COUNT)]
        if name in SOURCE_FILES
        else [suite / name]
    )


def generate_click_log(suite: Path) -> Path:
    directory = suite / "clicks"
    if not directory.exists():
        measure.generate_dataset(directory, "clicks", 2_000_000).rename(directory / "train.csv")
        measure.generate_dataset(directory, "clicks", 200_000, is_test=True).rename(
            directory / "test.csv"
        )
        (directory / "label").write_text("label")
    return directory


def write_splits(datasets: Path, suite: Path) -> None:
    import pandas as pd
    from sklearn.model_selection import train_test_split

    for name, (file_name, label, read_options, id_columns) in SOURCE_FILES.items():
        frame = pd.read_csv(datasets / file_name, **read_options).drop(columns=id_columns)
        frame = frame.add_prefix("c") if read_options.get("header", 0) is None else frame
        frame[label] = frame[label].astype(str).str.strip()
        for seed, directory in enumerate(list_split_directories(suite, name)):
            directory.mkdir(parents=True, exist_ok=True)
            parts = train_test_split(frame, test_size=0.2, random_state=seed, stratify=frame[label])
            for part, rows in zip(("train", "test"), parts, strict=True):
                rows.to_csv(directory / f"{part}.csv", index=False)
            (directory / "label").write_text(label)


if __name__ == "__main__":
    write_splits(*map(Path, sys.argv[1:]))
