"""The FastAPI application, and the functions that bind its socket and run it."""

import os
import socket
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

from clearcbm import __version__
from clearcbm.data.text import escape_surrogates
from clearcbm.server.active_learning import ActiveLearningScheduler
from clearcbm.server.case_display import CaseDisplay
from clearcbm.server.case_routes import add_annotation_routes, add_metadata_routes, add_queue_routes
from clearcbm.server.image_routes import add_image_routes, add_volume_routes
from clearcbm.server.model_routes import add_heat_map_route, add_review_routes, add_stateless_routes
from clearcbm.server.queue import ReviewQueue
from clearcbm.server.schemas import OrjsonResponse
from clearcbm.server.security import SecurityMiddleware, is_loopback
from clearcbm.server.service import ReviewService, StaleCaseError, UnknownCaseError
from clearcbm.utils.errors import InputError, format_count, format_option
from clearcbm.utils.progress import log

NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False)
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
MIN_TOKEN_LENGTH = 12


class StaticAssets(StaticFiles):
    """Static files with fixed media types. The Windows registry can map .js to text/plain, which browsers block."""

    def file_response(
        self, full_path: str | os.PathLike[str], stat_result: os.stat_result, scope: Scope, status_code: int = 200
    ) -> Response:
        response = super().file_response(full_path, stat_result, scope, status_code)
        response.headers["content-type"] = f"{MEDIA_TYPES.get(Path(full_path).suffix, 'text/plain')}; charset=utf-8"
        return response


def create_app(
    service: ReviewService,
    token: str | None = None,
    blind: bool = False,
    scheduler: ActiveLearningScheduler | None = None,
) -> FastAPI:
    """Create the application. `blind` starts the page in blind mode, and `scheduler` adds the annotation routes."""
    # FastAPI's documentation pages load their scripts from a CDN, so only /openapi.json is served.
    app = FastAPI(title="clearcbm", version=__version__, docs_url=None, redoc_url=None, telemetry=NO_TELEMETRY)
    display = service.backbone and CaseDisplay(service, service.backbone.preprocessing)
    reads_stacks = bool(display and display.preprocessing.reads_stacks)
    app.add_middleware(SecurityMiddleware, token=token, reads_stacks=reads_stacks)
    _add_exception_handlers(app)
    add_metadata_routes(app, service, blind)
    add_queue_routes(app, service)
    if display:
        add_image_routes(app, display)
        add_volume_routes(app, display)
    if isinstance(service, ReviewQueue):
        add_stateless_routes(app, service)
        add_review_routes(app, service)
        if display:
            add_heat_map_route(app, service, display)
    if scheduler:
        add_annotation_routes(app, scheduler)
    app.mount("/", StaticAssets(directory=Path(__file__).with_name("static"), html=True))
    return app


def bind_socket(host: str, port: int, token: str | None) -> socket.socket:
    """Return a listening socket. Call it before loading the cases, so that an invalid address fails immediately."""
    if not is_loopback(host) and len(token or "") < MIN_TOKEN_LENGTH:
        raise InputError(
            f"{format_option('host', host)} would expose patient images to the network: set CLEARCBM_TOKEN or "
            f"{format_option('token')} to a secret of {MIN_TOKEN_LENGTH} or more characters"
        )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host} port {port} ({error}): choose another with {format_option('port')}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(app: FastAPI, service: ReviewService, listener: socket.socket, token: str | None) -> None:
    """Print the page's URL, and serve `app` on `listener` until interrupted."""
    host, port = listener.getsockname()[:2]
    cases = format_count(len(service.entries), "case")
    log.info(f"{cases}. Your work is saved in {service.event_store.path}. Ctrl-C stops the server.")
    url_host = f"[{host}]" if ":" in host else host
    query = "?token=YOUR-TOKEN" if token else ""
    print(f"http://{url_host}:{port}/{query}", flush=True)
    try:
        uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, ws="none")).run([listener])
    except KeyboardInterrupt:
        log.info("Stopped. Everything that the page showed as saved is on disk.")


def _add_exception_handlers(app: FastAPI) -> None:
    @app.exception_handler(InputError)
    def handle_input_error(request: Request, error: InputError) -> Response:
        return _build_error_response(422, str(error))

    @app.exception_handler(OSError)
    def handle_storage_error(request: Request, error: OSError) -> Response:
        return _build_error_response(507, str(error))

    @app.exception_handler(RequestValidationError)
    def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        messages = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:5]]
        return _build_error_response(422, "; ".join(messages))

    @app.exception_handler(UnknownCaseError)
    def handle_unknown_case(request: Request, error: UnknownCaseError) -> Response:
        return _build_error_response(404, f"no case has the id {error}")

    @app.exception_handler(StaleCaseError)
    def handle_stale_case(request: Request, error: StaleCaseError) -> Response:
        return _build_error_response(409, str(error), successor=error.successor_id)


def _build_error_response(status_code: int, detail: str, **extra_fields: object) -> Response:
    return OrjsonResponse({"detail": escape_surrogates(detail), **extra_fields}, status_code)
