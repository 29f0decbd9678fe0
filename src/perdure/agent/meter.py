"""Bills each model call, however it ends, and holds it to the run's budgets.

Under a budget a call is stored before it begins and as it streams, so other workers see it and a crash keeps it.
"""

import asyncio
import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from itertools import compress
from weakref import WeakKeyDictionary

from perdure import models
from perdure.agent.budgets import Standing, out_of_time, standings
from perdure.core.errors import Abort, UsageError
from perdure.core.model import DeltaType, ModelRequest, Reply
from perdure.core.usage import Usage
from perdure.engine.attempt import Attempt
from perdure.models.prices import BilledError
from perdure.models.resilience import MeteredRequest
from perdure.models.tokens import REPLY_TOKENS, Allowance, estimate_tokens, request_tokens, text_tokens

_LEAST_REPLY_TOKENS = 16
"""OpenAI refuses a lower limit."""
_WATCH_SECONDS = 1.0
_queues: WeakKeyDictionary[object, list["BudgetedMeter"]] = WeakKeyDictionary()
"""Each worker's calls under a budget that have been asked for and not yet billed."""
_level: ContextVar[int] = ContextVar("perdure_call_level", default=0)


@contextmanager
def outranking() -> Iterator[None]:
    """The calls that are made in here do not wait for those around them, which may depend on them."""
    outer = _level.set(_level.get() + 1)
    try:
        yield
    finally:
        _level.reset(outer)


class Meter:
    """One model call."""

    queued = False
    """Whether it waits for its turn, under a budget or in a `Throttle`."""

    def __init__(self, attempt: Attempt, request: ModelRequest) -> None:
        self._attempt, self._request = attempt, request
        self._streamed: list[str] = []
        self.billed: Usage | None = None

    async def respond(self) -> Reply:
        journal, r = self._attempt.journal, self._request
        # Several times quicker than `replace`, and every call comes through here.
        sent = MeteredRequest(r.model, r.messages, r.instructions, r.tools, r.output, r.settings, self._on_delta, self)
        journal.unbilled.append(self._so_far)
        try:
            reply = await r.model.respond(sent)
            self.billed = self._counted(reply)
            return reply
        except BilledError as error:
            self.billed = error.usage
            raise
        except asyncio.CancelledError:
            self.billed = self._cut_off()
            raise
        finally:
            journal.unbilled.remove(self._so_far)
            if self.billed:
                journal.usage = journal.usage.plus(self.billed)

    def _on_delta(self, type: DeltaType, text: str) -> None:
        self._streamed.append(text)
        self._request.on_delta(type, text)

    def _so_far(self) -> Usage:
        """A run that stops makes its last write before its calls hear of it."""
        if self._attempt.sealed:
            return self._cut_off()
        return self._by_size() if self._streamed else Usage()

    def _cut_off(self) -> Usage:
        """A provider charges for a call that it was sent, even before its first word."""
        return Usage() if self.queued and not any(self._streamed) else self._by_size()

    def _by_size(self) -> Usage:
        return self._estimate(text_tokens("".join(self._streamed)))

    def _counted(self, reply: Reply) -> Usage:
        """A model of the user's own may count nothing, and its calls must not be free to a budget."""
        usage = reply.usage
        if not (usage.input_tokens or usage.output_tokens):
            usage = self._estimate(estimate_tokens([reply.message]))
        elif not usage.calls:
            usage = self._priced(usage._replace(calls=1))
        return usage._replace(cost=reply.usage.cost) if usage is not reply.usage and reply.usage.cost else usage

    def _estimate(self, written: int) -> Usage:
        return self._priced(Usage(request_tokens(self._request), written, calls=1, estimated_calls=1))

    def _priced(self, usage: Usage) -> Usage:
        price = getattr(self._request.model, "price", None)
        return usage._replace(cost=price.cost(usage) if price else None)


