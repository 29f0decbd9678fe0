"""One model call, from the request to its recorded reply or failure. Only a whole answer counts as one."""

import asyncio
import random
from collections.abc import Awaitable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any

from perdure import models
from perdure.agent.hooks import InputContext, through
from perdure.agent.meter import BudgetedMeter, Meter, outranking
from perdure.agent.prompts import changes
from perdure.core import clock
from perdure.core.errors import ModelError, UsageError
from perdure.core.events import Event
from perdure.core.failures import describe
from perdure.core.history import history_to_json, repair, since_reply, without_files
from perdure.core.jsontext import plain
from perdure.core.messages import Message
from perdure.core.model import ModelRequest, Reply
from perdure.core.usage import Usage
from perdure.engine import taps
from perdure.engine.steps import blame
from perdure.store import leases

if TYPE_CHECKING:
    from perdure.agent.loop import Loop

_BAD_REPLIES = 3
_PARK_SECONDS = 5
"""A longer wait between tries frees the worker."""
_HINT_SECONDS = 120
"""A provider's `Retry-After` is obeyed up to here even when somebody is waiting."""
_CUT_OFF = "The reply reached its token limit inside this call, so it did not run. Call it with shorter arguments."


class ModelContext(InputContext):
    """What `around_model` hooks are given."""

    def __init__(self, exchange: "Exchange") -> None:
        super().__init__(exchange.loop.attempt, exchange.loop.supplied)
        self._exchange, self._transcript = exchange, exchange.loop.transcript

    @property
    def unread(self) -> list[Message]:
        """The user's messages to which no model has replied yet, as they were before any hook changed them."""
        transcript, count = self._transcript, len(self._transcript.messages)
        return transcript.prompt()[count - transcript.unread : count + self._exchange.heard]

    def withdraw(self) -> None:
        """If this call now fails, leave the `unread` messages out of the history of later turns."""
        self._exchange.withdrawn = True

    async def respond(self, request: ModelRequest) -> Reply:
        """Make a model call of the hook's own. It is billed and held to budgets, and passes through no hooks."""
        return await self._exchange.call(request)

    def checking(self) -> AbstractContextManager[None]:
        """Under a tight budget, calls in this block do not wait for the reply, behind which a check would time out."""
        return outranking()

    def compact(self, messages: Sequence[Message], *, keep: int = 0) -> None:
        """From now on, give the model `messages` in place of all but the last `keep`. The journal keeps them all."""
        history = self._transcript.messages
        cut = min(max(len(history) + self._exchange.heard - keep, 0), len(history))
        while 0 < cut < len(history) and history[cut].role == "tool":
            cut -= 1
        # It holds the kept messages too, so that later turns need read nothing from before this run.
        data = {"messages": history_to_json([*messages, *history[cut:]]), "unknown": list(self._transcript.unknown)}
        self.attempt.record("context.compacted", data, partial(leases.mark_checkpoint, run_id=self.run_id))
        self._exchange.loop.catch_up()
        self._exchange.stored = self._transcript.prompt()[: len(self._transcript.messages) + self._exchange.heard]


