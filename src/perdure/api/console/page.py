"""The page, and who may read what is behind it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from perdure.api.assets import asset_response, page_response
from perdure.api.calls import Call
from perdure.api.http import Problem, Response
from perdure.api.identity import cookie_header, unauthorized
from perdure.api.routing import Body, Handler, route
from perdure.engine.threads import invoke

_KEY_SECONDS = 12 * 3_600


def _check_served(call: Call) -> None:
    if call.api.settings.console is False:
        raise Problem(404, "not_found", "This server has no console.")


def console_route(path: str, *, returns: Any = dict[str, Any], **details: Any) -> Callable[[Handler], Handler]:
    """A GET below /console, for the operators that `Settings.console` lets in."""

    def add(handler: Handler) -> Handler:
        @wraps(handler)
        async def checked(call: Call, **values: Any) -> Any:
            _check_served(call)
            if callable(check := call.api.settings.console) and await invoke(check, call.identity) is not True:
                raise Problem(403, "console_not_allowed", "You are an operator, but may not use the console.")
            return await handler(call, **values)

        route("GET", f"/console{path}", who="operator", returns=returns, **details)(checked)
        return handler

    return add


@route("GET", "/console", who="public", returns="text/html")
async def console_page(call: Call) -> Response:
    """The operator's console. The page itself holds no data."""
    _check_served(call)
    body = '<div id="console"></div><noscript>The console needs JavaScript.</noscript>'
    return page_response(call.request, "Perdure", ["console.js"], body)


@route("GET", "/console.js", who="public", returns="text/javascript")
async def console_script(call: Call) -> Response:
    """The console's script."""
    return asset_response(call.request, "console.js")


class Key(Body):
    key: str


@route("POST", "/console/session", who="public", status=204)
async def sign_in(call: Call, body: Key) -> Response:
    """Keep an operator's key for 12 hours in a cookie that no script can read."""
    _check_served(call)
    if not call.api.identities.try_key(call.request, body.key):
        raise unauthorized("That is not an operator's key. Use the value of PERDURE_API_KEY.")
    return Response(204, None, cookie_header(call.request, body.key, f"SameSite=Lax; Max-Age={_KEY_SECONDS}"))


@route("DELETE", "/console/session", who="public", status=204)
async def sign_out(call: Call) -> Response:
    """Forget the key."""
    return Response(204, None, cookie_header(call.request, "", "Max-Age=0"))