class BudgetedMeter(Meter):
    """A call that another may depend on ranks above that one. None waits for a lower rank, so no wait is circular."""

    def __init__(self, attempt: Attempt, request: ModelRequest) -> None:
        super().__init__(attempt, request)
        run, self._terms = attempt.run, attempt.queued["budgets"]
        self._accounts = {"run": run.id, "family": run.root, "user": (run.tenant, run.user_id), "tenant": run.tenant}
        self._queue = _queues.setdefault(attempt.worker, [])
        self._admitted, self._over = attempt.worker.loop.create_future(), attempt.worker.loop.create_future()
        self._rank = run.depth if run.held else 0, _level.get()
        self._refusal: Abort | None = None
        self.queued = True
        self._streamed.append("")  # so that its input counts before anything has come

    async def respond(self) -> Reply:
        """Make the call if every budget has room for its input, and let it write no more than is left."""
        model, settings = self._request.model, self._request.settings
        if models.directory:  # a hook may have chosen the model
            await models.directory.prepare(model)
        if any(terms["cost"] is not None for terms in self._terms) and not models.priced(model):
            unpriced = " and ".join(each.name for each in getattr(model, "models", [model]) if not models.priced(each))
            raise UsageError(
                f"The price of {unpriced} is unknown, so a budget in money cannot hold. "
                "Give the model a price=, or budget in tokens.",
                code="unknown_price",
            )
        self._longest = int(settings.get("max_tokens") or getattr(model, "max_tokens", REPLY_TOKENS))
        self._hold(Usage())
        self._queue.append(self)
        try:
            seconds, room = await self._admit()
            if capped := room < self._longest:
                self._longest = (int if settings.get("max_tokens") else Allowance)(max(room, _LEAST_REPLY_TOKENS))
                self._request = replace(self._request, settings={**settings, "max_tokens": self._longest})
                self._hold(self._stored)
            self._admitted.set_result(None)
            self.queued = False
            reply = await self._watched(seconds)
        finally:
            self._queue.remove(self)
            self._admitted.cancel()
            self._over.set_result(None)
        if capped and reply.stop == "length":
            raise Abort(
                "The reply was cut off because the budget is spent. Raise the budget, or narrow the task.",
                code="budget_exceeded",
            )
        return reply

    def _hold(self, stored: Usage) -> None:
        """Note what the store has of it, and the most that it can add. Reasoning and arguments show only at its end."""
        whole = self._estimate(max(self._longest, stored.output_tokens))
        self._stored, self._held = stored, [(a or 0) - (b or 0) for a, b in zip(whole, stored, strict=True)]

    def _ahead(self, per: str) -> list["BudgetedMeter"]:
        """The earlier calls that spend from the same account, and that it would wait for."""
        account, earlier = self._accounts[per], self._queue[: self._queue.index(self)]
        return [other for other in earlier if other._accounts[per] == account and other._rank >= self._rank]

    async def _admit(self) -> tuple[float, float]:
        """Wait until the call fits beside those ahead of it. Returns the seconds and the output tokens that it has."""
        least, unbilled = self._estimate(0), self._attempt.journal.unbilled
        token_cost = ((self._estimate(self._longest).cost or 0) - (least.cost or 0)) / self._longest
        while True:
            ahead = [self._ahead(terms["per"]) for terms in self._terms]
            sums = [map(sum, zip(Usage(), *[other._held for other in calls], strict=True)) for calls in ahead]
            held = [least.plus(Usage._make(each)) for each in sums]
            found = await self._standings()
            refusals = [each.refusal(more) for each, more in zip(found, held, strict=True)]
            rooms = [each.room(more, token_cost) for each, more in zip(found, held, strict=True)]
            seconds = min(each.seconds_left for each in found)
            short = [refusal or room < self._longest for refusal, room in zip(refusals, rooms, strict=True)]
            if seconds > 0 and (blocking := next(filter(None, compress(ahead, short)), None)):
                # Only the first in line looks again as each call ends, or a long line would cost its length cubed.
                line = [other._admitted for other in blocking if not other._admitted.done()]
                news = line[-1:] or [other._over for other in blocking]
                timeout = seconds if seconds < math.inf else None
                await asyncio.wait(news, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                continue
            if refusal := next(filter(None, refusals), None):
                raise refusal
            # Store first and look again: of two workers that both saw room for one, at least one sees the other.
            unbilled.append(self._so_far)
            try:
                if not await self._store():
                    return seconds, min(rooms)
            finally:
                unbilled.remove(self._so_far)
            self._hold(Usage())
            await self._attempt.journal.sync()
            await asyncio.sleep(random.uniform(0, 0.05))

    async def _watched(self, seconds: float) -> Reply:
        async def watch() -> None:
            while not self._refusal:
                await asyncio.sleep(_WATCH_SECONDS)
                if self._so_far() != self._stored:
                    self._refusal = await self._store()
            if not timer.expired():
                timer.reschedule(0)

        watching = asyncio.create_task(watch())
        try:
            async with asyncio.timeout(seconds if seconds < math.inf else None) as timer:
                with outranking():  # a model may make calls of its own
                    return await super().respond()
        except TimeoutError:
            if timer.expired():
                raise self._refusal or out_of_time() from None
            raise
        finally:
            watching.cancel()
            if not self._attempt.sealed:  # before it leaves the queue, so that others see it in one place or the other
                await self._attempt.journal.sync()

    async def _store(self) -> Abort | None:
        """Let every worker see what the call has used, and say if that passes a budget."""
        so_far = self._so_far()
        await self._attempt.journal.sync()
        self._hold(so_far)
        return next(filter(None, (each.refusal(Usage()) for each in await self._standings())), None)

    async def _standings(self) -> list[Standing]:
        return await self._attempt.read(standings, self._attempt, self._attempt.journal.spent())