class Exchange:
    def __init__(self, loop: "Loop", instructions: str) -> None:
        self.loop, self._attempt, self._instructions = loop, loop.attempt, instructions
        self.heard = len(loop.transcript.inbox)
        """How many waiting messages the request holds."""
        self.stored = loop.transcript.prompt()
        """The messages of the request, as the journal has them."""
        self.withdrawn = self._called = False
        self._meters: list[Meter] = []
        self._model = ""
        self._changed: dict[str, Any] = {}

    async def run(self) -> None:
        loop, attempt, agent, messages = self.loop, self._attempt, self.loop.agent, self.stored.copy()
        if loop.failures and (last := loop.failures[-1].data["error"])["code"] == "bad_reply":
            messages.append(Message.user(f"Your last reply could not be used: {last['message']} Try again."))
        model = models.resolve(loop.model)
        self._model, tools, output = model.name, loop.toolbox.specs, agent.output.spec if agent.output else None
        request = ModelRequest(model, messages, self._instructions, tools, output, agent.settings, attempt.show)

        # Replay gives the recorded reply, which is what came out of the hooks.
        arounds = [replay.around_model] if (replay := taps.stand_in.get()) else loop.hooks.at["around_model"]
        await attempt.enter(abandonable=True)
        began = attempt.worker.loop.time()
        try:
            data = self._judge(await through(arounds, ModelContext(self), request, self._respond))
            attempt.state.save()
        except Exception as error:
            self._record_failure(error, began)
        else:
            attempt.record("model.completed", data | self._account(began))
        finally:
            attempt.leave(abandonable=True)

    async def _respond(self, request: ModelRequest) -> Reply:
        if request.messages != self.stored:
            request = replace(request, messages=repair(request.messages))
        self._changed = changes(request, self._instructions, self.loop.toolbox.specs, self.stored)
        if self._called:  # a hook is calling again
            request.on_delta("text.reset", "")
        self._called, self._model = True, request.model if isinstance(request.model, str) else request.model.name
        reply = await self.call(request)
        self._model = reply.message.model or self._model
        return reply

    def call(self, request: ModelRequest) -> Awaitable[Reply]:
        """Billed here, so that a reply which a hook throws away is still paid for."""
        if isinstance(request.model, str):
            request = replace(request, model=models.resolve(request.model))
        self._meters.append((BudgetedMeter if self._attempt.queued.get("budgets") else Meter)(self._attempt, request))
        return self._meters[-1].respond()

    def _judge(self, reply: Reply) -> dict[str, Any]:
        """The data of `model.completed`. Raises if the reply is neither an answer nor a step towards one."""
        if not isinstance(reply, Reply):
            raise UsageError(f"An around_model hook returned {type(reply).__name__}. Return what proceed() gave.")
        message, output = reply.message, self.loop.agent.output
        calls = message.calls
        if reply.stop == "refused":
            raise ModelError(f"The model refused: {message.text or 'it gave no reason.'}", code="refused")
        if reply.stop == "length" and not calls:
            raise ModelError(
                "The reply reached the model's token limit before it was complete. Raise `max_tokens`.",
                code="output_limit",
            )
        stored = plain(message.to_json(), "reply")
        data: dict[str, Any] = {"message": stored, "stop": reply.stop}
        if calls:
            parts = [part for part in stored["parts"] if part["type"] == "tool_call"]
            for part in parts:
                if tool := self.loop.toolbox.find(part["name"]):
                    part["name"] = tool.name
            if reply.stop == "length":
                parts[-1]["problem"] = _CUT_OFF
        elif reply.stop == "end":
            if not (text := message.text).strip():
                raise ModelError("The model's reply was empty.", code="bad_reply")
            try:
                if output:
                    output.extract(text)
            except ValueError as problem:
                data["feedback"] = f"That answer is not valid: {problem}. Reply with the corrected JSON alone."
        return data

    def _account(self, began: float) -> dict[str, Any]:
        seconds = round(self._attempt.worker.loop.time() - began, 4)
        usage = reduce(Usage.plus, [meter.billed for meter in self._meters if meter.billed] or [Usage()])
        data = {"heard": self.heard, "model": self._model, "usage": usage._asdict(), "seconds": seconds}
        return data | {"changed": self._changed} if self._changed else data

    def _record_failure(self, error: Exception, began: float) -> None:
        data = {"error": describe(error), **self._account(began)}
        delay = self._retry_delay(error) if isinstance(error, ModelError) and error.retryable else None
        if delay is not None:
            data["retry_at"] = clock.now() + delay
        elif remedy := self._remedy(error):  # under a key that the run's failure blames, so that a retry undoes it
            data |= {"key": "withdrawn", remedy: self.heard}
            blame(error, "withdrawn")
        self._attempt.state.save_if_possible()
        self._attempt.record("model.failed", data)
        if delay is None:
            raise error

    def _remedy(self, error: Exception) -> str | None:
        """How to keep what the provider turned away from failing every later turn too."""
        code = error.code if isinstance(error, ModelError) else None
        if self.withdrawn or code == "refused":
            return "withdrawn"
        new = self.stored[since_reply(self.stored) :]
        if code in ("bad_request", "context_too_long") and any(without_files(m) is not m for m in new):
            return "detached"
        return None

    def _retry_delay(self, error: ModelError) -> float | None:
        failures, patience = self.loop.failures, self._attempt.limits.outage_seconds
        if error.code == "bad_reply":
            return 0 if sum(e.data["error"]["code"] == "bad_reply" for e in failures) + 1 < _BAD_REPLIES else None
        # Waits are summed rather than read off the clock, so that a pause or a deploy uses up no tries.
        waited = sum(e.data["retry_at"] - e.timestamp + e.data["seconds"] for e in failures if "retry_at" in e.data)
        backoff = min(0.25 * 2 ** min(len(failures), 10), 60) * random.uniform(0.75, 1.25)
        hint = error.retry_after_seconds
        if waited >= patience or (hint or 0) > max(patience, _HINT_SECONDS):
            return None
        return backoff if hint is None else max(hint, min(backoff, 1))


async def back_off(loop: "Loop", failed: Event) -> None:
    until = failed.data.get("retry_at", 0)
    if until - failed.timestamp > _PARK_SECONDS:
        await loop.attempt.wait("model.completed", None, {"type": "model", "until": until}, until)
    elif until > clock.now():
        await asyncio.sleep(min(until - clock.now(), _PARK_SECONDS))
