"""Host, origin and token checks, request size limits, and security headers."""

import ipaddress
import secrets
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_UPLOAD_BYTES = 100 << 20
MAX_STACK_UPLOAD_BYTES = 512 << 20  # for a model of volumes or clips
MAX_JSON_BYTES = 4 << 20
TOKEN_COOKIE = "clearcbm_token"
SECURITY_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class SecurityMiddleware:
    """ASGI middleware. Without a `token`, it requires a loopback Host header, which prevents DNS rebinding."""

    def __init__(self, app: ASGIApp, token: str | None, reads_stacks: bool) -> None:
        self.app = app
        self.reads_stacks = reads_stacks
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope)
        is_upload = request.headers.get("content-type", "").startswith("multipart/")
        max_upload_bytes = MAX_STACK_UPLOAD_BYTES if self.reads_stacks else MAX_UPLOAD_BYTES
        max_bytes = max_upload_bytes if is_upload else MAX_JSON_BYTES
        size_message = f"the request body exceeds the limit of {max_bytes >> 20} MiB"
        received_bytes = 0

        async def receive_limited_message() -> Message:
            nonlocal received_bytes
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes > max_bytes:
                raise HTTPException(413, size_message)
            return message

        async def send_with_headers(message: Message) -> None:
            if "headers" in message:
                message = {**message, "headers": [*message["headers"], *SECURITY_HEADERS]}
            await send(message)

        response = self._check_access(request)
        if response is None and int(request.headers.get("content-length", 0)) > max_bytes:
            response = _build_rejection(413, size_message)
        await (response or self.app)(scope, receive_limited_message, send_with_headers)

    def _check_access(self, request: Request) -> Response | None:
        """Return a rejection or the login redirect, or None if `request` may proceed to the application."""
        host = request.headers.get("host", "")
        origin = request.headers.get("origin")
        hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if self.token is None and not is_loopback(hostname):
            return _build_rejection(403, "without a token, the Host header must be localhost or a loopback address")
        if origin is not None and origin not in (f"http://{host}", f"https://{host}"):
            return _build_rejection(403, "cross-origin requests are rejected: the Origin header must match Host")
        if self.token is None:
            return None
        token = self.token.encode()
        cookie_value = quote(self.token, safe="")
        query_token = request.query_params.get("token", "").encode()
        if request.scope["path"] == "/" and secrets.compare_digest(query_token, token):
            redirect = RedirectResponse("./", 303)  # removes the token from the address bar
            redirect.set_cookie(TOKEN_COOKIE, cookie_value, httponly=True, samesite="strict")
            return redirect
        bearer_token = request.headers.get("authorization", "").removeprefix("Bearer ").encode()
        cookie_token = request.cookies.get(TOKEN_COOKIE, "").encode()
        if secrets.compare_digest(bearer_token, token) or secrets.compare_digest(cookie_token, cookie_value.encode()):
            return None
        return _build_rejection(
            401, "a token is required: open /?token=TOKEN, or send the header Authorization: Bearer TOKEN"
        )


def _build_rejection(status_code: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status_code)
