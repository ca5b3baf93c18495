"""Parse the predict requests of TensorFlow Serving's REST API, and build the responses."""

import base64
import json
from collections.abc import Collection, Sequence
from datetime import timedelta
from itertools import accumulate, chain, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from tabular.commands.predict import InMemoryScorer
from tabular.config import PredictOptions
from tabular.data.files.frames import ObjectColumns
from tabular.data.files.names import Header
from tabular.data.values.dates import EPOCH
from tabular.errors import InputError, quote_text
from tabular.model.signature import SIGNATURE_NAME, build_input_names
from tabular.run.predictor import Predictor

MAX_INSTANCES = 10_000
MAX_RESPONSE_BYTES = 16 << 20
MAX_JSON_NUMBER_BYTES = 24
ROW_OVERHEAD_BYTES = 60  # the keys and punctuation of one row of a response

# The key that holds a request's rows: "instances" is row-oriented, "inputs" is columnar.
RequestFormat = Literal["instances", "inputs"]


def _parse_json_body(body: bytes) -> dict[str, Any]:
    """Parse `body` and validate its top-level keys."""
    try:
        request = json.loads(body)
        if b"\\u" in body or not body.isascii():
            json.dumps(request, ensure_ascii=False).encode()  # raises for an unpaired surrogate
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not valid JSON: {error}") from None
    if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
        raise InputError('The body must hold either "instances" or "inputs".')
    if request.get("signature_name") not in (None, "", SIGNATURE_NAME):
        raise InputError(f'The only supported "signature_name" is "{SIGNATURE_NAME}".')
    return request


def _is_json_object(value: Any) -> bool:
    """Return whether `value` is an object other than {"b64": ...}, which encodes a string."""
    return isinstance(value, dict) and value.keys() != {"b64"}


def _decode_cell(value: Any, is_date: bool) -> Any:
    """Decode a Base64 string or, if `is_date`, a Unix timestamp. Other scalars pass through.

    Raises a ValueError whose message describes the expected value.
    """
    if isinstance(value, list) or _is_json_object(value):
        raise ValueError("a single value")
    try:
        if isinstance(value, dict):
            return base64.b64decode(value["b64"], validate=True).decode()
        if is_date and type(value) in (int, float) and value == value:  # NaN stays missing
            return EPOCH + timedelta(seconds=value)
    except ValueError, TypeError:
        raise ValueError("the Base64 of UTF-8 text") from None
    except OverflowError:
        raise ValueError("a date, or seconds since 1970") from None
    return value


def _build_response(outputs: dict[str, list[Any]], request_format: RequestFormat) -> dict[str, Any]:
    """Arrange the columnar `outputs` in the same orientation as the request."""
    if request_format == "inputs":
        return {"outputs": outputs}
    rows = zip(*outputs.values(), strict=True)
    return {"predictions": [dict(zip(outputs, row, strict=True)) for row in rows]}


class PredictRequest(NamedTuple):
    """A validated request."""

    request_format: RequestFormat
    column_values: list[list[Any]]  # one list for each feature, in the order of the schema
    reason_count: int  # the number of feature attributions to return for each row

    @property
    def row_count(self) -> int:
        return len(self.column_values[0])


