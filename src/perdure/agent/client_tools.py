"""Tools that the caller's own application runs, as in a browser. A call is a question to the user, and as durable."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from perdure.agent.tools import Tool
from perdure.core.errors import ToolError
from perdure.core.history import READ_RESULT
from perdure.core.jsontext import as_text
from perdure.core.messages import Media, content_parts, wire_name
from perdure.core.model import ToolSpec
from perdure.engine import steps
from perdure.engine.attempt import Attempt

RESULT_OF = "result_"
"""With a call's id after it, the id of the question that asks for its result."""


def _elsewhere() -> None: ...


class ClientTool(Tool):
    def __init__(self, spec: ToolSpec) -> None:
        super().__init__(_elsewhere, name=spec.name)
        self.spec = spec

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A stranger's schema is never evaluated: one `pattern` could stall the worker."""
        return arguments

    async def ask(
        self, attempt: Attempt, call_id: str, arguments: dict[str, Any], screen: Callable[[str, Any], Awaitable[Any]]
    ) -> Any:
        """The answer is the result, or `{"error": why}`. Either is the user's words, so it passes `screen`."""
        asked = {"id": RESULT_OF + call_id, "key": call_id, "question": self.name, "arguments": arguments}
        asked |= {"needs": "user"}
        answered = await steps.request(attempt, "question.asked", call_id, asked, attempt.limits.person_seconds)
        if answered.get("expired"):
            raise ToolError("The user's application gave no result in time.")
        answer = answered["answer"]
        if isinstance(answer, dict) and answer.keys() == {"error"}:
            raise ToolError(as_text(await screen(RESULT_OF + call_id, as_text(answer["error"]))))
        # A model server on the inside would fetch the URL, and show the caller what it found.
        if any(isinstance(part, Media) and part.url for part in content_parts(answer)):
            raise ToolError("The result gave a file by URL, which is not allowed.")
        return await screen(RESULT_OF + call_id, answer)


def beside(own: Iterable[Tool], offered: Iterable[Mapping[str, Any]]) -> list[Tool]:
    """An agent's tools, and then each offered one whose name is still free."""
    tools = list(own)
    taken = {READ_RESULT, *(wire_name(tool.name) for tool in tools)}
    for spec in offered:
        if (alias := wire_name(spec["name"])) not in taken:
            taken.add(alias)
            tools.append(ClientTool(ToolSpec(spec["name"], spec["description"], spec["parameters"])))
    return tools
