"""Tools that call the agent's other tools. Each such call is validated, hooked, approved and journalled as any is.

A script holds no worker while one of its calls waits. After a wait or a crash it runs again from the top, and its
finished calls come from the journal. They are matched by their arguments, never by their order.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from perdure.agent.tools import Tool
from perdure.core.history import call_digest
from perdure.core.jsontext import plain
from perdure.core.messages import ToolCall
from perdure.engine.context import Context

if TYPE_CHECKING:
    from perdure.agent.loop import Loop


class Script(Tool):
    """Its function is given a `ScriptContext`. It bounds its own time, and has no effect but through its calls.

    Another script may call it only if it `nests`, which is for one that cannot call that in turn.
    """

    def __init__(self, function: Callable[..., Awaitable[Any]], *, nests: bool = False, **options: Any) -> None:
        super().__init__(function, idempotent=True, **options)
        self.nests = nests


class ScriptContext(Context):
    def __init__(self, loop: "Loop", call: ToolCall, run: Callable[[ToolCall, Tool], Awaitable[None]]) -> None:
        super().__init__(loop.attempt, call.call_id, call.name)
        self._loop, self._run, self._seen = loop, run, Counter[str]()
        self.model = loop.model
        """The agent's, as it was given."""
        started = loop.attempt.journal.find("tool.started", call.call_id)
        assert started
        self.started_at = started.timestamp
        """When the script first began."""

    def find(self, name: str) -> Tool | None:
        """One of the agent's tools, if a script may call it."""
        tool = self._loop.toolbox.find(name)
        return None if isinstance(tool, Script) and not tool.nests else tool

    async def use(self, tool: Tool, arguments: dict[str, Any]) -> dict[str, Any]:
        """Call a tool, which need not be the agent's. Gives the data of its `tool.completed`."""
        call = ToolCall(tool.name, plain(arguments, "arguments"))
        self._seen[digest := call_digest(call.name, call.arguments)] += 1
        call.call_id = f"{self.call_id}_{digest[:16]}_{self._seen[digest]}"
        if not self.attempt.journal.find("tool.completed", call.call_id):
            self._loop.catch_up()  # so that it is known if the same call has just been cut off
            await self._run(call, tool)
        if self._loop.abort:
            raise self._loop.abort
        completed = self.attempt.journal.find("tool.completed", call.call_id)
        assert completed
        return plain(completed.data)  # type: ignore[no-any-return]
