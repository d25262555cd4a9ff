"""The page's WSGI application. Any local user may read; a command needs the token and the page's origin."""

import hmac
import json
import re
from collections.abc import Callable, Mapping
from http import HTTPStatus
from importlib.resources import files
from typing import Protocol
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from ..recording.trend_data import Trends
from .metrics import LoopMetrics
from .status_types import CommandReply, ProxyStatus, ServedStatus

# Rejecting other Host headers prevents DNS rebinding. Any port is allowed, for SSH tunnels.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_ASSETS = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/trends.js": ("trends.js", "text/javascript"),
}
_HEADERS = [
    ("Content-Security-Policy", "default-src 'self'; img-src data:; frame-ancestors 'none'; base-uri 'none'"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]
_OUTCOME_STATUSES = {
    "taken": HTTPStatus.OK,
    "refused": HTTPStatus.CONFLICT,
    "invalid": HTTPStatus.BAD_REQUEST,
}
Response = tuple[HTTPStatus, str, bytes]


class LoopProxy(Protocol):
    def get_status(self) -> ProxyStatus | None: ...

    def get_trends(self) -> Trends | None: ...

    def send_command(
        self, text: str, source: str, confirmation: tuple[str, float] | None
    ) -> CommandReply | None: ...


class PageApplication:
    def __init__(self, proxy: LoopProxy, token: str) -> None:
        self._proxy, self._credential = proxy, f"Bearer {token}".encode()
        self._rejected_count = 0
        self._metrics = CollectorRegistry()
        self._metrics.register(LoopMetrics(self._get_status))
        self._assets = {
            path: (HTTPStatus.OK, f"{content_type}; charset=utf-8", (files(__package__) / name).read_bytes())
            for path, (name, content_type) in _ASSETS.items()
        }

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        code, content_type, body = self._dispatch_request(request)
        start_response(f"{code.value} {code.phrase}", [("Content-Type", content_type), *_HEADERS])
        return [body]

    def _dispatch_request(self, request: WSGIEnvironment) -> Response:
        method, path = request["REQUEST_METHOD"], request["PATH_INFO"]
        views: dict[str, Callable[[], ServedStatus | Trends | None]] = {
            "/status": self._get_status,
            "/trends": self._proxy.get_trends,
        }
        if not _LOOPBACK.fullmatch(request.get("HTTP_HOST", "")):
            return self._reject_request("use the address 127.0.0.1")
        if (method, path) == ("POST", "/command"):
            return self._handle_command(request)
        if method == "GET" and path in self._assets:
            return self._assets[path]
        if method == "GET" and path == "/metrics":
            return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(self._metrics)
        if method == "GET" and path in views:
            view = views[path]()
            return (
                _build_json_response(view)
                if view
                else _build_json_response({"message": "no cycle yet"}, HTTPStatus.SERVICE_UNAVAILABLE)
            )
        return _build_json_response({"message": "unknown method or path"}, HTTPStatus.NOT_FOUND)

    def _get_status(self) -> ServedStatus | None:
        status = self._proxy.get_status()
        return {**status, "rejected_requests": self._rejected_count} if status else None

    def _handle_command(self, request: WSGIEnvironment) -> Response:
        if request.get("HTTP_ORIGIN") != f"http://{request['HTTP_HOST']}":
            return self._reject_request("the Origin header must be the page's own origin")
        if not hmac.compare_digest(request.get("HTTP_AUTHORIZATION", "").encode(), self._credential):
            return self._reject_request(
                "a command needs this run's token; `bumpless control link` prints a link with it"
            )
        text = request["wsgi.input"].read().decode(errors="replace")
        try:
            confirmation = _parse_confirmation(request.get("QUERY_STRING", ""))
        except (KeyError, ValueError):
            message = "a confirmation needs `policy`, a SHA-256 digest, and `authority`, from 0 to 1"
            return _build_json_response({"outcome": "invalid", "message": message}, HTTPStatus.BAD_REQUEST)
        source = "control" if request.get("HTTP_USER_AGENT") == "bumpless" else "page"
        reply = self._proxy.send_command(text, source, confirmation)
        if reply is None:
            return _build_json_response(
                {"message": "the loop did not answer; check its status"}, HTTPStatus.GATEWAY_TIMEOUT
            )
        return _build_json_response(reply, _OUTCOME_STATUSES[reply["outcome"]])

    def _reject_request(self, message: str) -> Response:
        self._rejected_count += 1
        return _build_json_response({"message": message}, HTTPStatus.FORBIDDEN)


def _parse_confirmation(query: str) -> tuple[str, float] | None:
    """Return the policy's digest and the authority that the page's dialog showed."""
    if not query:
        return None
    fields = dict(parse_qsl(query))
    policy, authority = fields["policy"], float(fields["authority"])
    if not (re.fullmatch("[0-9a-f]{64}", policy) and 0 <= authority <= 1):
        raise ValueError(query)
    return policy, authority


def _build_json_response(data: Mapping[str, object], code: HTTPStatus = HTTPStatus.OK) -> Response:
    return code, "application/json", json.dumps(data, allow_nan=False).encode()
