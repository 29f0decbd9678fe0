"""Models that wrap other models: fallback chains, circuit breakers and caps. Their state is per process."""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, replace
from functools import reduce
from time import monotonic
from types import SimpleNamespace
from typing import Any

from perdure.core.errors import ModelError, UsageError
from perdure.core.model import DeltaType, Model, ModelRequest, Reply
from perdure.core.usage import Usage
from perdure.models import context_window, resolve
from perdure.models.prices import BilledError, Price
from perdure.models.tokens import REPLY_TOKENS, Allowance

_log = logging.getLogger("perdure")
_OPTIONAL = {"base_url": "", "price": None, "context_window": None, "max_tokens": REPLY_TOKENS}
"""What a model need not have, with the defaults."""
_circuits: dict[tuple[str, str], tuple[int, float]] = {}
"""For each failing provider, its outages in a row and when it may be tried again."""
_SLEEP_SECONDS = 2
"""A longer wait for a rate cap is left to the run, which can park and free its worker."""


@dataclass(slots=True)
class MeteredRequest(ModelRequest):
    meter: Any = None
    """What bills the call. While its `queued` is true, the call has not been sent, and costs nothing if it stops."""


class Wrapper:
    """A model that stands for another one, with its name, price and window."""

    def __init__(self, model: str | Model) -> None:
        self.model = resolve(model)

    @property
    def name(self) -> str:
        return self.model.name

    def __getattr__(self, name: str) -> Any:
        if name not in _OPTIONAL:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.model, name, _OPTIONAL[name])

    async def respond(self, request: ModelRequest) -> Reply:
        return await self.model.respond(replace(request, model=self.model))


class Breaker(Wrapper):
    """After `failures` outages in a row at a provider, refuses at once, but for one trial per cooldown.

    All breakers of one provider and base URL share their count.
    """

    def __init__(self, model: str | Model, *, failures: int = 5, cooldown_seconds: float = 30) -> None:
        super().__init__(model)
        self.failures = failures
        self.cooldown_seconds = cooldown_seconds

    async def respond(self, request: ModelRequest) -> Reply:
        provider = (self.name.partition(":")[0], self.base_url)
        failures, until = _circuits.get(provider, (0, 0))
        if failures >= self.failures:
            if (wait := until - monotonic()) > 0:
                message = f"its provider failed {failures} times in a row, and is left alone for {wait:.0f} s more."
                raise ModelError(f"{self.name}: {message}", retry_after_seconds=wait)
            _circuits[provider] = failures, monotonic() + self.cooldown_seconds  # Others wait while this one tries.
        try:
            reply = await super().respond(request)
        except ModelError as error:
            if error.code == "outage":
                _circuits[provider] = _circuits.get(provider, (0, 0))[0] + 1, monotonic() + self.cooldown_seconds
            else:
                _circuits.pop(provider, None)
            raise
        _circuits.pop(provider, None)
        return reply


class Throttle(Wrapper):
    """Caps the calls made through this object: `parallel` at once in each event loop, and `per_minute`."""

    def __init__(self, model: str | Model, *, parallel: int | None = None, per_minute: int | None = None) -> None:
        if any(cap is not None and cap < 1 for cap in (parallel, per_minute)):
            raise UsageError("A Throttle's caps must be 1 or more. Leave one out to have no cap.")
        super().__init__(model)
        self.parallel = parallel
        self.per_minute = per_minute
        self._starts: deque[float] = deque(maxlen=per_minute)
        self._slots: dict[asyncio.AbstractEventLoop, asyncio.Semaphore] = {}

    async def respond(self, request: ModelRequest) -> Reply:
        meter = getattr(request, "meter", None) or SimpleNamespace()
        meter.queued = True
        async with self._slot():
            if self.per_minute:
                while len(self._starts) == self.per_minute and (wait := self._starts[0] + 60 - monotonic()) > 0:
                    if wait > _SLEEP_SECONDS:
                        meter.queued = False  # a fallback may send it elsewhere
                        message = f"{self.name} is at its cap of {self.per_minute} calls a minute."
                        raise ModelError(message, code="rate_limit", retry_after_seconds=wait)
                    await asyncio.sleep(wait)
                self._starts.append(monotonic())
            meter.queued = False
            return await super().respond(request)

    def _slot(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if loop not in self._slots:
            for closed in [other for other in list(self._slots) if other.is_closed()]:
                self._slots.pop(closed, None)
            self._slots[loop] = asyncio.Semaphore(self.parallel or 2**62)
        return self._slots[loop]


class Fallback:
    """Tries each model in turn, each behind a `Breaker`. A refusal is an answer, and is not passed on."""

    def __init__(self, first: str | Model, *others: str | Model) -> None:
        self.models = [model if isinstance(model, Breaker) else Breaker(model) for model in (first, *others)]

    @property
    def name(self) -> str:
        return self.models[0].name

    @property
    def price(self) -> Price | None:
        """The dearest, or None if any is unknown: a budget must hold whichever model answers."""
        prices = [price for model in self.models if (price := model.price)]
        return max(prices, key=lambda p: p.input + p.output) if len(prices) == len(self.models) else None

    @property
    def context_window(self) -> int | None:
        return min(filter(None, map(context_window, self.models)), default=None)

    @property
    def max_tokens(self) -> int:
        return max(int(model.max_tokens) for model in self.models)

    async def respond(self, request: ModelRequest) -> Reply:
        errors: list[ModelError] = []
        wasted: list[Usage] = []
        shown = False

        def on_delta(type: DeltaType, text: str) -> None:
            nonlocal shown
            shown = type != "text.reset"
            request.on_delta(type, text)

        for model in self.models:
            if shown:
                on_delta("text.reset", "")
            settings = dict(request.settings)
            if isinstance(cap := settings.get("max_tokens"), Allowance) and cap >= model.max_tokens:
                del settings["max_tokens"]
            try:
                reply = await model.respond(replace(request, settings=settings, on_delta=on_delta))
            except ModelError as error:
                errors.append(error)
                if isinstance(error, BilledError):
                    wasted.append(error.usage)
                if error.code == "refused":
                    errors = [error]
                    break
                if model is not self.models[-1] and not error.retry_after_seconds:  # an open breaker has been reported
                    _log.warning("Falling back to the next model. %s", error)
            else:
                return replace(reply, usage=reduce(Usage.plus, wasted, reply.usage)) if wasted else reply
        # The chain is worth another try as soon as any of its models is, or once the input is shorter.
        best = min(errors, key=lambda e: (not e.retryable, e.code != "context_too_long", e.retry_after_seconds or 0))
        best.args = (" ".join(map(str, errors)),)
        raise BilledError(best, reduce(Usage.plus, wasted)) if wasted else best
