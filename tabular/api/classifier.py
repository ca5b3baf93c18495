"""A scikit-learn estimator."""

import tempfile
from itertools import chain, count
from typing import Any, Self, Unpack

import numpy as np
import pandas as pd
import pyarrow as pa

from tabular.api.decorators import expand_keyword_signature
from tabular.api.functions import train
from tabular.api.keywords import TrainKeywords
from tabular.data.files.frames import is_in_memory_data, to_arrow_table
from tabular.data.files.names import normalize_name
from tabular.data.files.paths import PathLike
from tabular.data.values import categories
from tabular.data.values.encode import Encoder
from tabular.errors import InputError, format_names
from tabular.util import optional

optional.require_sklearn()

from sklearn.base import BaseEstimator, ClassifierMixin  # noqa: E402
from sklearn.utils import multiclass, validation  # noqa: E402


def _make_unique_name(prefix: str, existing_names: list[str]) -> str:
    """Return the first of `prefix`, `prefix`1, ... that matches none of `existing_names`."""
    normalized_names = set(map(normalize_name, existing_names))
    candidates = chain([prefix], (f"{prefix}{suffix}" for suffix in count(1)))
    return next(name for name in candidates if normalize_name(name) not in normalized_names)


def _validate_target(y: Any, row_count: int) -> np.ndarray:
    """Return `y` as a 1-D array of `row_count` class labels."""
    y = validation.column_or_1d(y, warn=True)
    validation.assert_all_finite(y, input_name="y")
    multiclass.check_classification_targets(y)
    validation.check_consistent_length(range(row_count), y)
    return y


class Classifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier that wraps `tabular.train`.

    `X` is an array, or any frame with the Arrow stream interface. Text, dates and missing values
    need no preprocessing.

    Args:
        model_dir: The run directory. Defaults to a temporary one, which `fit` removes.
        **options: The options of `tabular.train`. None selects an option's default, except that
            `quiet` defaults to True.

    Attributes:
        model_: The fitted `tabular.Model`.
        classes_: The sorted class labels, of shape (n_classes,).

    >>> X = np.arange(200).reshape(-1, 1) % 10
    >>> Classifier(max_steps=50).fit(X, X[:, 0] > 4).predict([[1], [8]]).tolist()
    [False, True]
    """

    @expand_keyword_signature
    def __init__(self, model_dir: PathLike | None = None, **options: Unpack[TrainKeywords]) -> None:
        for name in self._get_param_names():
            setattr(self, name, None)
        self.set_params(model_dir=model_dir, **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        tags.input_tags.categorical = True
        return tags

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_places" in state:  # the attribute's name in older pickles
            state["_class_indices"] = state.pop("_places")
        super().__setstate__(state)

    def _validate_features(self, X: Any, reset: bool) -> pa.Table:
        """Convert `X` to a table with the column names of `fit`, which passes `reset=True`.

        Columns are matched by position, after scikit-learn has compared their names.
        """
        if is_in_memory_data(X):
            table = to_arrow_table(X)
            names = list(X.columns) if isinstance(X, pd.DataFrame) else table.column_names
            validation.validate_data(
                self, pd.DataFrame(columns=names), reset=reset, skip_check_array=True
            )
        else:
            # Without dtype=object, NumPy converts every value of a mixed list to a string.
            array = np.array(X, dtype=object) if isinstance(X, list | tuple) else X
            array = validation.validate_data(
                self, array, reset=reset, dtype=None, ensure_all_finite=False
            )
            table = to_arrow_table(pd.DataFrame(array))
        default_names = (f"x{index}" for index in range(self.n_features_in_))
        return table.rename_columns(list(getattr(self, "feature_names_in_", default_names)))

    def _build_train_options(self, class_names: list[str]) -> dict[str, Any]:
        """Convert the estimator's parameters to the keywords of `tabular.train`."""
        options = self.get_params()
        # Every value of y is a class, even one such as "NA" that would be read as missing.
        null_token_classes = categories.build_null_tokens((), ()).intersection(class_names)
        options["not_na"] = [*np.ravel(options["not_na"] or []), *sorted(null_token_classes)]
        options["quiet"] = options["quiet"] is not False
        # scikit-learn's own tools disable warm starts by passing False, which is not a path.
        options["warm_start"] = options["warm_start"] or None
        return options

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a model.

        Args:
            X: The features, of shape (n_samples, n_features).
            y: The class labels, of shape (n_samples,).
            sample_weight: The weight of each row, of shape (n_samples,).

        Returns:
            This estimator.

        Raises:
            CheckFailed: A check of the data or of the training failed.
            ValueError: `X`, `y`, `sample_weight` or an option is invalid.
        """
        table = self._validate_features(X, reset=True)
        label = _make_unique_name(str(getattr(y, "name", None) or "label"), table.column_names)
        y = _validate_target(y, len(table))
        classes, label_codes = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y has one class only; classification needs at least two.")
        class_values = pa.array(classes.tolist())
        table = table.append_column(label, class_values.take(label_codes))
        class_names = categories.to_normalized_text(class_values).to_pylist()

        options = self._build_train_options(class_names)
        if sample_weight is not None:
            weights = validation.column_or_1d(np.asarray(sample_weight, float))
            validation.check_consistent_length(y, weights)
            options["weight"] = _make_unique_name("weight", table.column_names)
            table = table.append_column(options["weight"], pa.array(weights))
        with tempfile.TemporaryDirectory(prefix="tabular-") as temporary_directory:
            options["model_dir"] = options["model_dir"] or temporary_directory
            model = train(table, label, **options)

        class_indices = Encoder(model.schema).encode_class_names(class_names)
        if sorted(class_indices) != list(range(len(classes))):
            raise InputError(
                f"y has {len(classes)} classes, which are read as "
                f"{format_names(model.schema.classes)}.",
                "Use class names that are not empty, and that differ in more than formatting.",
            )
        self.model_ = model
        self.classes_ = classes
        self._class_indices = class_indices  # the index in `model_.classes` of each of `classes_`
        return self

    def _predict_frame(self, X: Any) -> pd.DataFrame:
        validation.check_is_fitted(self, "model_")
        table = self._validate_features(X, reset=False)
        return self.model_.predict(table, force=bool(self.force), quiet=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Predict class probabilities.

        Args:
            X: The features, of shape (n_samples, n_features).

        Returns:
            The probabilities, of shape (n_samples, n_classes), in the order of `classes_`.

        Raises:
            NotFittedError: `fit` has not been called.
            ValueError: `X` does not match the features of `fit`.
        """
        probability_columns = self._predict_frame(X).iloc[:, 1:]
        probabilities = probability_columns.to_numpy(float)[:, self._class_indices]
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Predict class labels. With `tune_threshold`, they may not be the most probable classes.

        Args:
            X: The features, of shape (n_samples, n_features).

        Returns:
            The labels, of shape (n_samples,).

        Raises:
            NotFittedError: `fit` has not been called.
            ValueError: `X` does not match the features of `fit`.
        """
        predictions = self._predict_frame(X).prediction
        model_classes = pd.Index(self.model_.classes)[self._class_indices]
        return self.classes_[model_classes.get_indexer(predictions)]
