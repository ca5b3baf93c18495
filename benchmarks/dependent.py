"""Generators of datasets with dependent rows, and of datasets with independent rows.

Each dependent generator returns (training rows, test rows). The test rows come from the same
process, but from a later period or from other subjects.
"""

import numpy as np
import pandas as pd


def _build_frame(values, labels, **extra_columns):
    return (
        pd.DataFrame(values.round(3))
        .add_prefix("x")
        .assign(**extra_columns, label=labels.astype(int))
    )


def _generate_random_walks(rng, row_count, column_count, time_constant):
    """Return mean-reverting random walks whose autocorrelation decays over `time_constant` rows."""
    steps = pd.DataFrame(rng.normal(size=(row_count + 5 * time_constant, column_count)))
    walks = steps.ewm(alpha=1 / time_constant).mean().to_numpy()[5 * time_constant :]
    return walks / walks.std(0)


def generate_sensor_readings(rng, row_count=20_000):
    """Generate a time series whose label depends on a latent state and, weakly, on one feature."""
    values = _generate_random_walks(rng, 2 * row_count, 11, 30)
    frame = _build_frame(values[:, 1:], values[:, 0] + 0.4 * values[:, 1] > 0)
    return frame[:row_count], frame[row_count:]


def generate_visits(rng, person_count=3_000, has_key=True):
    """Generate 15 shuffled rows per person, with a `person` column if `has_key`."""

    def draw_visits(count, first_id):
        traits = rng.normal(size=(count, 8))
        person_indices = rng.permutation(np.arange(count).repeat(15))
        labels = 0.6 * traits[:, 0] + rng.logistic(size=count) > 0
        key_column = (
            {"person": [f"p{index + first_id}" for index in person_indices]} if has_key else {}
        )
        return _build_frame(
            traits[person_indices] + rng.normal(0, 0.05, (len(person_indices), 8)),
            labels[person_indices],
            **key_column,
        )

    return draw_visits(person_count, 0), draw_visits(3_000, person_count)


def generate_duplicates(rng, row_count=20_000, noise_std=0.0):
    """Generate random labels, with each positive training row occurring five times."""

    def draw_rows():
        return _build_frame(rng.normal(size=(row_count, 8)), rng.random(row_count) < 0.2)

    original = draw_rows()
    duplicates = pd.concat([original[original.label == 1]] * 4)
    duplicates.iloc[:, :8] += rng.normal(0, noise_std, (len(duplicates), 8)).round(3)
    return pd.concat([original, duplicates]).sample(frac=1, random_state=rng), draw_rows()


def generate_daily_rates(rng, row_count=30_000):
    """Generate shuffled rows whose positive rate varies by date."""
    day = rng.integers(400, size=2 * row_count)
    values = rng.normal(size=(2 * row_count, 5))
    logits = values[:, 0] + 1.5 * rng.normal(size=400)[day] + rng.logistic(size=2 * row_count)
    frame = _build_frame(
        values, logits > 0, date=pd.Timestamp("2023-01-01") + pd.to_timedelta(day, "D")
    )
    return frame[day < 200], frame[day >= 200]


DEPENDENT_GENERATORS = {
    "sensor readings in time order": generate_sensor_readings,
    "15 visits of each person": generate_visits,
    "the same, with no key": lambda rng: generate_visits(rng, has_key=False),
    "noise, positives copied five times": generate_duplicates,
    "the same, copied with noise": lambda rng: generate_duplicates(rng, noise_std=0.03),
    "a rate for each day, shuffled": generate_daily_rates,
}


def generate_independent_rows(rng):
    """Generate independent rows of random shape and order, with columns resembling split keys."""
    row_count = int(10 ** rng.uniform(2.3, 4.8))
    class_count = rng.choice([2, 2, 2, 3, 8])
    values = rng.normal(size=(row_count, rng.choice([1, 2, 4, 8, 30])))
    values[:, 1::2] += values[:, :1] * rng.uniform(0, 2)
    age = rng.integers(18, 90, row_count)
    shop = rng.integers(rng.choice([3, 40, 400]), size=row_count)
    logits = (
        np.tanh(values) @ rng.normal(size=(values.shape[1], class_count)) * rng.choice([0.5, 2])
    )
    logits += np.outer((age - 50) / 20, rng.normal(size=class_count))
    logits += rng.normal(0, 0.7, (400, class_count))[shop] + rng.gumbel(size=logits.shape)
    logits[:, 0] += rng.choice([0, 0, 4])
    frame = _build_frame(values, logits.argmax(1))
    optional_columns = {
        "age": age,
        "shop": [f"shop {shop_id}" for shop_id in shop],
        "id": np.arange(row_count),
        "customer_id": rng.integers(row_count // 3, size=row_count),
        "date": pd.Timestamp("2022-01-01")
        + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
        "born": pd.Timestamp("2024-01-01") - pd.to_timedelta(age * 365, "D"),
    }
    frame = frame.assign(
        **{name: column for name, column in optional_columns.items() if rng.random() < 0.5}
    )
    sort_keys = [[], ["label"], ["label"], ["x0"], [rng.choice(frame.columns)], ["label", "x0"]]
    return frame.sort_values(sort_keys[rng.integers(len(sort_keys))], kind="stable")
