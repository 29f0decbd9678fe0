"""What one caller may do. Every route and protocol starts, reads and decides runs through this, and nothing else."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Unpack

from perdure.agent.client_tools import RESULT_OF
from perdure.api import limits
from perdure.api.http import Frame, Frames, Problem, Request
from perdure.api.visibility import View
from perdure.api.withholding import Withholding
from perdure.core.audience import CLOSED, Audience, Identity
from perdure.core.errors import Conflict, Forbidden, NotFound, RateLimited, UsageError
from perdure.core.events import Event
from perdure.core.ids import check_name
from perdure.core.jsontext import dumps
from perdure.core.messages import Media, content_to_json
from perdure.engine.program import Program
from perdure.engine.run import Pending, Run
from perdure.engine.runtime import Runtime
from perdure.engine.submitting import SubmitOptions
from perdure.engine.threads import invoke
from perdure.store import owned, requests, rows, submissions
from perdure.store.owned import Owner
from perdure.store.rows import RunRow
from perdure.store.transaction import Transaction

if TYPE_CHECKING:
    from perdure.api.app import Api

_FREE_ANSWER_CHARS = 2**16
_GATHER_SECONDS = 0.001


@dataclass
class Call:
    api: "Api"
    request: Request
    caller: Identity | None
    """None only on a public route."""
    raw_body: bytes = b""
    """Only while the handler runs, for one that must read numbers exactly."""

    @property
    def identity(self) -> Identity:
        assert self.caller
        return self.caller

    @property
    def runtime(self) -> Runtime:
        return self.api.runtime

    @cached_property
    def withholding(self) -> Withholding | None:
        """None, unless this is an operator in metadata-only mode."""
        return Withholding(self.identity) if self.runtime.metadata_only and self.identity.operator else None

    def withholds(self, user: str) -> bool:
        """Whether this user's words are kept from the caller."""
        return bool(self.withholding and not self.withholding.is_user(user))

    @property
    def author(self) -> str:
        """Whose its ratings are."""
        return f"operator:{self.identity.user}" if self.identity.operator else "user"

    @property
    def manages(self) -> bool:
        return self.identity.operator and not self.identity.tenant

    def check_manages(self) -> None:
        if not self.manages:
            raise Forbidden("This concerns every tenant, so it takes an operator who is not confined to one.")

    # Owners

    def reach(self, user: str | None = None, tenant: str | None = None) -> Owner:
        """Whose data a query may touch. An operator may narrow it; anybody else has only their own."""
        identity = self.identity
        if (not identity.operator and user not in (None, identity.user)) or (
            tenant not in (None, identity.tenant) and (identity.tenant or not identity.operator)
        ):
            raise Forbidden("Only an operator may act for another user or tenant.")
        if not identity.operator:
            return Owner(identity.tenant or "", identity.user)
        return Owner(identity.tenant or tenant or ("" if user else None), user)

    def owner(self, user: str | None = None, tenant: str | None = None) -> tuple[str, str]:
        """The one tenant and user that something new or named belongs to. An operator's own have no user."""
        reach = self.reach(user or (self.identity.user if self.identity.owns_runs and not tenant else None), tenant)
        return reach.tenant or "", reach.user_id or ""

    # Programs

    def audience(self, name: str) -> Audience:
        return getattr(self.runtime.programs.get(name), "audience", CLOSED)

    def converses(self, name: str) -> bool:
        return getattr(self.runtime.programs.get(name), "converses", False)

    async def may_run(self, name: str) -> bool:
        identity, access = self.identity, self.audience(name).access
        if identity.operator or access == "anyone":
            return name in self.runtime.programs
        if callable(access):
            return not identity.anonymous and await invoke(access, identity) is True
        return access == "users" and not identity.anonymous

    async def program(self, name: str) -> Program:
        """A program that the caller may not run looks like one that is not there."""
        if not await self.may_run(name):
            raise NotFound(f"There is no agent {name!r} that you may run. GET /agents lists them.")
        return self.runtime.programs[name]

    async def programs(self) -> list[Program]:
        """Those to show the caller. One that only serves another, such as a memory's extractor, is left out."""
        listed = [each for _, each in sorted(self.runtime.programs.items()) if not getattr(each, "internal", False)]
        return [program for program in listed if await self.may_run(program.name)]

    # Starting runs

    async def admit(self, kind: limits.Kind, amount: int = 1) -> None:
        api = self.api
        place = api.identities.place(self.request.address) if not self.caller or self.caller.anonymous else ""
        await limits.admit(api.limiter, api.settings.quota, kind, self.caller, place, amount)

    def check_model(self, model: str | None) -> None:
        if model is not None and model not in self.api.settings.models:
            raise Forbidden(f"The model {model!r} is not on this server's allowlist.", code="model_not_allowed")

    async def content(self, content: Any, files: Sequence[str] = ()) -> Any:
        """What the caller says, with its uploaded files attached."""
        content = content_to_json(content)
        # A model server on the inside would fetch the URL, and show the caller what it found.
        if not self.identity.operator and any("url" in file for file in _files(content)):
            raise UsageError("A file cannot be given by URL. Upload it, or send its bytes.")
        attached, size = [], 0
        for file_id in files:
            file, base64 = await self.runtime.read(owned.file, self.reach(), file_id)
            if (size := size + file.size) > self.api.settings.file_bytes:
                raise Problem(
                    413, "too_large", f"One message's files may total {self.api.settings.file_bytes:,} bytes."
                )
            attached.append(Media(file.media_type, base64, name=file.name))
        if size:
            await self.admit("upload", size)  # each message stores its own copy
        said = content if isinstance(content, list) else [content] if content else []
        return [*said, *attached] if attached else content

    def redacted(self, name: str, words: Any) -> Any:
        """What to store of words that a model will read, and that are no message."""
        redact = getattr(self.runtime.programs.get(name), "redact", None)
        return redact(words) if redact and words else words

    async def start(self, name: str, input: Any, files: Sequence[str] = (), **options: Unpack[SubmitOptions]) -> Run:
        await self.program(name)
        self.check_model(options.get("model"))
        tenant, user = self.owner(options.get("user"), options.get("tenant"))
        if options.get("on_busy") == "steer":
            self.check_converses(name)
        try:
            await self.admit("message")
        except RateLimited:
            # A client that lost the answer to its last allowed message must still learn which run it got.
            if (key := options.get("idempotency_key")) is None:
                raise
            earlier = await self.runtime.read(submissions.run_of_key, tenant, user, check_name("key", key), key)
            if not earlier:
                raise
        options |= {"tenant": tenant or None, "user": user or None, "uploads": files}
        options["ambient"], options["headers"] = self.request.metadata, self.request.headers
        options["by"] = self.withholding.mark if self.withholding else None
        options["guard"] = limits.executing_guard(self.api.settings.quota, self.identity)
        content = await self.content(input, files)
        try:
            run = await self.runtime.submit(name, content, **options)
        except RateLimited:
            await self.admit("message", -1)  # or trying again when told to would use up the day's messages
            raise
        self.api.turns.nudge()
        return run

    @asynccontextmanager
    async def paying(self, kind: limits.Kind, amount: int = 1) -> AsyncIterator[None]:
        await self.admit(kind, amount)
        try:
            yield
        except (RateLimited, Conflict):  # the caller is told to try again, which must not use up the day's allowance
            await self.admit(kind, -amount)
            raise

    async def steerable(self, run_id: str) -> RunRow:
        """A run that the caller may make do more work: by a message, a retry or a fork."""
        row = await self.row(run_id)
        self.check_converses(row.program)
        if not self.identity.operator:
            await self.program(row.program)
        return row

    async def succeed(self, row: RunRow, start: Callable[[Run], Awaitable[Run]]) -> Run:
        """Retry or fork a run. That is a message, and stores another copy of the files that the run was given."""
        run = self.runtime.handle(row)
        run.guard = limits.executing_guard(self.api.settings.quota, self.identity)
        async with self.paying("message"):
            size = 0 if self.identity.operator else await self.runtime.read(_given_bytes, row.id)
            async with self.paying("upload", size):
                return await start(run)

    def check_converses(self, name: str) -> None:
        """A workflow may trust its messages, and its fork would reuse what an operator answered."""
        if not (self.identity.operator or self.converses(name)):
            raise Forbidden("Only an operator may do this to a workflow.")

    # Reading runs

    async def row(self, run_id: str) -> RunRow:
        """Somebody else's run looks like one that is not there. So does a child, to an end user."""
        row = await self.runtime.read(owned.run, self.reach(), run_id)
        if row.parent and not self.identity.operator:
            raise NotFound(f"There is no run {run_id!r}.")
        if self.withholding:
            await self.runtime.read(self.withholding.learn, run_id)
        return row

    async def run(self, run_id: str) -> Run:
        return self.runtime.handle(await self.row(run_id))

    def view(self, run: Run | RunRow) -> View:
        reveal, converses = self.audience(run.program).reveal, self.converses(run.program)
        return View(run.id, self.identity.operator, reveal, converses, self.withholding)

    async def batches(self, run: Run, after: int = 0, *, children: bool = False) -> AsyncGenerator[list[Event], None]:
        """A run's events, as this caller may see them."""
        view = self.view(run)
        if self.withholding:
            await self.runtime.read(self.withholding.learn, run.id)
        async with aclosing(run.batches(after, children=children)) as batches:
            async for batch in batches:
                if seen := view.events(_joined(batch)):
                    yield seen
                # A quick model has another word at each turn of the loop. Let them gather, but wait for no clock.
                until = time.perf_counter() + _GATHER_SECONDS
                for _ in range(0 if batch[-1].seq else 2 * len(batch)):
                    await asyncio.sleep(0)
                    if time.perf_counter() > until:
                        break

    async def frames(self, run: Run, after: int = 0, *, children: bool = False, prefix: str = "") -> Frames:
        """Only the run's own stored events have an id, since only they can be resumed from."""
        async with aclosing(self.batches(run, after, children=children)) as batches:
            async for batch in batches:
                yield [Frame(e.to_json(), f"{prefix}{e.seq}" if e.seq and e.run == run.id else None) for e in batch]

    # Deciding

    async def may_decide(self, request: Event, root_program: str, user: str) -> bool:
        return await may_decide(self.identity, self.audience(root_program), request, user, self.identity.operator)

    async def decide(self, run_id: str, kind: str, request_id: str, **decision: Any) -> None:
        """`kind` is approve, deny or answer, and `decision` holds the arguments of that method of `Run`."""
        identity, runtime = self.identity, self.runtime
        tenant = self.reach().tenant
        row = await runtime.read(owned.run, Owner(tenant, None), run_id)
        root = await runtime.read(owned.run, Owner(tenant, None), row.root) if row.parent else row
        own = identity.operator or row.user_id == identity.user
        try:
            type = "question.asked" if kind == "answer" else "approval.requested"
            request = await runtime.read(requests.find, root.id, type, request_id)
            if not await self.may_decide(request, root.program, row.user_id):
                raise Forbidden("You may not decide this. It waits for somebody who may.")
        except (NotFound, Forbidden):
            if not own:
                raise NotFound(f"There is no run {run_id!r}.") from None
            raise
        if decision.get("arguments") is not None and not identity.operator:
            raise Forbidden("Only an operator may edit a call's arguments.")
        if kind == "answer":
            decision["answer"] = await self.content(decision["answer"])
            if (size := len(dumps(decision["answer"]))) > _FREE_ANSWER_CHARS:  # no count of messages bounds answers
                await self.admit("upload", size)
        if request_id.startswith(RESULT_OF) or (kind == "deny" and request.data["needs"] == "user"):
            decision = {name: self.redacted(root.program, words) for name, words in decision.items()}
        await getattr(runtime.handle(root), kind)(request_id, by=identity.user, **decision)


