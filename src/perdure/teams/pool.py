"""Routing a task to one of several programs. The choice is a step, so a resumed run keeps the member that it had."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import gcd, inf
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

from perdure.core.audience import Audience
from perdure.core.errors import UsageError
from perdure.core.jsontext import dumps, loads
from perdure.engine.context import Context
from perdure.engine.program import Program, Workflow
from perdure.store import holds, statistics
from perdure.store.statistics import Statistics
from perdure.store.tables import Tables
from perdure.store.transaction import Transaction, marks
from perdure.teams.members import by_name

Route = Literal["round_robin", "least_busy", "fastest", "capability", "weighted"]
_MOST_WEIGHT = 1_000
_TRIAL_EVERY = 20
"""So often, "fastest" tries a member in turn, or one that was slow once would never be measured again."""
_TABLES = Tables(
    "pools", [["CREATE TABLE perdure_pools (name TEXT PRIMARY KEY, turns BIGINT NOT NULL, promised TEXT NOT NULL)"]]
)


@dataclass(slots=True, eq=False)
class _Ticket:
    run: str
    capability: str | None
    member: str = ""


def _unneeded_removed(task: Any, redacts: list[Any]) -> Any:
    """A task is stored before its member is chosen, so it may lose only what none of them would have been shown."""
    if not all(redacts):
        return task
    shown = [redact(task) for redact in redacts]
    for index, candidate in enumerate(shown):
        if candidate == task or (candidate not in shown[:index] and [each(candidate) for each in redacts] == shown):
            return candidate
    return task


class Pool(Workflow):
    """A workflow that gives its input to one member, and returns that one's output.

    Args:
        route: How the member is chosen. With "capability", the input is `{"task": ..., "capability": ...}`.
        weights: For "weighted", each member's share as a whole number, by name.
        who: `access`, `approvers` and `reveal`, as for an agent.
    """

    def __init__(
        self,
        name: str,
        members: Iterable[Any],
        *,
        route: Route = "round_robin",
        weights: Mapping[str, int] | None = None,
        description: str = "",
        **who: Any,
    ) -> None:
        if unknown := who.keys() - {"access", "approvers", "reveal"}:
            raise UsageError(f"A pool only routes, and takes no `{min(unknown)}`. Set that on the members of {name!r}.")
        self.members, self.route = by_name(name, members), route
        if route not in get_args(Route):
            raise UsageError(f"`route` must be one of {', '.join(get_args(Route))}, not {route!r}.")
        self._rota = self._interleaved(weights)
        self._able = {each: getattr(member, "capabilities", ()) for each, member in self.members.items()}
        self.capabilities = sorted({capability for some in self._able.values() for capability in some})
        if route == "capability" and not self.capabilities:
            raise UsageError(f"No member of {name!r} has capabilities. Give them some, as in capabilities=['sql'].")
        self._lines = WeakKeyDictionary[object, tuple[asyncio.Lock, list[_Ticket]]]()

        async def by_capability(ctx: Context, task: Any, capability: str | None) -> Any:
            name = await ctx.step("route", partial(self._choose, ctx, capability))
            return await ctx.call(self.members.get(name, name), task, key="member")

        async def by_figures(ctx: Context, task: Any) -> Any:
            return await by_capability(ctx, task, None)

        function: Any = by_capability if route == "capability" else by_figures
        if all(getattr(member, "converses", False) for member in self.members.values()):
            function.__annotations__["task"] = str
        if route == "capability":
            function.__annotations__["capability"] = Literal[tuple(self.capabilities)]
        told = description or getattr(next(iter(self.members.values())), "description", "") or f"Give {name} a task."
        function.__doc__ = f"{told}\n\nArgs:\n    task: The whole task. Nothing else of this conversation goes with it."
        super().__init__(function, name, Audience.of(**who))
        self._redacts = {each: getattr(member, "redact", None) for each, member in self.members.items()}
        if (any if route == "capability" else all)(self._redacts.values()):
            self.redact = self._redacted

    def _redacted(self, input: Any) -> Any:
        if self.route != "capability" or not isinstance(input, dict) or "task" not in input:
            return _unneeded_removed(input, list(self._redacts.values()))
        able = [redact for name, redact in self._redacts.items() if input.get("capability") in self._able[name]]
        return input | {"task": _unneeded_removed(input["task"], able)}

    def _interleaved(self, weights: Mapping[str, int] | None) -> list[str]:
        """Each member as often as its weight says, spread evenly."""
        if (weights is None) == (self.route == "weighted"):
            raise UsageError("`weights` goes with route='weighted'. Give both or neither.")
        shares = dict.fromkeys(self.members, 1) if weights is None else weights
        if shares.keys() != self.members.keys() or not all(
            type(n) is int and 0 < n <= _MOST_WEIGHT for n in shares.values()
        ):
            raise UsageError(f"`weights` needs a whole number from 1 to {_MOST_WEIGHT} for: {', '.join(self.members)}.")
        unit = gcd(*shares.values())
        places = [((n + 0.5) / share, name) for name, share in shares.items() for n in range(share // unit)]
        return [name for _, name in sorted(places, key=lambda place: place[0])]

    def related(self) -> Iterator[Program]:
        return iter(self.members.values())

    async def _choose(self, ctx: Context, capability: str | None) -> str:
        """Whoever is first in a worker's line routes all who are in it, in one transaction."""
        turn, line = self._lines.setdefault(ctx.attempt.worker, (asyncio.Lock(), []))
        line.append(mine := _Ticket(ctx.run_id, capability))
        try:
            async with turn:
                if not mine.member:
                    await asyncio.sleep(0)  # a write in memory never suspends, so nobody else would get in line
                    waiting = [ticket for ticket in line if not ticket.member]
                    picks = await ctx.storage.write(
                        _TABLES, self._route, {each.run: each.capability for each in waiting}
                    )
                    for ticket in waiting:
                        ticket.member = picks[ticket.run]
            return mine.member
        finally:
            line.remove(mine)

    def _route(self, tx: Transaction, wanted: dict[str, str | None]) -> dict[str, str]:
        """The member for each run. The pool's row is locked, so workers choose one after another."""
        turns, stored = tx.row(
            """INSERT INTO perdure_pools (name, turns, promised) VALUES (?, ?, '{}')
               ON CONFLICT (name) DO UPDATE SET turns = perdure_pools.turns + excluded.turns
               RETURNING turns, promised""",
            (self.name, len(wanted)),
        )
        if self.route in ("round_robin", "weighted"):
            idle = {name: Statistics(0, 0, 0, None, holds.state_of(tx, name)) for name in self.members}
            return self._picks(wanted, turns, idle, Counter())
        # A task counts against its member from when it is promised, which is before its child is stored.
        promised = {run: member for run, member in loads(stored).items() if run not in wanted}
        childless = f"SELECT id FROM perdure_runs WHERE id IN {marks(promised)} AND dependants = 0 AND ended_at IS NULL"
        promised = {run: promised[run] for (run,) in tx.rows(childless, list(promised))}
        figures = {name: statistics.of(tx, name) for name in self.members}
        load = Counter({name: known.active for name, known in figures.items()}) + Counter(promised.values())
        picks = self._picks(wanted, turns, figures, load)
        tx.run("UPDATE perdure_pools SET promised = ? WHERE name = ?", (dumps(promised | picks), self.name))
        return picks

    def _picks(
        self, wanted: dict[str, str | None], turns: int, figures: dict[str, Statistics], load: Counter[str]
    ) -> dict[str, str]:
        def seconds(name: str) -> tuple[float, int]:
            """For each success. A member with no record gets one task at a time."""
            known = figures[name]
            if known.mean_seconds is None:
                return inf if known.failed or load[name] else 0, load[name]
            return known.mean_seconds * (1 + known.failed / known.completed), load[name]

        picks = {}
        for turn, (run, capability) in enumerate(wanted.items(), turns - len(wanted)):
            able = [name for name in self._rota if capability is None or capability in self._able[name]]
            rota = [name for name in able if figures[name].state == "active"]
            rota = rota or [name for name in able if figures[name].state == "paused"] or able
            trial = self.route == "fastest" and turn % _TRIAL_EVERY == _TRIAL_EVERY - 1
            start = (turn // _TRIAL_EVERY if trial else turn) % len(rota)
            chosen = rota[start]
            if self.route in ("least_busy", "capability", "fastest") and not trial:
                chosen = min(rota[start:] + rota[:start], key=seconds if self.route == "fastest" else load.__getitem__)
            picks[run] = chosen
            load[chosen] += 1
        return picks
