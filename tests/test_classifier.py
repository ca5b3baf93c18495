"""The scikit-learn estimator. benchmarks/sklearn_checks.py runs scikit-learn's own checks."""

import doctest
import pickle

import numpy as np
import polars as pl
import pytest
from helpers import QUICK_OPTIONS, make_frame
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tabular
from tabular.api import classifier

FRAME = make_frame()


def test_classifier_supports_grid_search_in_pipeline():
    pipeline = make_pipeline(StandardScaler(), tabular.Classifier(**QUICK_OPTIONS))
    parameter_grid = {"classifier__learning_rate": [1e-9, 0.02]}
    splits = [(np.arange(300), np.arange(300, 600))]
    search = GridSearchCV(pipeline, parameter_grid, cv=splits, scoring="neg_log_loss", refit=False)
    search.fit(FRAME[["x", "noise"]].to_numpy(), FRAME.label == "yes")
    assert search.best_index_ == 1
    assert search.best_score_ > -0.55


def test_classifier_accepts_unencoded_frames_and_preserves_class_labels():
    X = FRAME.drop(columns="label")
    y = FRAME.label.map({"yes": "NA", "no": "eu"})
    polars_frame = pl.from_pandas(X).with_columns(pl.col("colour").cast(pl.Categorical))
    estimator = clone(tabular.Classifier(**QUICK_OPTIONS)).fit(
        polars_frame, y, sample_weight=np.ones(600)
    )
    assert estimator.classes_.tolist() == ["NA", "eu"]
    assert estimator.model_.classes == ["eu", "NA"]
    assert estimator.score(X, y) > 0.7
    probabilities = pickle.loads(pickle.dumps(estimator)).predict_proba(X)
    expected_labels = estimator.classes_[probabilities.argmax(axis=1)]
    assert np.array_equal(estimator.predict(polars_frame), expected_labels)
    predictions = estimator.model_.predict(polars_frame)
    assert predictions.probability_NA.tolist() == pytest.approx(probabilities[:, 0])
    with pytest.raises(ValueError, match="feature names should match"):
        estimator.predict(X.rename(columns={"x": "z"}))


def test_classifier_rejects_unknown_option():
    with pytest.raises(ValueError, match="dropuot"):
        tabular.Classifier(dropuot=0.1)


def test_classifier_doctests_pass():
    doctest_results = doctest.testmod(classifier)
    assert doctest_results.failed == 0
    assert doctest_results.attempted == 2
