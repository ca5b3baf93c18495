"""A row's prediction is independent of the other rows, the block size and the input format."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import QUICK_OPTIONS, Server, write_file

import tabular
from tabular.data.files import csv_source, frames, records, table_source


def make_frames(row_count, seed):
    """Return the same rows as typed values and as strings in German locale format."""
    rng = np.random.default_rng(seed)
    typed = pd.DataFrame(
        {
            "weight": rng.choice([1.25, 0.5, 2.125, 3.0, 1.875], row_count),
            "price": rng.choice([1250.0, 999.0, 3500.5, 2000.0], row_count),
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(rng.integers(60, size=row_count), "D"),
            "wait": pd.to_timedelta(rng.integers(400_000, size=row_count), "s"),
            "dose": pd.Categorical(rng.choice(np.float32([0.1, 0.7, 1.3]), row_count)),
            "member": rng.integers(2, size=row_count),
            "zip": rng.choice(["007", "012", "310"], row_count),
        }
    )
    signal = typed.weight + typed.price / 2e3 + typed.day.dt.month + typed.wait.dt.days / 2
    signal += typed.dose.astype(float) + typed.member + (typed.zip == "007")
    typed["label"] = signal + rng.logistic(size=row_count) > 7
    typed = typed.mask((rng.random(typed.shape) < 0.05) & (typed.columns != "label"))
    swap_separators = str.maketrans(".,", ",.")
    formatted = typed.astype(str).assign(
        weight=[f"{value:.3f}".translate(swap_separators) for value in typed.weight],
        price=[
            f"{value:,.1f}".removesuffix(".0").translate(swap_separators) for value in typed.price
        ],
        day=typed.day.dt.strftime("%d/%m/%Y"),
        dose=[str(np.float32(value)) for value in typed.dose],
        member=typed.member.map({0: "0", 1: "1"}),
    )
    return typed, formatted.mask(typed.isna())


@pytest.fixture(scope="module")
def trained_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_equivalence")
    path = write_file(directory / "a.csv", make_frames(1_500, 0)[1].to_csv(index=False, sep=";"))
    return tabular.train(path, "label", directory / "run", categorical="dose", **QUICK_OPTIONS)


@pytest.fixture(scope="module")
def predict_over_http(trained_model):
    def request_probabilities(frame):
        body = f'{{"instances": {frame.to_json(orient="records", date_format="iso")}}}'
        _, response = server.send_request(body.encode())
        return [prediction["probabilities"][1] for prediction in response["predictions"]]

    with Server(trained_model.model_dir) as server:
        yield request_probabilities


@pytest.mark.parametrize("repeat_index", range(2))
@pytest.mark.parametrize(
    ("block_bytes", "head_bytes", "chunk_bytes"),
    [
        (30, 150, 1),
        (30, 5_000, 300),
        (200, 150, 10**6),
        (200, 5_000, 1),
        (5_000, 150, 300),
        (5_000, 5_000, 10**6),
    ],
)
def test_probabilities_are_independent_of_input_format_and_batch(
    repeat_index,
    block_bytes,
    head_bytes,
    chunk_bytes,
    trained_model,
    predict_over_http,
    tmp_path,
    monkeypatch,
):
    seed = repeat_index + 2 * (block_bytes + head_bytes)
    rng = np.random.default_rng(seed)
    typed, formatted = make_frames(40, seed)

    def predict_probabilities(data):
        return trained_model.predict(data).probability_True.to_numpy()

    def predict_from_parquet(frame):
        frame.to_parquet("a.parquet")
        return predict_probabilities("a.parquet")

    expected = np.concatenate(
        [predict_probabilities(typed[index : index + 1]) for index in range(40)]
    )
    assert expected.std() > 0.1
    monkeypatch.setattr(csv_source, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(csv_source, "HEAD_BYTES", head_bytes)
    monkeypatch.setattr(records, "TAIL_BYTES", 1)
    monkeypatch.setattr(table_source, "CHUNK_BYTES", chunk_bytes)
    predictors = {
        "frame": predict_probabilities,
        "arrow": lambda frame: predict_probabilities(pa.table(frame)),
        "dicts": lambda frame: predict_probabilities(frame.to_dict("records")),
        "parquet": predict_from_parquet,
        "http": predict_over_http,
    }
    for size in (1, 2, int(rng.integers(3, 17)), int(rng.integers(17, 41))):
        indices = rng.permutation(40)[:size]
        mixed = typed.astype(object).mask(rng.random(typed.shape) < 0.5, formatted).iloc[indices]
        results = {
            f"{name}, typed": predictor(typed.iloc[indices])
            for name, predictor in predictors.items()
        }
        results |= {
            f"{name}, formatted": predictor(formatted.iloc[indices])
            for name, predictor in predictors.items()
        }
        results |= {f"{name}, mixed": predictors[name](mixed) for name in ("frame", "dicts")}
        for name, text in {
            "csv": typed.iloc[indices].to_csv(index=False),
            "german csv": formatted.iloc[indices].to_csv(index=False, sep=";"),
            "quoted csv": formatted.iloc[indices].to_csv(index=False),
        }.items():
            results[name] = predict_probabilities(write_file(tmp_path / "a.csv", text))
        for name, probabilities in results.items():
            assert np.allclose(probabilities, expected[indices], atol=1e-5), (name, size)


def test_small_table_fast_path_matches_general_arrow_conversion():
    typed, formatted = make_frames(2 * frames.MAX_SMALL_TABLE_ROWS, 1)
    extremes = {"half": np.float16(0.1), "single": np.float32(0.1), "small": np.int8(-3)}
    extremes |= {"large": 2**62 + 1, "unsigned": np.uint64(2**63 + 1), "zero": -0.0}
    frame = typed.assign(**extremes, nullable=typed.member.astype("Int64"))
    rows = formatted.fillna("").assign(integer=7, fraction=0.5).to_dict("records")
    for data in (frame, rows):
        for size in (1, frames.MAX_SMALL_TABLE_ROWS):
            assert frames.to_arrow_table(data[:size]).equals(frames.to_arrow_table(data)[:size])


def test_in_memory_rows_do_not_affect_format_detection_of_other_rows(trained_model):
    row = make_frames(1, 3)[1].iloc[0].to_dict() | {"price": "1.250", "day": "01/02/2024"}
    other_row = row | {"price": "0.5", "day": "01/13/2024"}
    batched = trained_model.predict([row, other_row])
    unbatched = pd.concat([trained_model.predict([row]), trained_model.predict([other_row])])
    assert np.allclose(batched.iloc[:, 1:], unbatched.iloc[:, 1:], atol=1e-6)
    canonical_rows = [
        row | {"price": 1250, "day": "2024-02-01"},
        row | {"price": 0.5, "day": "2024-01-13"},
    ]
    assert np.allclose(
        batched.iloc[:, 1:], trained_model.predict(canonical_rows).iloc[:, 1:], atol=1e-6
    )


def test_formats_detected_in_prediction_file_apply_to_all_blocks(
    trained_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(csv_source, "BLOCK_BYTES", 300)
    monkeypatch.setattr(csv_source, "HEAD_BYTES", 300)
    typed = make_frames(200, 5)[0].assign(weight=1.0, price=[2.0] * 99 + [1250.0] * 100 + [0.5])
    typed["day"] = pd.to_datetime(["2024-01-02"] * 199 + ["2024-01-13"])
    us_formatted = typed.assign(
        weight=1,
        price=[f"{value:,g}" for value in typed.price],
        day=typed.day.dt.strftime("%m/%d/%Y"),
    )
    expected = trained_model.predict(typed).probability_True
    actual = trained_model.predict(write_file(tmp_path / "a.csv", us_formatted)).probability_True
    assert np.allclose(expected, actual, atol=1e-6)


def test_binary_column_accepts_boolean_tokens(trained_model):
    typed = make_frames(50, 1)[0].dropna()
    for tokens in [(False, True), ("no", "YES"), ("f", "t")]:
        token_frame = typed.assign(member=typed.member.map(dict(enumerate(tokens))))
        pd.testing.assert_frame_equal(
            trained_model.predict(token_frame), trained_model.predict(typed)
        )
    for column, value in (("weight", True), ("price", pd.Timedelta(1, "s"))):
        with pytest.raises(tabular.InputError, match="is not a number"):
            trained_model.predict(typed.assign(**{column: value}))


def test_dict_rows_accept_mixed_key_case_and_time_types(trained_model):
    row = make_frames(1, 3)[0].iloc[0].to_dict() | {
        "day": "2024-01-28T10",
        "wait": pd.Timedelta(90, "m"),
    }
    variants = [
        {key.title(): value for key, value in row.items()},
        row | {"day": "2024-01-28T10:00Z"},
    ]
    variants += [row | {"day": np.datetime64("2024-01-28T10"), "wait": np.timedelta64(5400, "s")}]
    batched = trained_model.predict([row, *variants]).probability_True
    assert np.allclose(batched, trained_model.predict([row]).probability_True, atol=1e-6)