class PredictHandler:
    """Parses and scores requests for one model. `force` accepts a run that failed its checks."""

    def __init__(self, predictor: Predictor, force: bool) -> None:
        schema = predictor.schema
        self._scorer = InMemoryScorer(predictor)
        self._options = PredictOptions(force=force)
        self._classes = schema.typed_classes
        self._exported_names = build_input_names(schema)
        self._feature_names = [column.name for column in schema.features]
        self._date_names = {column.name for column in schema.select_columns("date")}
        # Upper bounds on the response size of one row, and of one attribution.
        self._max_row_bytes = (
            2 * len(json.dumps(self._classes))
            + MAX_JSON_NUMBER_BYTES * len(self._classes)
            + ROW_OVERHEAD_BYTES
        )
        max_name_bytes = max(len(json.dumps(name)) for name in self._feature_names)
        self._max_reason_bytes = max_name_bytes + 3 * MAX_JSON_NUMBER_BYTES

    def _resolve_feature_keys(self, request_keys: Collection[str], json_path: str) -> list[str]:
        """Return each feature's key: its name, its SavedModel input name, or a normalized match."""
        keys = [
            name if name in request_keys else self._exported_names[name]
            for name in self._feature_names
        ]
        if all(key in request_keys for key in keys):
            return keys
        header = Header(list(request_keys), json_path)
        return [
            key if key in request_keys else header.resolve_column_name(name, "send null if missing")
            for name, key in zip(self._feature_names, keys, strict=True)
        ]

    def _select_features(self, value: Any, json_path: str) -> list[Any]:
        """Return the entry of `value` for each feature. A single feature needs no object."""
        if _is_json_object(value):
            return [value[key] for key in self._resolve_feature_keys(value, json_path)]
        if len(self._feature_names) > 1:
            raise InputError(f"{json_path} must be an object with a key for each column.")
        return [value]

    def _validate_row_count(
        self, row_count: int, reason_count: int, request_format: RequestFormat
    ) -> None:
        """Reject a request that is empty, or whose response could exceed MAX_RESPONSE_BYTES."""
        bytes_per_row = self._max_row_bytes + reason_count * self._max_reason_bytes
        max_row_count = max(min(MAX_RESPONSE_BYTES // bytes_per_row, MAX_INSTANCES), 1)
        if not 0 < row_count <= max_row_count:
            raise InputError(
                f'"{request_format}" must hold 1 to {max_row_count:,} rows, not {row_count:,}.',
                row_count=row_count,
                max_row_count=max_row_count,
            )

    def _read_inputs(self, inputs: Any, reason_count: int) -> list[Any]:
        """Return the values of each feature from a columnar request."""
        columns = self._select_features(inputs, "inputs")
        if not all(
            isinstance(values, list) and len(values) == len(columns[0]) for values in columns
        ):
            raise InputError('"inputs" must hold lists of one length.')
        self._validate_row_count(len(columns[0]), reason_count, "inputs")
        return columns

    def _read_instances(self, instances: Any, reason_count: int) -> list[Any]:
        """Return the values of each feature from a row-oriented request."""
        if not isinstance(instances, list):
            raise InputError('"instances" must be a list.')
        self._validate_row_count(len(instances), reason_count, "instances")
        rows = (
            self._select_features(instance, f"instances[{index}]")
            for index, instance in enumerate(instances)
        )
        return list(zip(*rows, strict=True))

    def _decode_column(
        self, name: str, values: list[Any], request_format: RequestFormat
    ) -> list[Any]:
        is_date = name in self._date_names
        if not is_date and {list, dict}.isdisjoint(map(type, values)):
            return values
        cells = []
        for index, value in enumerate(values):
            try:
                cells.append(_decode_cell(value, is_date))
            except ValueError as error:
                raise InputError(
                    f"{request_format}[{index}]: {quote_text(name)} must be {error}."
                ) from None
        return cells

    def parse_request(self, body: bytes) -> PredictRequest:
        request = _parse_json_body(body)
        reason_count = request.get("explain", 0)
        if type(reason_count) is not int or reason_count < 0:
            raise InputError('"explain" must be a non-negative integer: the attributions per row.')
        reason_count = min(reason_count, len(self._feature_names))
        request_format: RequestFormat = "inputs" if "inputs" in request else "instances"
        if request_format == "inputs":
            columns = self._read_inputs(request["inputs"], reason_count)
        else:
            columns = self._read_instances(request["instances"], reason_count)
        column_values = [
            self._decode_column(name, values, request_format)
            for name, values in zip(self._feature_names, columns, strict=True)
        ]
        return PredictRequest(request_format, column_values, reason_count)

    def predict_batch(self, requests: Sequence[PredictRequest]) -> list[dict[str, Any]]:
        """Score `requests` in one call, and return a response for each.

        All must have the same `reason_count`. An error's row index refers to the concatenated
        rows, so it is meaningful to a client only if there is a single request.
        """
        options = self._options.model_copy(update={"explain": requests[0].reason_count})
        parts_by_column = zip(*(request.column_values for request in requests), strict=True)
        columns = [list(chain(*parts)) for parts in parts_by_column]
        data = ObjectColumns(self._feature_names, columns, requests[0].request_format)
        outputs = self._build_outputs(self._scorer.predict_table(data, options))

        responses = []
        offsets = accumulate((request.row_count for request in requests), initial=0)
        for request, (start, end) in zip(requests, pairwise(offsets), strict=True):
            request_outputs = {name: values[start:end] for name, values in outputs.items()}
            responses.append(_build_response(request_outputs, request.request_format))
        return responses

    def _build_outputs(self, table: pa.Table) -> dict[str, list[Any]]:
        """Convert `table`, whose columns are the prediction, probabilities and attributions."""
        columns = table.columns
        reasons_start = 1 + len(self._classes)
        probabilities = np.array([column.to_numpy() for column in columns[1:reasons_start]]).T
        reasons = zip(table.column_names[reasons_start:], columns[reasons_start:], strict=True)
        return {
            "prediction": columns[0].to_pylist(),
            "probabilities": probabilities.tolist(),
            "classes": [self._classes] * len(table),
            **{name: values.to_pylist() for name, values in reasons},
        }