async def may_decide(identity: Identity, audience: Audience, request: Event, user: str, operator: bool) -> bool:
    """The `approvers` of the root's `audience` speak for its whole family."""
    if request.data["needs"] == "user":
        return operator or identity.user == user
    if audience.approvers:
        return not identity.anonymous and await invoke(audience.approvers, identity, Pending.of(request)) is True
    return operator


def _joined(events: list[Event]) -> list[Event]:
    """Deltas that are ready together, as one."""
    joined: list[Event] = []
    for (_, type), group in groupby(events, attrgetter("run", "type")):
        same = list(group)
        if len(same) > 1 and type in ("text.delta", "thinking.delta"):
            same = [replace(same[0], data={"text": "".join([event.data["text"] for event in same])})]
        joined += same
    return joined


def _files(value: Any) -> Iterator[dict[str, Any]]:
    """At any depth, since a workflow may hand any part of its input to an agent."""
    if isinstance(value, dict) and value.get("type") == "media":
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            yield from _files(item)


def _given_bytes(tx: Transaction, run_id: str) -> int:
    kinds = "run.queued", "message.received", "question.answered"
    given = [event.data for event in rows.journal(tx, run_id) if event.type in kinds]
    return sum(len(str(file.get("data", ""))) * 3 // 4 for file in _files(given))
