"""The agent loop. It decides what to do next from its journal alone, so resuming is the same as going on."""

import asyncio
from collections.abc import Awaitable, Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

from perdure import models
from perdure.agent.calls import Call
from perdure.agent.client_tools import beside
from perdure.agent.hooks import Hooks, InputContext
from perdure.agent.replies import Exchange, back_off
from perdure.agent.tool_search import crowded, shortlist
from perdure.agent.tools import Tool, tools_from
from perdure.core.errors import Abort, PerdureError, ToolError
from perdure.core.events import Event
from perdure.core.history import READ_RESULT, Transcript, page_of, result_content
from perdure.core.jsontext import clean, dumps, plain
from perdure.core.messages import Message, ToolCall, content_to_json
from perdure.engine import steps
from perdure.engine.branch import Raised, current_step
from perdure.engine.context import Context
from perdure.engine.threads import invoke
from perdure.store import reads

if TYPE_CHECKING:
    from perdure.agent.agent import Agent

_STUCK = "This call has now given the same result three times in a row. Unless you are waiting for a change, move on."
_SMALL_RESULT_CHARS = 1_000


def _turns_input_away(event: Event) -> bool:
    return (event.type, event.key) == ("step.failed", "before_run#1") or "withdrawn" in event.data


class Loop:
    """One attempt at an agent's run."""

    def __init__(self, agent: "Agent[Any]", ctx: Context) -> None:
        self.agent, self.hooks, self.attempt = agent, agent.hooks, ctx.attempt
        self.ctx, self.model = ctx, ctx.attempt.queued.get("model") or agent.model
        self.transcript = Transcript(checked_only=bool(self.hooks.at["before_run"]))
        self.toolbox = agent.toolbox
        self.parallel_calls = asyncio.Semaphore(self.attempt.limits.parallel_calls)
        self.failures: list[Event] = []
        """The model calls that have failed since the last reply."""
        self.abort: Abort | None = None
        """What a tool or its hooks raised to end the run. Calls that are executing finish first."""
        self.executing = 0
        self.reader: Tool | None = None
        self._folded = self._rounds = self._repairs = self._replies = 0
        self._configured: dict[str, Any] = {}
        self._tools_are_fresh = False
        self._tools_hooks: dict[str, tuple[object, ...]] = {}
        self._recalled: str | None = None
        self._offered = self.attempt.queued.get("client_tools", ())

    async def run(self) -> Any:
        attempt, transcript = self.attempt, self.transcript
        current_step.set("agent")
        attempt.state.restore()
        for hook in self.hooks.at["budgets"]:
            for budget in await invoke(hook, self.ctx) or ():
                budget.apply(self.ctx)
        if (run := attempt.run).conversation and run.turn:
            for event in await attempt.read(reads.history, run.tenant, run.user_id, run.conversation, run.turn):
                transcript.apply(event)
        while True:
            if models.directory:
                await models.directory.prepare(self.model)
            self.catch_up()
            self._check_bounds()
            if transcript.calls:
                await self._call_tools()
            elif self.hooks.at["before_run"] and (new := [m for m in transcript.inbox if not m.checked]):
                await self._hook_step("before_run", new[0].step, new[0].content, content_to_json)
            elif transcript.inbox or not transcript.answer:
                await self._ask_model()
            else:
                output = await self._finish(transcript.answer)
                self.catch_up()
                if not transcript.inbox:  # a message may have come while the hooks ran
                    return output

    @property
    def supplied(self) -> list[Message]:
        """What came with the input for the model to read. Whatever an end user may have written is in their name."""
        supplied = self.transcript.supplied
        if self.attempt.queued.get("history_is_claimed"):
            supplied = [message if message.role == "user" else Message.user(message.text) for message in supplied]
        return [*supplied, Message.user(dumps(self._offered))] if self._offered else supplied

    async def screen(self, key: str, words: Any) -> Any:
        """Pass through the `before_run` hooks what a user says to the model by way of a tool call's result."""
        if not self.hooks.at["before_run"]:
            return words
        try:
            return await self._hook_step("before_run", f"before_run:{key}", words, content_to_json)
        except PerdureError:
            raise ToolError("What the user's application sent was withheld. Do not call it again.") from None

    def catch_up(self) -> None:
        events = self.attempt.journal.events
        inherited = self.attempt.queued.get("inherited", 0)  # a retry or a fork starts its counts afresh
        for event in events[self._folded :]:
            self.transcript.apply(event)
            own = (event.seq or 0) > inherited
            if self._offered and _turns_input_away(event):  # they may be the reason, and a fork would not check them
                self._offered = ()
            if event.type == "model.completed":
                self.failures, self._replies = [], self._replies + 1
                self._repairs += own and "feedback" in event.data
                self._rounds += own and (bool(self.transcript.calls) or event.data["stop"] == "paused")
            elif event.type == "model.failed" and own:
                self.failures.append(event)
            elif event.type == "agent.configured":
                self._configured = event.data
            elif own and "aborts" in event.data and event.type == "tool.completed":
                self.abort = Abort(event.data["error"]["message"], code=event.data["error"]["code"])
        self._folded = len(events)

    def _check_bounds(self) -> None:
        agent = self.agent
        if self.abort:
            raise self.abort
        if self._rounds > agent.max_rounds:
            raise PerdureError(
                f"The model still wants tools after {agent.max_rounds} rounds. Raise max_rounds, or narrow the task.",
                code="max_rounds",
            )
        if self._repairs > agent.max_repairs:
            raise PerdureError(
                f"The model gave no valid output in {self._repairs} tries. {self.transcript.messages[-1].text}",
                code="invalid_output",
            )

    async def _ask_model(self) -> None:
        if self.failures:
            await back_off(self, self.failures[-1])
        await self._find_tools()
        instructions = self.agent.instructions
        if not isinstance(instructions, str):
            instructions = clean(await invoke(instructions, self.ctx) or "")
        if memory := self.agent.memory:
            if self._recalled is None:
                said = [*self.transcript.said[-1], *self.transcript.prompt()[len(self.transcript.messages) :]]
                self._recalled = await memory.recalled(self.ctx, "\n".join(message.text for message in said))
            instructions = f"{instructions}\n\n{self._recalled}".strip()
        configured: dict[str, Any] = {"instructions": instructions, "tools": self.toolbox.described}
        if self.hooks.at["after_run"] != self.agent.hooks.at["after_run"]:  # which no reader of the run could know
            configured["rewrites_output"] = True
        if configured != self._configured:
            self.attempt.record("agent.configured", configured)
        await Exchange(self, instructions).run()

    async def _find_tools(self) -> None:
        self._tools_are_fresh = True
        agent, tools, overflow = self.agent, self.agent.toolbox.tools, self.transcript.overflow
        if agent.sources or overflow or self._offered or crowded(tools):
            tools = tools + await tools_from(agent.sources, self.ctx)
            if overflow and all(tool.name != READ_RESULT for tool in tools):
                self.reader = self.reader or Tool(self._read_result, name=READ_RESULT, idempotent=True)
                tools.append(self.reader)
            self.toolbox = shortlist(beside(tools, self._offered) if self._offered else tools, self.transcript.messages)
        if self.toolbox.hooks and not self.toolbox.hooks.items() <= self._tools_hooks.items():
            self._tools_hooks |= self.toolbox.hooks  # they stay, as the answer may rest on a tool that is gone
            self.hooks = Hooks(chain(*self._tools_hooks.values())).around(agent.hooks)

    async def _call_tools(self) -> None:
        if not self._tools_are_fresh:
            await self._find_tools()
        calls: list[Callable[[], Awaitable[None]]] = []
        barrier: list[str] = []
        earlier: list[str] = []
        for call_id, call in self.transcript.calls.items():
            tool = self.toolbox.find(call.name)
            sequential = bool(tool and tool.sequential)
            if call_id not in self.transcript.results:
                calls.append(Call(self, call, list(earlier if sequential else barrier)).run)
            earlier.append(call_id)
            if sequential:  # all of them: a barrier that was refused ends without waiting for those before it
                barrier = list(earlier)
        if len(calls) == 1:
            await calls[0]()
            return
        for result in await self.attempt.gather(calls):
            if isinstance(result, Raised):
                raise result.error

    def complete(self, call: ToolCall, outcome: dict[str, Any]) -> None:
        """Record a call's result, with what the model should know besides."""
        data = {"call_id": call.call_id, **outcome}
        size = len(text := result_content(outcome["result"])[0])
        if size > _SMALL_RESULT_CHARS and size > (shown := self._result_chars()) and call.name != READ_RESULT:
            data["shown"] = shown
        if self._is_stuck(call, text):
            data["note"] = _STUCK
        self.attempt.record("tool.completed", data)

    def _is_stuck(self, call: ToolCall, text: str) -> bool:
        """Whether the two rounds before this one each had the same call with the same result."""
        if len(before := self.transcript.messages[-5:-1]) < 4:
            return False
        for asked, told in before[2:], before[:2]:
            pairs = zip(asked.calls, told.results, strict=False)
            said = [r.text for c, r in pairs if c.arguments == call.arguments and c.name == call.name]
            if not any(each.removesuffix(f"\n\n{_STUCK}") == text for each in said):
                return False
        return True

    def _result_chars(self) -> int:
        """A quarter of the model's window, at about four characters a token, if that is under the limit."""
        window = models.context_window(models.resolve(self.model))
        return min(self.attempt.limits.tool_result_chars, window or self.attempt.limits.tool_result_chars)

    async def _read_result(self, call_id: str, offset: int = 0) -> str:
        """Read on in a tool result that was too long to show whole."""
        if call_id not in self.transcript.overflow:
            raise ToolError(f"Only these results have more to read: {', '.join(self.transcript.overflow)}.")
        return page_of(call_id, self.transcript.overflow[call_id], max(offset, 0), self._result_chars())

    async def _finish(self, answer: Message) -> Any:
        if not self._tools_are_fresh:  # for their hooks
            await self._find_tools()
        output = self.agent.output
        said = output.extract(answer.text) if output else answer.text
        value = output.read(said) if output else said
        stored = output.dump(value) if output else value
        if self.hooks.at["after_run"]:
            changed = await self._hook_step(
                "after_run", f"after_run#{self._replies}", value, output.dump if output else plain
            )
            if changed != stored:
                return changed
        # The caller's value is validated from the model's own JSON, so that no validator applies twice.
        self.attempt.ending = {} if said == stored else {"said": said}
        return stored

    async def _hook_step(self, point: str, key: str, value: Any, dump: Callable[[Any], Any]) -> Any:
        """Pass a value through the hooks of a point, once. One that returns None leaves it as it is."""
        methods = self.hooks.at[point]
        ctx = InputContext(self.attempt, self.supplied) if point == "before_run" else self.ctx

        async def apply() -> Any:
            result = plain(value) if point == "before_run" else value
            for method in methods if point == "before_run" else reversed(methods):
                changed = await invoke(method, ctx, result)
                result = result if changed is None else changed
            return plain(dump(result))

        journal = self.attempt.journal
        ended = journal.find("step.completed", key) or journal.find("step.failed", key)
        ended = ended or await steps.perform(self.attempt, {"key": key, "name": point}, apply)
        if ended.type == "step.failed":
            raise steps.blame(PerdureError(ended.data["error"]["message"], code=ended.data["error"]["code"]), key)
        return ended.data["result"]
