"""One tool call, from the model's request to its recorded result. No call is run twice behind anyone's back.

The order is: validate, hooks, approval, the calls it must follow, commit `tool.started`, the body.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from perdure.agent.arguments import with_excluded
from perdure.agent.client_tools import ClientTool
from perdure.agent.hooks import ToolRequest, through
from perdure.agent.scripts import Script, ScriptContext
from perdure.agent.tools import Approval, Needs, Tool
from perdure.core.errors import Abort, Denied, OutcomeUnknown, ToolError, UsageError
from perdure.core.events import CANCELLED_RESULT, UNKNOWN_RESULT
from perdure.core.failures import describe
from perdure.core.history import call_digest
from perdure.core.jsontext import clean, dumps, plain
from perdure.core.messages import ToolCall, content_to_json
from perdure.engine import steps, taps
from perdure.engine.branch import FAILURES, current_step, is_interruption
from perdure.engine.children import child_report, enlist, new_child, start_child
from perdure.engine.context import Context
from perdure.engine.journal import log
from perdure.engine.program import Program, Workflow
from perdure.engine.threads import invoke

if TYPE_CHECKING:
    from perdure.agent.loop import Loop

_REPEAT = "An earlier call with these arguments was cut off, and may have taken effect."


class _Edited(BaseException):
    """An operator changed the arguments, so the call starts again. Hooks must not catch this."""


class Call:
    def __init__(self, loop: "Loop", call: ToolCall, follows: Sequence[str] = (), tool: Tool | None = None) -> None:
        self._chosen = tool
        """Given by a script. A model's call is looked up by its name."""
        self._loop, self._attempt, self._call, self._follows = loop, loop.attempt, call, follows
        self._id = call.call_id
        self._ctx = Context(loop.attempt, call.call_id, call.name)
        self._starts = len(loop.transcript.starts.get(call.call_id, ()))
        self._in_doubt = False
        """Whether the tool has started, is not safe to repeat, and has not been seen to end."""
        self._entered = self._returned = False
        self._arguments = call.arguments
        self._child = loop.attempt.journal.find("child.started", call.call_id)
        self._first_approval_id = call.call_id
        self._edit: dict[str, Any] | None = None

    async def run(self) -> None:
        outer = current_step.set(self._id)
        try:
            try:
                outcome = {"outcome": "ok", "result": await self._attempt_call()}
                self._attempt.state.save()
            except FAILURES as error:  # the boundary around a tool and its hooks
                if is_interruption(error):
                    raise
                self._attempt.state.save_if_possible()
                outcome = self._failure(error)
                if isinstance(error, Abort):
                    self._loop.abort = self._loop.abort or error
                    outcome |= {"error": describe(error), "aborts": True}
            if self._edit is not None:  # or the model would report what it asked for
                outcome["note"] = f"An operator changed the arguments to {dumps(self._edit)}."
            self._loop.complete(self._call, outcome)
        finally:
            current_step.reset(outer)
            self._leave()
        if self._loop.abort and not self._loop.executing:  # the others may be waiting for a person, for days
            self._attempt.fail(self._loop.abort)
            self._attempt.check()

    def _leave(self) -> None:
        if self._entered:
            self._entered = False
            self._loop.executing -= 1
            self._attempt.leave()

    async def _attempt_call(self) -> Any:
        call, tool = self._call, self._chosen or self._loop.toolbox.find(self._call.name)
        if self._starts and not self._child and not (tool and tool.idempotent):
            self._doubt(tool)
        if call.problem:
            raise ToolError(call.problem)
        if not tool:
            if self._child:
                return await self._await_child()
            names = ", ".join(tool.name for tool in self._loop.toolbox.tools) or "none"
            raise ToolError(f"There is no tool named {call.name!r}. The tools are: {names}.")
        self._tool = tool
        while True:
            try:
                return await self._through_hooks()
            except _Edited:
                pass
            except OutcomeUnknown:
                if not (self._in_doubt and self._entered):
                    raise
                self._doubt(tool)
                self._leave()

    def _doubt(self, tool: Tool | None) -> None:
        """The call was cut off. Raises unless an operator is to be asked whether to run it again."""
        self._in_doubt = True
        if not tool or tool.on_unknown == "tell":
            raise OutcomeUnknown(UNKNOWN_RESULT)
        # A new id, so that a late click on the first approval cannot release the second run.
        self._first_approval_id = f"{self._id}-{self._starts + 1}"

    async def _through_hooks(self) -> Any:
        self._edit = self._follow_edits(self._id)[1] if self._edit is None else self._edit
        self._approval_id, self._seen_edit, self._ask_again = self._follow_edits(self._first_approval_id)
        self._edit = self._edit if self._seen_edit is None else self._seen_edit
        self._bind(self._call.arguments if self._edit is None else self._edit)
        arounds = self._loop.hooks.at["around_tool"]
        if not arounds or self._tool is self._loop.reader:  # which pages a result that the hooks have seen
            return await self._proceed(ToolRequest(self._id, self._tool.name, self._arguments, self._tool))
        names = self._loop.toolbox.names
        request = ToolRequest(self._id, self._tool.name, plain(self._arguments), self._tool, tool_names=names)
        return self._stored(await through(arounds, self._ctx, request, self._proceed))

    def _follow_edits(self, first_id: str) -> tuple[str, dict[str, Any] | None, dict[str, Any] | None]:
        """An edit that is not valid decides nothing, so another approval takes the place of that one.

        Returns the id of the approval that stands, its edit, and its request if it takes another's place.
        """
        find, id, again, tries = self._attempt.journal.find, first_id, None, 1
        while (decided := find("approval.decided", id)) and "arguments" in decided.data:
            try:
                self._tool.bind(decided.data["arguments"])
            except ToolError as error:
                asked, tries = find("approval.requested", id), tries + 1
                assert asked
                id, problem = f"{first_id}-edit{tries}", str(error).removesuffix(" Correct them and call again.")
                again = asked.data | {"call_id": id, "reason": f"An edit was refused. {problem}"}
            else:
                return id, decided.data["arguments"], again
        return id, None, again

    def _bind(self, given: dict[str, Any]) -> None:
        self._given, self._keywords = given, self._tool.bind(given)
        try:
            self._arguments = plain(self._keywords, "arguments")
            if self._tool.excludes:
                named = {self._tool.aliases.get(name, name): value for name, value in given.items()}
                self._arguments = {key: with_excluded(item, named.get(key)) for key, item in self._arguments.items()}
        except UsageError:  # a validator made something that is not JSON
            self._arguments = given

    async def _proceed(self, request: ToolRequest) -> Any:
        if self._in_doubt and self._entered:  # a hook tries again after a timeout
            raise OutcomeUnknown(UNKNOWN_RESULT)
        if self._child:
            return await self._await_child()
        if request.arguments != self._arguments:
            self._bind(plain(request.arguments, "arguments"))
        for recheck in request.rechecks:
            request = await recheck(self._ctx, replace(request, name=self._tool.name, arguments=plain(self._arguments)))
        if self._tool is not self._loop.reader:
            await self._get_approval(request)
        for earlier in self._follows:
            await self._attempt.wait("tool.completed", earlier)
        if self._tool.program:
            return await self._start_child(self._tool.program)
        if isinstance(self._tool, ClientTool):
            return await self._tool.ask(self._attempt, self._id, self._arguments, self._loop.screen)
        if isinstance(self._tool, Script):
            return self._stored(await self._run_script())
        async with self._loop.parallel_calls:
            if self._loop.abort:
                raise Denied(CANCELLED_RESULT)
            if not self._entered:
                await self._attempt.enter(holding=self._loop.parallel_calls)
                self._entered = True
                self._loop.executing += 1
            self._record_start()
            # Commit first: after a crash, this event is the only sign that the tool may have run.
            await self._attempt.commit()
            return self._stored(await self._run_body())

    def _record_start(self) -> None:
        self._starts += 1
        self._attempt.record(
            "tool.started", {"call_id": self._id, "name": self._tool.name, "arguments": self._arguments}
        )

    # Approval

    async def _get_approval(self, request: ToolRequest) -> None:
        attempt = self._attempt
        asked = attempt.journal.find("approval.requested", self._approval_id)
        data = asked.data if asked else self._ask_again or await self._approval_needed(request)
        if not data:
            return
        decision = await steps.request(
            attempt, "approval.requested", self._approval_id, data, attempt.limits.person_seconds
        )
        if not decision["approved"]:
            if (reason := decision.get("reason")) and data["needs"] == "user" and not decision.get("expired"):
                try:
                    reason = await self._loop.screen(self._approval_id, reason)
                except ToolError:
                    reason = None
            why = f" The reason: {reason}" if reason else ""
            raise Denied(f"This call was not approved, and did not run.{why}")
        if "arguments" in decision:
            if self._seen_edit is None:
                raise _Edited
        elif data["arguments"] != self._arguments:  # hooks or defaults changed since: run what was approved
            self._bind(data["arguments"])

    async def _approval_needed(self, request: ToolRequest) -> dict[str, Any] | None:
        tool, reason = self._tool, request.reason
        demands = [
            await self._demand(rule) for rule in (tool.approval, self._loop.agent.approval, request.approval) if rule
        ]
        unknown = self._loop.transcript.unknown
        if self._in_doubt:
            demands, reason = [True], "This call was cut off, and may have taken effect. Approving runs it again."
        elif unknown and not tool.idempotent:
            digests = {call_digest(tool.name, arguments) for arguments in (self._arguments, self._given)}
            if doubts := [unknown[digest] for digest in digests if digest in unknown]:
                if any(doubts) and not any(demands):
                    raise Denied(f"{_REPEAT} It was not run again. Check by other means, or tell the user.")
                demands, reason = [*demands, "user"], _REPEAT
        if not any(demands):
            return None
        needs = "operator" if True in demands else "user"
        data = {"call_id": self._approval_id, "name": tool.name, "arguments": self._arguments, "needs": needs}
        return data | {"reason": clean(reason)} if reason else data

    async def _demand(self, rule: Approval) -> Needs:
        needs = await invoke(rule, self._ctx, plain(self._arguments)) if callable(rule) else rule
        return "user" if needs == "user" else bool(needs)

    # The body

    async def _run_body(self) -> Any:
        tool = self._tool
        keywords = self._keywords | {tool.signature.context: self._ctx} if tool.signature.context else self._keywords
        seconds = tool.timeout or self._attempt.limits.tool_seconds
        for tried in range(tool.retries + 1):
            if tried:
                await asyncio.sleep(min(0.1 * 2 ** (tried - 1), 5))
            self._in_doubt, timer = not tool.idempotent, asyncio.timeout(seconds)
            try:
                async with timer:
                    result = await invoke(taps.outside(self._attempt, self._id, tool.function), **keywords)
            except (Exception, SystemExit) as error:
                if timer.expired() and self._in_doubt:  # a thread cannot be stopped, nor a request unsent
                    raise OutcomeUnknown(UNKNOWN_RESULT) from None
                self._in_doubt = False
                if tried < tool.retries and not isinstance(error, ToolError | Abort):
                    continue
                if timer.expired():
                    raise ToolError(f"The tool did not finish within {seconds:g} seconds.") from None
                raise
            self._in_doubt, self._returned = False, True
            return result
        raise AssertionError("unreachable")

    async def _run_script(self) -> Any:
        """It is not counted as in flight, or the run could not park while one of its calls waits."""
        if not self._starts:
            self._record_start()
            await self._attempt.commit()
        ctx = ScriptContext(self._loop, self._call, lambda call, tool: Call(self._loop, call, tool=tool).run())
        return await self._tool.function(**self._keywords | {self._tool.signature.context or "ctx": ctx})

    async def _start_child(self, program: Program) -> Any:
        attempt = self._attempt
        name = await enlist(attempt, program)
        if isinstance(program, Workflow):
            input = program.input_for(self._tool.aliased(self._given))
        else:
            input = self._arguments["input"]
        child = new_child(attempt, self._id, name, {"input": attempt.scope.first_input(name, input)})
        await attempt.enter()
        attempt.leave()
        self._record_start()
        self._child = await start_child(attempt, child)
        return await self._await_child()

    async def _await_child(self) -> Any:
        assert self._child
        report = await child_report(self._attempt, self._child)
        if report["status"] == "completed":
            return plain(report["output"])
        if report.get("in_doubt") or report.get("error", {}).get("code") == OutcomeUnknown.code:
            raise OutcomeUnknown(UNKNOWN_RESULT)
        if report["status"] == "cancelled":
            raise ToolError("The task was cancelled.")
        error = report["error"]
        raise ToolError(error["message"] if error["code"] == ToolError.code else f"The task failed ({error['code']}).")

    # The result

    def _stored(self, result: Any) -> Any:
        try:
            return plain(content_to_json(result), "result")
        except UsageError as error:
            log.warning("Tool %r: %s", self._call.name, error)
            raise ToolError(
                f"The tool ran, but its result ({type(result).__name__}) is not JSON. Do not call it again."
            ) from None

    def _failure(self, error: BaseException) -> dict[str, Any]:
        if self._in_doubt or isinstance(error, OutcomeUnknown):
            return {"outcome": "unknown", "result": UNKNOWN_RESULT}
        if isinstance(error, ToolError):
            return {"outcome": "denied" if isinstance(error, Denied) else "error", "result": clean(str(error))}
        failure = describe(error)
        if not isinstance(error, Abort):
            log.warning("Tool %r failed.\n%s", self._call.name, failure.get("traceback", failure["message"]))
        # The text of an unexpected exception may hold anything, so the model gets only its type.
        said = "The tool ran, but its result was withheld" if self._returned else "The tool failed"
        return {"outcome": "error", "result": f"{said} ({failure['type']}).", "error": failure}
