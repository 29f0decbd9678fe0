"""What every wire shares: its options, one attempt from request to reply, and encoding done once.

A wire's bytes depend only on the request, so a resumed run sends what an unbroken one would.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar
from urllib.parse import urlsplit

from pydantic_core import to_json

from perdure.core.errors import ModelError, UsageError
from perdure.core.jsontext import LONG_NUMBER, dumps, loads_exactly
from perdure.core.messages import Message, Native, Part, Text, Thinking, ToolCall, ToolResult, wire_name
from perdure.core.model import DeltaType, ModelRequest, OnDelta, Reply, Stop, ToolSpec
from perdure.core.usage import Usage
from perdure.models import check_allowed
from perdure.models.catalog import Listing, listing
from perdure.models.encoding import encode, fitting_id, merged, unfenced
from perdure.models.prices import BilledError, Price
from perdure.models.services import SERVICES, Service
from perdure.models.tokens import REPLY_TOKENS, estimate_tokens, request_tokens

_DETAIL_CHARS = 1_000
_SECRET_CHARS = 6
_MOST_COUNTED = 10**10
_CALL_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
_DECIMAL = re.compile(r'"number"},{"(?:pattern"|type":"string")')
"""In a schema, a number that may also be written as text."""
_MALFORMED = (LookupError, TypeError, AttributeError)
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_REPLY_LIMITS = (
    (r"gpt-4o(?!-2024-05)|gpt-[5-9].*chat", 16_384),
    (r"gpt-4\.1", 32_768),
    (r"gpt-5-pro", 272_000),
    (r"gpt-[5-9]", 128_000),
    (r"o1(?!-mini|-preview)|o[34]", 100_000),
    (r"gemini-(2\.5|[3-9])(?!.*(image|tts))", 65_536),
    (r"claude-[a-z]", 32_000),
)


def read_call(
    tools: Sequence[ToolSpec], name: str, arguments: Any, id: str | None = None, native: dict[str, Any] | None = None
) -> ToolCall:
    """A tool that takes decimals gets, as text, any number that a float would round."""
    call = ToolCall.parse(name, arguments, id, native)
    if isinstance(arguments, str) and not call.problem and LONG_NUMBER.search(arguments):
        schemas = (dumps(tool.parameters) for tool in tools if wire_name(tool.name) == wire_name(name))
        if any(map(_DECIMAL.search, schemas)):
            return ToolCall.parse(name, loads_exactly(arguments), id, native)
    return call


class Reader(ABC):
    """Builds one reply from a provider's events."""

    stop: Stop | None = None
    """None until the provider has said that the reply is whole."""
    done = False
    """Whether the last event has come."""
    tools: Sequence[ToolSpec] = ()

    def __init__(self, on_delta: OnDelta) -> None:
        self.on_delta = on_delta
        self.searches: dict[str, int] = {}
        """How many the provider made, by the field of `Price` that has their fee."""
        self.details: dict[str, Any] = {}
        """What changes the rates, by its name in genai-prices: a `service_tier`, or a count of `input_audio_tokens`."""
        self.others: list[tuple[str | None, Usage, dict[str, Any]]] = []
        """Work that `usage` leaves out, such as an image's: its model if that is another, its usage and details."""

    def show(self, kind: DeltaType, text: object, pieces: list[str]) -> None:
        """Stream a piece of text, and add it to the `pieces` of its part."""
        if type(text) is not str:  # it would reach every reader of the run
            raise TypeError(f"the text is a {type(text).__name__}")
        pieces.append(text)
        self.on_delta(kind, text)

    @abstractmethod
    def event(self, event: Any) -> None: ...

    @abstractmethod
    def whole(self, body: Any) -> None:
        """Take a reply that was not streamed."""

    def ended(self) -> None:  # noqa: B027
        """Take a `[DONE]`, which only one wire lets stand for a finish reason."""

    @abstractmethod
    def parts(self) -> list[Part]: ...

    @abstractmethod
    def usage(self) -> Usage | None:
        """What the provider reported, with a cost only if it named one."""


