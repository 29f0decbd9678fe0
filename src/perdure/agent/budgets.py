"""Budgets. They are data that a run hands down to its children, so they bind agents that have no such hook.

What was spent is always read from the store, which is why a crash or another worker changes nothing.
"""

import math
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any, Literal, NamedTuple, get_args
from weakref import WeakKeyDictionary

from perdure.core import clock
from perdure.core.clock import seconds_of
from perdure.core.errors import Abort, UsageError
from perdure.core.usage import Usage
from perdure.engine.attempt import Attempt
from perdure.engine.branch import current_step
from perdure.engine.context import Context
from perdure.store import reads, rows
from perdure.store.transaction import Transaction

Per = Literal["family", "run", "user", "tenant"]
_MANY_CALLS = 1_000
_sums: WeakKeyDictionary[object, tuple[float, dict[Hashable, Usage]]] = WeakKeyDictionary()
"""For each database: this minute, and what each owner with many calls had spent before it."""
_seen: WeakKeyDictionary[Transaction, dict[Hashable, Usage]] = WeakKeyDictionary()
"""The sums of each snapshot. Calls that ask together share one, so a wide fan-out does not add itself up for each."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """A hook that fails a run with the code `budget_exceeded` rather than let it spend more.

    Args:
        cost: US dollars.
        tokens: Input and output together.
        calls: Model calls.
        seconds: Since the run first started, waits included.
        per: Whose spending counts. "family" is the run and its descendants together, "run" each of them alone.
        period: For a user or a tenant, count only the runs that were submitted this recently.
    """

    cost: float | Decimal | None = None
    tokens: int | None = None
    calls: int | None = None
    seconds: float | None = None
    per: Per = "family"
    period: float | timedelta | None = None

    def __post_init__(self) -> None:
        if isinstance(self.cost, Decimal):  # the terms are stored as JSON, in which it would be text
            object.__setattr__(self, "cost", float(self.cost))
        amounts = [amount for amount in (self.cost, self.tokens, self.calls, self.seconds) if amount is not None]
        if not amounts or not all(isinstance(amount, int | float) and amount >= 0 for amount in amounts):
            raise UsageError("A budget needs cost, tokens, calls or seconds, each a number of 0 or more.")
        if self.per not in get_args(Per):
            raise UsageError(f"A budget is per {', '.join(get_args(Per))}, not {self.per!r}.")
        if (self.seconds if self.per in ("user", "tenant") else self.period) is not None:
            raise UsageError("`seconds` is for a run or a family, and `period` for a user or a tenant. Drop one.")
        if self.period is not None and seconds_of(self.period) <= 0:
            raise UsageError("A budget's period must be longer than 0 seconds.")

    async def budgets(self, ctx: Context) -> list["Budget"]:
        return [self]

    def apply(self, ctx: Context) -> None:
        """In a workflow's body, bind the children that it starts from here on."""
        attempt = ctx.attempt
        if current_step.get() not in (None, "agent") or attempt.branch().prefix:  # a replay would skip or move it
            raise UsageError(
                "A budget cannot be applied in a step, a tool or a branch of ctx.gather or ctx.map. "
                "Apply it at the top of the workflow's body, or give it to an agent as a hook."
            )
        # The owner is named by its depth, which unlike its id is the same in a retry of the family.
        terms = asdict(self) | {"depth": attempt.run.depth, "started": _started(attempt)}
        terms["period"] = self.period and seconds_of(self.period)
        attempt.queued = {**attempt.queued, "budgets": [*attempt.queued.get("budgets", ()), terms]}


class Standing(NamedTuple):
    """A budget's terms, what has been spent under them, and when its time began."""

    terms: dict[str, Any]
    spent: Usage
    started: float

    @property
    def seconds_left(self) -> float:
        return math.inf if self.terms["seconds"] is None else self.started + self.terms["seconds"] - clock.now()

    def refusal(self, more: Usage) -> Abort | None:
        """Why so much more may not be spent."""
        if self.seconds_left <= 0:
            return out_of_time()
        terms, spent = self.terms, _amounts(self.spent)
        for unit, amount in _amounts(self.spent.plus(more)).items():
            if terms[unit] is not None and amount is None:
                return Abort(
                    f"This {terms['per']} has used a model with no known price, so a budget in money cannot hold. "
                    "Give every model a price=, or budget in tokens.",
                    code="unknown_price",
                )
            if terms[unit] is not None and round(amount, 9) > terms[unit]:  # or 0.1 + 0.2 would pass 0.3
                return Abort(
                    f"Going on would pass this {terms['per']}'s budget of {unit}={terms[unit]}, "
                    f"of which {round(spent[unit], 6)} is spent. Raise the budget, or narrow the task.",
                    code="budget_exceeded",
                )
        return None

    def room(self, more: Usage, token_cost: float) -> float:
        """How many tokens can be written after so much more is spent."""
        terms, total = self.terms, _amounts(self.spent.plus(more))
        rates = {"tokens": 1, "cost": token_cost}.items()
        left = [(terms[unit] - (total[unit] or 0)) / rate for unit, rate in rates if rate and terms[unit] is not None]
        return min(left, default=math.inf)


def out_of_time() -> Abort:
    return Abort("The budget of time is spent. Raise its `seconds`, or narrow the task.", code="budget_exceeded")


def standings(tx: Transaction, attempt: Attempt, own: Usage) -> list[Standing]:
    """Of each budget that binds a run, which has spent `own`."""
    run, found, seen = attempt.run, [], _seen.setdefault(tx, {})
    for terms in attempt.queued["budgets"]:
        owner = run
        while owner.parent and owner.depth > terms["depth"]:
            owner = rows.get(tx, owner.parent)
        started = max(terms["started"], owner.created_at)
        if terms["per"] == "run":
            spent, started = own, _started(attempt)
        elif terms["per"] == "family":
            spent = seen[owner.id] = seen.get(owner.id) or rows.family_usage(tx, owner)
        else:
            whose = {"tenant": run.tenant} | ({"user_id": run.user_id} if terms["per"] == "user" else {})
            # A run that is older than the period must still count its own calls.
            since = min(clock.now() - terms["period"], owner.created_at) if terms["period"] else 0
            key = *whose.values(), terms["period"], owner.id
            spent = seen[key] = seen.get(key) or _spent_by(tx, attempt.worker.db, whose, since)
        found.append(Standing(terms, spent, started))
    return found


def _spent_by(tx: Transaction, db: object, whose: dict[str, str], since: float) -> Usage:
    """A long past is summed once a minute, and again when erasing a run moves its spending there."""
    moment = clock.now() // 60 * 60 - 30  # well before now, for commits that are under way and clocks that differ
    if (known := _sums.get(db)) is None or known[0] != moment:
        known = _sums[db] = moment, {}
    part = partial(reads.usage_beside, tx, whose, since, moment)
    recent, spanning = part(after=True)
    key = *whose.values(), since // 60, spanning
    if (past := known[1].get(key) or part(after=False)[0]).calls >= _MANY_CALLS:
        known[1][key] = past
    return past.plus(recent)


def _started(attempt: Attempt) -> float:
    return next(event.timestamp for event in attempt.journal.events if event.type == "run.started")


def _amounts(usage: Usage) -> dict[str, Any]:
    return {"cost": usage.cost, "tokens": usage.input_tokens + usage.output_tokens, "calls": usage.calls}
