"""Checks on what goes in and out. Only a check that has passed lets text through: one that fails to run blocks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, Literal, TypeVar, get_args

from perdure import (
    Abort,
    Context,
    InputContext,
    ModelContext,
    ModelRequest,
    Reply,
    ToolError,
    ToolRequest,
    UsageError,
    invoke,
)
from perdure.hooks.text import said_by_user, text_of

T = TypeVar("T")
Moment = Literal["before", "beside", "after", "results"]
Check = Callable[[Context, str], Any]
Respond = Callable[[ModelRequest], Awaitable[Reply]]
_log = logging.getLogger("perdure")


class Blocked(Abort):
    """A guardrail or a blocklist stopped the run."""

    code = "blocked"


def findings(ctx: Context) -> dict[str, Any]:
    """What hooks have found out in this run, by name. It is part of `ctx.state`, so it is JSON and it is stored."""
    found: dict[str, Any] = ctx.state.setdefault("findings", {})
    return found


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run side by side. The first to raise stops the others."""
    tasks = [asyncio.create_task(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _stop(*tasks)


async def _stop(*tasks: asyncio.Future[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def screened(call: Awaitable[Any], screen: Callable[[Any], Awaitable[Any]]) -> Any:
    """What `screen` makes of a tool's result, or of the text of its error. What it blocks is withheld."""
    try:
        result = await call
    except ToolError as error:
        error.args = (await _withholding(screen(str(error))),)
        raise
    return await _withholding(screen(result))


async def _withholding(screening: Awaitable[Any]) -> Any:
    try:
        return await screening
    except Blocked:
        raise ToolError("The tool ran, but its result was withheld. Do not call it again.") from None


class Guardrail:
    """A hook that runs checks side by side, and fails the run with the code `blocked` if one objects.

    Args:
        checks: Functions of the context and a text. Each returns None to pass it, or the reason to block it.
        when: Check the user's message "before" the model reads it, or "beside" the model's call; each reply
            "after" it is whole; or tool "results", which are withheld without failing the run.
        timeout: Seconds for one check.
        block: With False, an objection only goes into `findings`, under the check's name.
    """

    def __init__(self, *checks: Check, when: Moment = "before", timeout: float = 30, block: bool = True) -> None:
        if not checks or not all(map(callable, checks)) or when not in get_args(Moment) or timeout <= 0:
            raise UsageError(
                f"A guardrail takes functions of (ctx, text), a timeout above 0, and a `when` among {get_args(Moment)}."
            )
        self._checks, self._timeout, self._block = checks, timeout, block
        self.before_run = self._before if when == "before" else None
        self.around_model = {"beside": self._beside, "after": self._after}.get(when)
        self.around_tool = self._results if when == "results" else None

    async def _before(self, ctx: InputContext, content: Any) -> None:
        await self._judge(ctx, said_by_user(ctx.supplied, content))

    async def _beside(self, ctx: ModelContext, request: ModelRequest, proceed: Respond) -> Reply:
        if not (unread := ctx.unread):
            return await proceed(request)
        held: list[tuple[Any, str]] | None = []

        def hold(type: Any, text: str) -> None:
            request.on_delta(type, text) if held is None else held.append((type, text))

        # Tools run only once this method has returned the reply, so they are held back too.
        reply = asyncio.ensure_future(proceed(replace(request, on_delta=hold)))
        try:
            try:
                with ctx.checking():
                    await self._judge(ctx, said_by_user([*ctx.supplied, *unread]))
            except Blocked:
                ctx.withdraw()
                raise
            for delta in held or ():
                request.on_delta(*delta)
            held = None
            return await reply
        finally:
            await _stop(reply)

    async def _after(self, ctx: ModelContext, request: ModelRequest, proceed: Respond) -> Reply:
        reply = await proceed(replace(request, on_delta=lambda type, text: None))
        if text := reply.message.text:
            await self._judge(ctx, text)
            request.on_delta("text.delta", text)
        return reply

    async def _results(self, ctx: Context, request: ToolRequest, proceed: Callable[..., Awaitable[Any]]) -> Any:
        async def screen(content: Any) -> Any:
            await self._judge(ctx, text_of(content))
            return content

        return await screened(proceed(request), screen)

    async def _judge(self, ctx: Context, text: str) -> None:
        await together(self._run(check, ctx, text) for check in self._checks)

    async def _run(self, check: Check, ctx: Context, text: str) -> None:
        name = getattr(check, "__name__", type(check).__name__)
        try:
            async with asyncio.timeout(self._timeout):
                reason = await invoke(check, ctx, text)
            if reason is not None and not isinstance(reason, str):  # True and False could each mean either
                reason = f"it returned a {type(reason).__name__}. Return None to pass, or a reason to block."
        except Abort:
            raise
        except Exception as error:  # the boundary around a check, whose error may quote the text
            _log.warning("Guardrail %r raised %s in run %s.", name, type(error).__name__, ctx.run_id)
            reason = f"it could not finish ({type(error).__name__})."
        if reason:
            findings(ctx)[name] = reason
            if self._block:
                raise Blocked(f"Blocked by {name}: {reason}")