class Wire(ABC):
    """A model behind an HTTP API.

    Args:
        name: The model's name at its provider.
        service: A provider's name, or a `Service` of your own.
        base_url: Overrides the service's URL and its variable.
        api_key: Overrides the service's variable. Pass "" to send none.
        headers: Added to each request.
        timeout: Seconds of silence after which a call fails.
        price: Overrides the listed price.
        context_window: Overrides the listed window, in tokens.
        provider_tools: Tools that the provider runs itself, in its own format.
        cache: Whether to ask for prompt caching where it must be asked for.
        settings: Fields of the request body. A request's settings are laid over them; None removes one.
    """

    default_service: ClassVar[str]
    _reply_tokens: int | None = None

    def __init__(
        self,
        name: str,
        *,
        service: str | Service | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 300,
        price: Price | None = None,
        context_window: int | None = None,
        provider_tools: Sequence[Mapping[str, Any]] = (),
        cache: bool = True,
        **settings: Any,
    ) -> None:
        if not isinstance(service, Service):
            if service and service not in SERVICES:
                raise UsageError(f"{service!r} is no provider. Use a Service or one of {', '.join(SERVICES)}.")
            service = SERVICES[service or self.default_service]
        self.service = service
        self.model_id = name
        self.name = f"{service.name}:{name}"
        self.timeout = timeout
        self.cache = cache
        self.settings = settings
        self._base_url = base_url
        self._api_key = api_key
        self._headers = dict(headers or {})
        self._price = price
        self._context_window = context_window
        self._listing: Callable[[], Listing] = partial(listing, service.catalog, name)
        self._provider_tools = [encode(dict(tool)) for tool in provider_tools]
        self._entrance: tuple[str, str, str, dict[str, str]] | None = None
        self._cache_key = f"{type(self).__name__} {self.name}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @property
    def base_url(self) -> str:
        return self._base_url or self.service.url()

    @property
    def price(self) -> Price | None:
        return self._price or self._listing().price

    @property
    def context_window(self) -> int | None:
        return self._context_window or self._listing().context_window

    @property
    def max_tokens(self) -> int:
        """The longest reply that it is set to write, or known to be able to. A budget may ask for less."""
        given = [*map(self.settings.get, _LIMIT_FIELDS), self._reply_tokens]
        name = self.model_id.rpartition("/")[2]  # a gateway puts the maker's name first
        known = (tokens for pattern, tokens in _REPLY_LIMITS if re.match(pattern, name))
        return next(filter(None, given), None) or next(known, REPLY_TOKENS)

    async def respond(self, request: ModelRequest) -> Reply:
        check_allowed(self.name)
        body = self._body(request)
        reader = self._reader(request)
        reader.tools = request.tools
        try:
            await self._send(body, reader)
            if reader.stop is None:
                raise ModelError("The stream ended before the reply was whole")
            parts, usage = reader.parts(), _credible(reader.usage())
        except ModelError as error:
            problem = error
        except _MALFORMED as error:
            problem = ModelError(f"The reply is not in this API's format ({error!r})", code="bad_reply")
        else:
            self._drop_repeated_ids(parts, body)
            if request.output:
                parts = [Text(unfenced(part.text), part.native) if type(part) is Text else part for part in parts]
            message = Message("assistant", tuple(parts), self.name)
            return Reply(message, self._charge(usage, request, message, reader), reader.stop)
        if problem.code == "rate_limit" and self._can_never_fit(request, str(problem)):
            problem = ModelError(str(problem), code="context_too_long")
        if wasted := self._wasted(reader, request):
            problem = BilledError(problem, wasted)
        # Raised out here so that the original, which may quote a key, is not its context.
        raise self._explain(problem)

    @abstractmethod
    def _body(self, request: ModelRequest) -> bytes: ...

    @abstractmethod
    def _reader(self, request: ModelRequest) -> Reader: ...

    @abstractmethod
    def _url(self, base_url: str) -> str: ...

    @abstractmethod
    def _message(self, message: Message) -> list[dict[str, Any]]:
        """The items that stand for one message. It may have none."""

    @abstractmethod
    def _tool(self, tool: ToolSpec) -> dict[str, Any]: ...

    def _key_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def _call_id(self, part: ToolCall | ToolResult) -> str:
        return fitting_id(part.provider_id or part.call_id, _CALL_ID)

    def _history(self, messages: Iterable[Message]) -> list[bytes]:
        key, pieces = self._cache_key, []
        for message in messages:
            if (piece := message.cache.get(key)) is None:
                piece = message.cache[key] = encode(self._message(message))[1:-1]
            if piece:
                pieces.append(piece)
        return pieces

    def _tools(self, tools: Iterable[ToolSpec]) -> list[bytes]:
        key = self._cache_key
        return [tool.cache.get(key) or tool.cache.setdefault(key, encode(self._tool(tool))) for tool in tools]

    def _settings(self, request: ModelRequest) -> dict[str, Any]:
        settings = merged(self.settings, request.settings)
        if not (request.tools or self._provider_tools):  # These are refused without tools.
            settings.pop("tool_choice", None)
            settings.pop("parallel_tool_calls", None)
        return settings

    def _sendable(self, message: Message) -> Iterator[Part]:
        """A message's parts without blank text, and without what only another model understands."""
        own = message.model == self.name
        for part in message.parts:
            if isinstance(part, Text):
                if own and part.native:
                    yield part
                elif part.text and not part.text.isspace():
                    yield Text(part.text) if part.native else part
            elif isinstance(part, ToolCall) and part.native and not own:
                yield ToolCall(part.name, part.arguments, part.call_id, part.provider_id)
            elif own or not isinstance(part, Thinking | Native):
                yield part

    def _key(self) -> str:
        return (self.service.key() if self._api_key is None else self._api_key).strip()

    async def _send(self, body: bytes, reader: Reader) -> None:
        # aiohttp takes a tenth of a second to import, which defining an agent should not pay.
        from perdure.models.http import post

        base_url, key = self.base_url, self._key()
        entrance = self._entrance
        if entrance is None or entrance[0] != base_url or entrance[1] != key:
            entrance = self._entrance = (base_url, key, *self._enter(base_url, key))
        await post(entrance[2], entrance[3], body, reader, self.timeout)

    def _enter(self, base_url: str, key: str) -> tuple[str, dict[str, str]]:
        service = self.service
        try:
            url = self._url(base_url.strip())
            parsed = urlsplit(url)
            usable = parsed.scheme in ("http", "https") and parsed.hostname and parsed.port != 0
        except ValueError:
            usable = False
        if not usable or (parsed.username and key):
            raise UsageError(
                f"{self.name} needs a base URL such as https://host/v1, with no password beside a key. "
                f"Set {' or '.join([*service.url_variables, 'base_url='])}."
            )
        hosted = base_url == service.base_url and parsed.scheme == "https"
        if hosted and service.key_variables and not key and not self._headers:
            raise ModelError("No API key is set", code="auth")
        given = {"Content-Type": "application/json", **self._key_headers(key), **self._headers}
        if not all(value.isascii() and value.isprintable() for value in given.values()):
            raise ModelError("The key or a header holds a character that HTTP forbids", code="auth")
        return url, {name.title(): value for name, value in given.items()}

    def _drop_repeated_ids(self, parts: list[Part], sent: bytes) -> None:
        seen = set()
        for part in parts:
            if type(part) is ToolCall and (given := part.provider_id):
                if given in seen or to_json(self._call_id(part)) in sent:
                    part.provider_id = None
                seen.add(given)

    def _charge(self, usage: Usage | None, request: ModelRequest, message: Message, reader: Reader) -> Usage:
        if usage is None or not (usage.input_tokens or usage.output_tokens):
            usage = Usage(request_tokens(request), estimate_tokens([message]), 0, 0, 0, 1, 1, None)
        if usage.cost is None or self._price:
            usage = Usage(*usage[:-1], self._cost(usage, reader))
        for name, reported, details in reader.others:
            if other := _credible(reported):
                cost = (self._listing() if name is None else listing(self.service.catalog, name)).cost(other, details)
                if self._price and (name is None or cost is None):
                    cost = self._price.cost(other)
                usage = usage.plus(other._replace(calls=0, cost=cost))
        return usage

    def _cost(self, usage: Usage, reader: Reader) -> float | None:
        cost = self._price.cost(usage) if self._price else self._listing().cost(usage, reader.details)
        for kind, count in reader.searches.items():
            if cost is not None and type(count) is int and 0 < count < _MOST_COUNTED:
                fee = getattr(self.price, kind)
                fee = getattr(self._listing().price, kind, None) if fee is None else fee
                if fee is None and not self._price:
                    return None  # its cost is unknown, which is better said than understated
                cost += count * (fee or 0)
        return cost

    def _wasted(self, reader: Reader, request: ModelRequest) -> Usage | None:
        """What a failed call cost, if the model had begun on it."""
        usage, parts = None, list[Part]()
        with suppress(ModelError, *_MALFORMED):
            usage = _credible(reader.usage())
            parts = reader.parts()
        message = Message("assistant", tuple(parts))
        if usage and usage.input_tokens:  # the count of output comes last, if at all
            usage = usage._replace(output_tokens=max(usage.output_tokens, estimate_tokens([message])))
        elif not parts:
            return None
        return self._charge(usage, request, message, reader)

    def _can_never_fit(self, request: ModelRequest, detail: str) -> bool:
        """Gemini and Azure answer an oversized prompt with a rate limit, which no wait would lift."""
        allowance = re.search(r"input_token_count, limit: ([1-9]\d*)", detail)
        limit = int(allowance[1]) if allowance else self.context_window
        return limit is not None and request_tokens(request) > 1.1 * limit

    def _secrets(self) -> list[str]:
        in_url = re.findall(r"(?<=[:=])[^:=@&/]+(?=@|&|$)", self.base_url)
        return [self._key(), *in_url, *(word for value in self._headers.values() for word in value.split()[-1:])]

    def _explain(self, error: ModelError) -> ModelError:
        detail = str(error)
        for secret in self._secrets():
            if len(secret) >= _SECRET_CHARS:
                detail = detail.replace(secret, "[hidden]")
        remedy = {
            "auth": f" Check {' or '.join([*self.service.key_variables, 'the api_key argument'])}.",
            "quota": " Add credit to the account, or use another model.",
            "context_too_long": " Shorten the input, or use a model with a larger window.",
        }.get(error.code, "")
        error.args = (f"{self.name}: {' '.join(detail.split())[:_DETAIL_CHARS].rstrip('.')}.{remedy}",)
        error.__context__ = error.__cause__ = None
        return error


def _credible(usage: Usage | None) -> Usage | None:
    """Figures that are no counts would spoil every total and budget, so such a call is estimated instead."""
    if usage is None:
        return None
    *counts, cost = usage
    for figure in *counts, cost or 0:
        if type(figure) not in (int, float) or not 0 <= figure < _MOST_COUNTED:
            return None
    return Usage._make([*map(int, counts), cost])
