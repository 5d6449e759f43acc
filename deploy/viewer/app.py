"""The viewer's HTTP application. It answers from memory and from `api`, and never opens a path that a request names."""

import ipaddress
import json
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from deploy.viewer.api import QUESTIONS, BadRequest
from deploy.viewer.watched_run import WatchedRun
from schemas.errors import RollbusError

logger = logging.getLogger("rollbus.viewer")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def make_app(runs: Mapping[str, WatchedRun], allowed_hosts: Collection[str] = ()) -> Starlette:
    """Serve the page at any path that ends in a slash, so that a proxy may put a prefix before it."""
    static = Path(__file__).with_name("static")
    files = {path.name: path.read_bytes() for path in static.iterdir() if path.suffix in _MEDIA_TYPES}

    def respond(request: Request) -> Response:
        folder, name = f"/{request.path_params['path']}".split("/")[-2:]
        if not is_allowed_host(request.headers.get("host", ""), allowed_hosts):
            message = "This host name is not allowed. Start `rollbus view` with --allow-host and that name."
            response: Response = PlainTextResponse(message, 421)
        elif not name or (folder == "static" and name in files):
            name = name or "index.html"
            response = Response(files[name], media_type=_MEDIA_TYPES[Path(name).suffix])
        elif folder == "api":
            status, answer = _answer(runs, name, request.query_params)
            response = Response(_encode(answer), status, media_type="application/json")
        else:
            response = PlainTextResponse("There is no such page. The viewer's address ends in a slash.", 404)
        response.headers.update(_HEADERS)
        return response

    compression = Middleware(GZipMiddleware, compresslevel=1)  # An SSH tunnel may be slow.
    return Starlette(routes=[Route("/{path:path}", respond, methods=["GET"])], middleware=[compression])


def is_allowed_host(header: str, allowed: Collection[str]) -> bool:
    """Refuse other names, since a web site could point its own name at this machine, and then read from it.

    No site can do that with an address. Any port will do, because a tunnel may have another.
    """
    try:
        name = urlsplit(f"//{header}").hostname or ""
        if name != "localhost" and name not in {each.lower() for each in allowed}:
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return "@" not in header


def _answer(runs: Mapping[str, WatchedRun], question: str, parameters: Mapping[str, str]) -> tuple[int, object]:
    try:
        if question == "runs":
            return 200, {"runs": [run.summary() for run in runs.values()]}
        if question not in QUESTIONS:
            return 404, {"error": "there is no such route"}
        if (run := runs.get(parameters.get("run", ""))) is None:
            return 404, {"error": f"the viewer was not given this run; it has {', '.join(runs)}"}
        return 200, QUESTIONS[question](run, parameters)
    except RollbusError as error:
        return 400 if isinstance(error, BadRequest) else 404, {"error": str(error)}
    except OSError as error:
        return 404, {"error": f"cannot read {error.filename}: {error.strerror}"}
    except Exception as error:
        logger.exception("cannot answer %s", question)
        return 500, {"error": f"the viewer failed with {type(error).__name__}; its terminal has the traceback"}


def _encode(answer: object) -> bytes:
    """NaN and the infinities become null."""
    try:
        return msgspec.json.encode(answer)
    except UnicodeEncodeError:  # A task may hold a lone surrogate, which the slower module writes as an escape.
        return json.dumps(json.loads(json.dumps(answer), parse_constant=lambda _: None)).encode()
