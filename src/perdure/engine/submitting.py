"""What a caller may ask for when it submits a run, checked and made ready for the store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any, Literal, TypedDict, get_args

from perdure.core import clock
from perdure.core.audience import CLOSED
from perdure.core.errors import UsageError
from perdure.core.history import history_to_json
from perdure.core.ids import check_name, run_id
from perdure.core.jsontext import plain
from perdure.core.messages import Message
from perdure.core.retry import Retry
from perdure.engine import taps
from perdure.engine.program import HasProgram, Program, Scope, as_program
from perdure.store.rows import PRIORITIES, RunRow
from perdure.store.submissions import OnBusy, Submission
from perdure.store.transaction import Transaction


class RunOptions(TypedDict, total=False):
    user: str | None
    tenant: str | None
    metadata: Mapping[str, Any] | None
    history: Iterable[Message | Mapping[str, Any]] | None


class SubmitOptions(RunOptions, total=False):
    conversation: str | None
    on_busy: OnBusy
    """If the conversation has a run: wait in the `queue`, `reject` this one, `interrupt` that one, or `steer` it."""
    idempotency_key: str | None
    """The same key and request give the same run. Another request raises `Conflict`."""
    model: str | None
    """A `provider:name` in place of the agent's own."""
    priority: Literal["critical", "high", "normal", "low"]
    queue: str
    delay: float | timedelta | None
    """Seconds before the run may start."""
    timeout: float | timedelta | None
    """Seconds from its earliest start until the run fails with the code `deadline`."""
    retry: Retry | None
    client_tools: Sequence[Mapping[str, Any]]
    """For Perdure's own doors: the `name`, `description` and `parameters` of tools that the caller runs."""
    history_is_claimed: bool
    """For Perdure's own doors: an end user sent the `history`, and may have written its replies too."""
    guard: Callable[[Transaction], None] | None
    """For Perdure's own doors: see `Submission.guard`."""
    ambient: Mapping[str, Any] | None
    """Likewise."""
    uploads: Sequence[str]
    """Likewise."""
    headers: Mapping[str, str] | None
    """For Perdure's own doors: those of the request, whose trace the run joins."""
    by: str | None
    """For Perdure's own doors: the operator who may read the run in metadata-only mode."""


_FOR_DOORS = {"client_tools", "history_is_claimed", "guard", "ambient", "headers", "by", "uploads"}


def check_options(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := options.keys() - known:
        raise TypeError(f"There is no option {min(unknown)!r}. Choose from {', '.join(sorted(known - _FOR_DOORS))}.")


def new_run(
    scope: Scope, name: str, input: Any, options: RunOptions, headers: Mapping[str, str] | None = None
) -> tuple[RunRow, dict[str, Any]]:
    """A run's row, and the data of its `run.queued`."""
    queued, id = {"input": scope.first_input(name, input), **taps.trace(headers)}, run_id()
    if history := options.get("history"):
        queued["history"] = history_to_json(history)
        for part in (part for message in queued["history"] for part in message["parts"]):
            if part["type"] in ("text", "tool_result"):
                part["text"] = scope.accept(name, part["text"], "history")
            elif part["type"] == "media" and isinstance(masked := scope.accept(name, [part], "history"), list):
                part.update(masked[0])
    run = RunRow(id, name, id, clock.now(), *owner(options.get("tenant"), options.get("user")))
    choose(scope, run, queued, options)
    return run, queued


def choose(scope: Scope, run: RunRow, queued: dict[str, Any], options: Mapping[str, Any]) -> None:
    """Apply the options that a child run has too, over what it inherits."""
    if metadata := options.get("metadata"):
        if not isinstance(metadata, Mapping):
            raise UsageError(f"Metadata must be a dict, not {type(metadata).__name__}.")
        queued["metadata"] = queued.get("metadata", {}) | scope.accept("", dict(metadata), "metadata")
    if (priority := options.get("priority")) is not None:
        run.priority = PRIORITIES.index(one_of("priority", priority, PRIORITIES))
    if (timeout := options.get("timeout")) is not None:
        queued["timeout"] = clock.seconds_of(timeout)
    if model := options.get("model"):
        if not isinstance(model, str):
            raise UsageError("A run's model is stored, so it must be a name such as 'openai:gpt-4o-mini'.")
        queued["model"] = check_name("model", model)


def new_submission(scope: Scope, program: str | Program | HasProgram, input: Any, options: SubmitOptions) -> Submission:
    check_options(options, SubmitOptions.__optional_keys__)
    name = check_name("program's name", program if isinstance(program, str) else as_program(program).name)
    if not isinstance(program, str) and name not in scope.programs:
        scope = replace(scope, programs={name: as_program(program)})
    run, queued = new_run(scope, name, input, options, options.get("headers"))
    if by := options.get("by"):
        queued["by"] = by
    run.queue = check_name("queue", options.get("queue", run.queue))
    run.conversation = _optional("conversation", options.get("conversation"))
    if delay := options.get("delay"):
        run.start_at = run.created_at + clock.seconds_of(delay)
    if retry := options.get("retry"):
        if not isinstance(retry, Retry):
            raise UsageError(f"`retry` must be a Retry, as in retry=Retry(times=3), not {retry!r}.")
        queued["retry"] = plain(asdict(retry))
    if client_tools := options.get("client_tools"):
        queued["client_tools"] = plain(client_tools, "tools")
    if options.get("history_is_claimed"):
        queued["history_is_claimed"] = True
    one_of("on_busy", on_busy := options.get("on_busy", "queue"), get_args(OnBusy))
    key, titles = _optional("idempotency key", options.get("idempotency_key")), _shows_input(scope.programs.get(name))
    guard, ambient, uploads = options.get("guard"), options.get("ambient"), options.get("uploads", ())
    return Submission(run, queued, on_busy, key, guard=guard, ambient=ambient, titles=titles, uploads=uploads)


def _shows_input(program: object) -> bool:
    return getattr(program, "converses", False) or "input" in getattr(program, "audience", CLOSED).reveal


def owner(tenant: str | None, user: str | None) -> tuple[str, str]:
    return _optional("tenant", tenant) or "", _optional("user", user) or ""


def _optional(what: str, name: str | None) -> str | None:
    return None if name is None else check_name(what, name)


def one_of(what: str, value: str, allowed: Sequence[str]) -> str:
    if value not in allowed:
        raise UsageError(f"{what} must be one of {', '.join(allowed)}, not {value!r}.")
    return value
