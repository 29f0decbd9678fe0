"""Messages between agents. A message is a child run of its recipient, so it is stored, queued and billed as one."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal, TypedDict, Unpack

from pydantic import Field

from perdure.core.errors import RunCancelled, RunFailed, ToolError, UsageError
from perdure.engine.context import Context
from perdure.engine.program import Program, Workflow
from perdure.teams.members import by_name, described, name_lists
from perdure.teams.tasks import told

Kind = Literal["request", "response", "command", "result", "event", "broadcast", "error"]
Priority = Literal["critical", "high", "normal", "low"]
_REPLIES: dict[str, Kind] = {"request": "response", "command": "result"}


class Delivery(TypedDict, total=False):
    priority: Priority | None
    """Its place in the queue. The default is that of the sender's run."""
    timeout: float | timedelta | None
    """Seconds until the recipient is stopped, and the reply is an error with the code `deadline`."""


@dataclass(frozen=True, slots=True)
class Envelope:
    id: str
    """The run that handles the message. A reply has the id of what it answers."""
    kind: Kind
    sender: str
    recipient: str
    content: Any
    """Of an error, its `code` and `message`."""
    topic: str | None = None

    @classmethod
    def received(cls, ctx: Context) -> "Envelope | None":
        """The message that this run handles, if it was started by one."""
        about = ctx.envelope.get("message")
        return cls(ctx.run_id, recipient=ctx.program, content=ctx.input, **about) if about else None


class Post(Workflow):
    """Who may be sent messages. Workflows call its methods, and an agent has it among its tools.

    Args:
        members: Agents and workflows, or the names of those that are registered apart.
        topics: By topic, the names of the members that get its broadcasts.
    """

    def __init__(self, name: str, members: Iterable[Any], *, topics: Mapping[str, Iterable[str]] | None = None) -> None:
        given = [members] if isinstance(members, str) else list(members)
        named = [member for member in given if isinstance(member, str)]
        self._programs = by_name(name, [m for m in given if not isinstance(m, str)], may_be_empty=bool(named))
        self.members: dict[str, Program | str] = {**{member: member for member in named}, **self._programs}
        self.topics = name_lists("topics", topics or {}, self.members)

        async def deliver(
            ctx: Context,
            kind: Literal["request", "command", "event", "broadcast"],
            to: str,
            content: Any,
            priority: Priority | None = None,
            timeout_seconds: Annotated[float, Field(gt=0, le=30 * 86_400)] | None = None,
        ) -> Any:
            try:
                sent = await getattr(self, kind)(ctx, to, content, priority=priority, timeout=timeout_seconds)
            except UsageError as error:
                raise ToolError(str(error)) from None
            if kind not in _REPLIES:
                return {"sent_to": [each.recipient for each in sent] if kind == "broadcast" else [to]}
            reply = told(sent.content) if sent.kind == "error" else sent.content
            return {"kind": sent.kind, "from": to, "content": reply}

        if all(
            getattr(member, "converses", True) is True and not isinstance(member, Workflow)
            for member in self.members.values()
        ):
            deliver.__annotations__["content"] = str
        roster = "\n".join([described(self._programs.values()), *(f"- {member}" for member in named)]).strip()
        deliver.__doc__ = (
            "Send a message. A request or a command waits for the reply; an event or a broadcast does not.\n\n"
            f"The recipients are:\n{roster}\n\nThe topics are: {', '.join(self.topics) or 'none'}.\n\n"
            "Args:\n    to: A recipient, or for a broadcast a topic.\n    content: All that the recipient will see."
        )
        super().__init__(deliver, name)

    def related(self) -> Iterator[Program]:
        return iter(self._programs.values())

    async def request(self, ctx: Context, to: str, content: Any, **delivery: Unpack[Delivery]) -> Envelope:
        """Ask, and wait for a `response` or an `error`."""
        return await self._send(ctx, "request", to, content, delivery)

    async def command(self, ctx: Context, to: str, content: Any, **delivery: Unpack[Delivery]) -> Envelope:
        """Have something done, and wait for a `result` or an `error`."""
        return await self._send(ctx, "command", to, content, delivery)

    async def event(self, ctx: Context, to: str, content: Any, **delivery: Unpack[Delivery]) -> Envelope:
        """Tell one member, and go on. Returns what was sent."""
        return await self._send(ctx, "event", to, content, delivery)

    async def broadcast(self, ctx: Context, topic: str, content: Any, **delivery: Unpack[Delivery]) -> list[Envelope]:
        """Tell every member of a topic but the sender, and go on. Returns what was sent."""
        if topic not in self.topics:
            raise UsageError(f"There is no topic {topic!r}. The topics are: {', '.join(self.topics) or 'none'}.")
        sender = await self._sender(ctx)
        return [
            await self._send(ctx, "broadcast", to, content, delivery, topic)
            for to in self.topics[topic]
            if to != sender
        ]

    async def _sender(self, ctx: Context) -> str:
        """As a tool, it sends in the name of the agent that called it."""
        return (await ctx.get_run(ctx.parent)).program if ctx.program == self.name and ctx.parent else ctx.program

    async def _send(
        self, ctx: Context, kind: Kind, to: str, content: Any, delivery: Delivery, topic: str | None = None
    ) -> Envelope:
        """Returns the reply, if this kind has one, and else what was sent."""
        if to not in self.members:
            raise UsageError(f"There is no recipient {to!r}. The recipients are: {', '.join(self.members)}.")
        envelope = {"message": {"kind": kind, "sender": (sender := await self._sender(ctx)), "topic": topic}}
        child = await ctx.spawn(self.members[to], content, key=f"{kind} {to}", envelope=envelope, **delivery)
        if kind not in _REPLIES:
            return Envelope(child.id, kind, sender, to, content, topic)
        try:
            return Envelope(child.id, _REPLIES[kind], to, sender, await child)
        except (RunFailed, RunCancelled) as error:
            return Envelope(child.id, "error", to, sender, {"code": error.code, "message": str(error)})
