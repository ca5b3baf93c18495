"""`serve`: TensorFlow Serving's REST API, on Starlette."""

import asyncio
import socket
from http import HTTPStatus
from typing import Any, NamedTuple

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from tabular.commands.rest import PredictHandler, PredictRequest
from tabular.errors import InputError, quote_text
from tabular.report.escaping import escape_control_characters
from tabular.run.predictor import Predictor
from tabular.util import progress
from tabular.util.progress import logger

MAX_BODY_BYTES = 4 << 20
# Up to this many rows are scored on the event loop, in less time than dispatching to a thread.
MAX_INLINE_ROWS = 8
UPLOAD_TIMEOUT_SECONDS = 60
SHUTDOWN_TIMEOUT_SECONDS = 2
MODEL_VERSION = "1"
MODEL_STATUS = {
    "version": MODEL_VERSION,
    "state": "AVAILABLE",
    "status": {"error_code": "OK", "error_message": ""},
}


async def _read_body(request: Request) -> bytes:
    """Read the body of `request`, within MAX_BODY_BYTES and UPLOAD_TIMEOUT_SECONDS."""
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    message = f"The body is over {MAX_BODY_BYTES >> 20} MB."
                    raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)
    except TimeoutError, ClientDisconnect:
        message = "The upload of the body timed out or was interrupted."
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, message) from None
    return bytes(body)


async def _handle_error(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code)
    assert isinstance(error, InputError)
    return JSONResponse({"error": error.render("http")}, HTTPStatus.BAD_REQUEST)


class _PendingRequest(NamedTuple):
    request: PredictRequest
    future: asyncio.Future[dict[str, Any]]


class RequestBatcher:
    """Scores the requests of one event loop iteration in one call, at about the cost of one."""

    def __init__(self, handler: PredictHandler) -> None:
        self._handler = handler
        self._queue: list[_PendingRequest] = []

    def submit_request(self, request: PredictRequest) -> asyncio.Future[dict[str, Any]]:
        """Queue `request`, and return a future for its response."""
        loop = asyncio.get_running_loop()
        if not self._queue:
            loop.call_soon(self._flush_queue)
        future = loop.create_future()
        self._queue.append(_PendingRequest(request, future))
        return future

    def _flush_queue(self) -> None:
        batch = [pending for pending in self._queue if not pending.future.cancelled()]
        self._queue = []
        if batch:
            self._score_batch(batch)

    def _score_batch(self, batch: list[_PendingRequest]) -> None:
        try:
            responses = self._handler.predict_batch([pending.request for pending in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].future.set_exception(error)
                return
            for pending in batch:  # retry separately, so that only the invalid requests fail
                self._score_batch([pending])
        else:
            for pending, response in zip(batch, responses, strict=True):
                pending.future.set_result(response)


def create_app(predictor: Predictor, force: bool = False) -> Starlette:
    """Return the ASGI application. The model's name is that of its run directory."""
    model_name = predictor.run.path.name
    handler = PredictHandler(predictor, force)
    batcher = RequestBatcher(handler)

    def predict_unbatched(predict_request: PredictRequest) -> JSONResponse:
        return JSONResponse(handler.predict_batch([predict_request])[0])

    def validate_model_path(request: Request) -> None:
        name = request.path_params.get("name", model_name)
        version = request.path_params.get("version", MODEL_VERSION)
        if name != model_name or version != MODEL_VERSION:
            message = f"The only model served is {quote_text(model_name)}, version {MODEL_VERSION}."
            raise HTTPException(HTTPStatus.NOT_FOUND, message)

    async def handle_predict(request: Request) -> JSONResponse:
        validate_model_path(request)
        try:
            predict_request = handler.parse_request(await _read_body(request))
            if predict_request.row_count > MAX_INLINE_ROWS or predict_request.reason_count:
                return await run_in_threadpool(predict_unbatched, predict_request)
            return JSONResponse(await batcher.submit_request(predict_request))
        except asyncio.CancelledError:
            message = "The server is shutting down."
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, message) from None

    async def handle_status(request: Request) -> JSONResponse:
        validate_model_path(request)
        return JSONResponse({"model_version_status": [MODEL_STATUS]})

    model_paths = ("/v1/models/{name}", "/v1/models/{name}/versions/{version}")
    routes = [Route(f"{path}:predict", handle_predict, methods=["POST"]) for path in model_paths]
    routes += [Route(path, handle_status) for path in (*model_paths, "/health")]
    return Starlette(
        routes=routes, exception_handlers={InputError: _handle_error, HTTPException: _handle_error}
    )


def run_server(predictor: Predictor, host: str, port: int, force: bool) -> None:
    """Serve `predictor` until a signal arrives. Port 0 selects a free port."""
    predictor.raise_if_failed(force)
    server_config = uvicorn.Config(
        create_app(predictor, force),
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://{host}:{listener.getsockname()[1]}"
        logger.info(f"Serving POST {address}/v1/models/{predictor.run.path.name}:predict")
        for finding in predictor.get_findings():
            logger.warning(escape_control_characters(finding.message))
        with progress.hide_output():
            uvicorn.Server(server_config).run([listener])
