"""Journalled work. What a step gives or raises the first time is what it gives or raises on every replay."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from perdure.core import clock
from perdure.core.errors import Expired, OutcomeUnknown, StepFailed, UsageError
from perdure.core.events import Event
from perdure.core.failures import describe
from perdure.core.jsontext import digest, faithful, plain
from perdure.engine import taps
from perdure.engine.branch import FAILURES, current_step, is_interruption
from perdure.engine.signature import check_result, signature_of, validate
from perdure.engine.survival import altered
from perdure.engine.threads import invoke
from perdure.store import requests

if TYPE_CHECKING:
    from perdure.engine.attempt import Attempt

E = TypeVar("E", bound=BaseException)
T = TypeVar("T")


class OutcomeLost(OutcomeUnknown):
    """A `once=True` step returned what cannot be stored. The journal knows this failure by its name."""


def blame(error: E, *keys: str) -> E:
    """Note which journalled failures an error stands for. If it fails the run, a retry does those again."""
    error.__dict__.setdefault("perdure_keys", []).extend(keys)
    return error


def failed_keys(error: BaseException | None) -> list[str]:
    keys: list[str] = []
    for _ in range(100):  # a chain of causes can be circular
        if error is None:
            break
        keys += error.__dict__.get("perdure_keys", ())
        error = error.__cause__ or error.__context__
    return keys


async def run_step(
    attempt: "Attempt", name: str, function: Callable[..., Any], args: Any, kwargs: Any, once: bool, key: str
) -> Any:
    journal, returns = attempt.journal, signature_of(function).returns
    arguments = fingerprint([*args, *(item for pair in sorted(kwargs.items()) for item in pair)])
    started = journal.find("step.started", key)
    check_same(attempt, started, arguments, f"Step {name!r}")
    ended = journal.find("step.completed", key) or journal.find("step.failed", key)
    if ended:
        attempt.state.restore(ended.seq)
    elif started and once:
        raise OutcomeUnknown(f"Step {name!r} was cut off, and it is unknown whether it took effect.")
    else:

        async def work() -> Any:
            returned = await invoke(taps.outside(attempt, key, function), *args, **kwargs)
            try:
                result = faithful(returned, f"result of step {name!r}")
                if how := check_result(returns, returned, result, f"step {name!r}"):
                    raise altered(f"result of step {name!r}", how)
                if once:
                    attempt.state.save()
            except Exception as error:  # a validator may raise anything
                if not once:
                    raise
                raise OutcomeLost(
                    f"Step {name!r} ran, and a retry will not repeat it, but its outcome was not stored. {error}"
                ) from error
            return result

        ended = await perform(attempt, {"key": key, "name": name}, work, arguments=arguments, once=once)
    if ended.type == "step.failed":
        failure = ended.data["error"]
        if failure["type"] == OutcomeLost.__name__:  # it takes no blame, so a retry does not repeat it
            raise OutcomeUnknown(failure["message"])
        code = None if failure["code"] == "error" else failure["code"]
        raise blame(StepFailed(f"Step {name!r} failed: {failure['message']}", type=failure["type"], code=code), key)
    return validate(returns, ended.data["result"]) if returns else plain(ended.data["result"])


def check_same(attempt: "Attempt", started: Event | None, arguments: str, what: str) -> None:
    """Fail the run rather than give work the result of other work. Ids differ in a retry or a fork, by design."""
    own = started and (started.seq or 0) > attempt.queued.get("inherited", 0)
    if started and own and started.data["arguments"] != arguments:
        attempt.fail(
            UsageError(
                f"{what} was recorded with other arguments, so its result may not apply. Code between steps must "
                "do the same on replay: get times, random values and outside data from steps. If a deploy changed "
                "them, a retry of the run keeps the recorded result. To do the work again, first give it a new key.",
                code="replay_diverged",
            )
        )
        attempt.check()


async def perform(attempt: "Attempt", step: dict[str, Any], work: Callable[[], Any], **started: Any) -> Event:
    """Run async `work` between the events of a step, and return the last."""
    await attempt.enter()
    outer = current_step.set(step["key"])
    try:
        attempt.state.save()  # so that the next difference is the step's own
        attempt.record("step.started", step | started)
        # This also commits the steps before it, so none is done again after this one has used its result.
        await attempt.commit()
        try:
            result = await work()
            attempt.state.save()
        except FAILURES as error:  # the boundary around a step
            if is_interruption(error):
                raise
            attempt.state.save_if_possible(key=step["key"])  # a retry drops it with the step
            return attempt.record("step.failed", step | {"error": describe(error)})
        return attempt.record("step.completed", step | {"result": result})
    finally:
        current_step.reset(outer)
        attempt.leave()


def fingerprint(values: Sequence[Any]) -> str:
    try:
        return digest(_comparable(values))
    except RecursionError:
        return "circular"


def _comparable(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, set | frozenset):  # their order differs between processes
        return sorted(digest(_comparable(item)) for item in value)
    if is_dataclass(value):
        return {field.name: _comparable(getattr(value, field.name, None)) for field in fields(value)}
    if hasattr(type(value), "model_fields"):
        return _comparable(vars(value))
    # Reading an iterator or a query here would use it up. A live object has only its type to compare.
    with suppress(UsageError):
        if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
            return plain(value)
    return type(value).__name__


async def constant(attempt: "Attempt", key: str, name: str, make: Callable[[], Any], read: Callable[[Any], T]) -> T:
    step = {"key": key, "name": name, "result": make()}
    return read((attempt.journal.find("step.completed", key) or attempt.record("step.completed", step)).data["result"])


def _deadline(attempt: "Attempt", key: str, name: str, seconds: float) -> float:
    started = attempt.journal.find("step.started", key) or attempt.record(
        "step.started", {"key": key, "name": name, "until": clock.now() + seconds}
    )
    return float(started.data["until"])


async def sleep(attempt: "Attempt", key: str, seconds: float) -> None:
    if not attempt.journal.find("step.completed", key):
        until = _deadline(attempt, key, "sleep", seconds)
        await attempt.wait("step.completed", key, {"type": "timer", "until": until}, until)
        attempt.record("step.completed", {"key": key, "name": "sleep", "result": None})


async def receive(attempt: "Attempt", key: str, seconds: float) -> Any:
    """The step's result is the number of the message that it took."""
    journal, step = attempt.journal, {"key": key, "name": "receive"}
    while not (taken := journal.find("step.completed", key)):
        if journal.find("step.failed", key):
            raise blame(Expired("No message came in time."), key)
        if journal.taken < len(journal.messages):
            attempt.record("step.completed", step | {"result": None, "message": journal.taken})
            continue
        until = _deadline(attempt, key, "receive", seconds)
        if not await attempt.wait("message.received", None, {"type": "message", "until": until}, until):
            attempt.record("step.failed", step | {"error": describe(Expired("No message came in time."))})
    return plain(journal.messages[taken.data["message"]])


async def request(attempt: "Attempt", type: str, key: str, data: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Ask a person, unless that was done before, and return the data of the decision."""
    journal = attempt.journal
    opening = partial(requests.open_request, run_id=attempt.run.id, seq=len(journal.events) + 1)
    asked = journal.find(type, key) or attempt.record(type, {**data, "expires_at": clock.now() + seconds}, opening)
    kind = type.partition(".")[0]
    awaited = "approval.decided" if kind == "approval" else "question.answered"
    decided = await attempt.wait(awaited, key, {"type": kind, "id": requests.id_of(asked)})
    assert decided
    return decided.data
