"""Keeps the listing and the totals up with the journal. Each run counts once, however many servers do this.

It works in short transactions of its own, so no run waits for it. Until a visit to the console has listed a run, it
does nothing, so a site that never opens the console does not pay for it.
"""

import asyncio
import logging
import re
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any, get_args
from zlib import crc32

from pydantic_core import from_json

from perdure.api.console import listing, totals
from perdure.api.console.listing import Listed
from perdure.api.console.totals import Counts, Key, Series, Total
from perdure.core import clock
from perdure.core.audience import ANONYMOUS
from perdure.core.errors import ModelErrorCode
from perdure.core.failures import describe
from perdure.core.limits import NAME_CHARS
from perdure.engine.runtime import Runtime
from perdure.store import rows
from perdure.store.rows import RunRow
from perdure.store.tables import Tables, missing
from perdure.store.transaction import Transaction, marks

log = logging.getLogger("perdure.api")
_IDLE_SECONDS = 5
_BATCH_RUNS, _BATCH_EVENTS = 200, 5_000
_EVENT_CHARS, _SEARCHED_CHARS = 20_000, 20_000
_FAULTS_OF_MODELS = "error", *get_args(ModelErrorCode)
_SEARCHED = {
    "run.queued": ("input",),
    "message.received": ("message",),
    "run.completed": ("output",),
    "run.failed": ("error",),
    "tool.started": ("name", "arguments"),
    "model.completed": ("message",),
    "model.failed": (),
}
"""In the order in which their text is taken, when a run has too much."""
_RANK = {type: rank for rank, type in enumerate(_SEARCHED)}
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Thai, Japanese and Chinese, where nothing marks the end of a word."""
_WORD, _PHRASE = re.compile(f"[^\\W_{_UNSPACED}]+"), re.compile(f"[{_UNSPACED}]+")
_ACCENT = re.compile("[\u0300-\u036f]")


def _create(tx: Transaction) -> None:
    if tx.has_table("perdure_listing"):  # they are being rebuilt
        tx.run("UPDATE perdure_runs SET listed = '' WHERE listed <> ''")
        tx.run("UPDATE perdure_feedback SET counted = 0 WHERE counted <> 0")
    listing.create(tx)
    totals.create(tx)


TABLES = Tables("console", [_create], owned=["perdure_totals"])


def words(text: str) -> set[int]:
    """The terms of a text, whatever its case and accents."""
    found: list[str] = []
    if not text.isascii():
        text = _ACCENT.sub("", unicodedata.normalize("NFKD", text))
        for phrase in _PHRASE.findall(text):
            found += [*phrase, *map(str.__add__, phrase, phrase[1:])]
    return set(map(crc32, map(str.encode, {*found, *_WORD.findall(text.casefold())})))


def facts(**columns: Any) -> set[int]:
    """The terms that say that a run's columns have these values."""
    return {crc32(f"{name}={value}".encode()) for name, value in columns.items()}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.get("type") in ("text", "media", "thinking", "native", "tool_call"):
        value = value.get("text") if value["type"] == "text" else None
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str | int | float):
        yield str(value)[:_SEARCHED_CHARS]


@dataclass(slots=True)
class _Reading:
    """What one run's journal adds."""

    run: RunRow
    texts: list[tuple[int, str]] = field(default_factory=list)
    calls: list[tuple[str, Total]] = field(default_factory=list)
    terms: set[int] = field(default_factory=set)
    inherited: int = 0

    def take(self, seq: int, type: str, data: dict[str, Any]) -> None:
        for name in () if "withheld" in data else _SEARCHED[type]:
            value = data.get(name)
            if isinstance(value, dict) and type in ("model.completed", "run.failed"):
                value = value.get("parts") or value.get("message")
            self.texts.append((_RANK[type], " ".join(_strings(value))[:_SEARCHED_CHARS]))
        if type == "run.queued":
            self.inherited = data.get("inherited", 0)
        elif type.startswith("model.") and "usage" in data and seq > self.inherited:  # its origin paid for the others
            usage, failed = data["usage"], type == "model.failed"
            if failed and not usage["input_tokens"] and data["error"]["code"] not in _FAULTS_OF_MODELS:
                return  # a budget or a hook refused it, so no model was called
            counts = _counts(failed, usage["cost"], usage["input_tokens"], usage["output_tokens"])
            model = "".join(filter(str.isprintable, data["model"][:NAME_CHARS]))  # a provider wrote it
            self.calls.append((model, Total.of(counts, None if failed else data["seconds"])))

    def finish(self, private: bool) -> None:
        run, texts = self.run, "" if private else " ".join(text for _, text in sorted(self.texts))
        names = {name: getattr(run, name) for name in ("program", "status", "tenant", "user_id", "conversation")}
        self.terms = facts(**names, depth=run.depth) | words(f"{run.error_code or ''} {texts[:_SEARCHED_CHARS]}")


def _counts(failed: bool, cost: float | None, *tokens: int) -> Counts:
    return Counts(1, int(failed), float(cost or 0), int(cost is None), *map(int, tokens))


def _read(tx: Transaction, private: bool) -> tuple[list[_Reading], bool, bool]:
    """The next batch, whether more runs are due, and whether any rating is."""
    due = listing.due(tx, _BATCH_RUNS + 1)
    fitting = len(list(takewhile(_BATCH_EVENTS.__ge__, accumulate(run.seq for run in due[:_BATCH_RUNS]))))
    readings = {run.id: _Reading(run) for run in due[: fitting or 1]}
    events = readings and tx.rows(
        f"""SELECT run, seq, type, substr(data, 1, {_EVENT_CHARS}) FROM perdure_events
            WHERE run IN {marks(readings)} AND type IN {marks(_SEARCHED)} ORDER BY run, seq""",
        [*readings, *_SEARCHED],
    )
    for run_id, seq, type, text in events or ():
        # One that may hold a file is read by itself, so that only one is in memory at a time.
        data = from_json(text) if len(text) < _EVENT_CHARS else rows.journal(tx, run_id, seq - 1, 1)[0].data
        with suppress(LookupError, TypeError, ValueError):  # an import may hold anything, and must not stop the rest
            readings[run_id].take(seq, type, data)
    for reading in readings.values():
        reading.finish(private)
    return list(readings.values()), len(due) > len(readings), bool(totals.uncounted_ratings(tx, 1))


def series_of(scope: str, kind: str, name: str | None, tenant: str = "") -> Series:
    """That of one agent, model or user, or with no name that of them all."""
    if name is None:
        return Series(scope, f"every {kind}")
    return Series(scope, kind, name, tenant, name) if kind == "user" else Series(scope, kind, name)


def _write(tx: Transaction, readings: Sequence[_Reading]) -> bool:
    """Returns whether more ratings may be due."""
    changes = defaultdict[Key, Total](Total)

    def count(run: RunRow, kind: str, name: str, total: Total) -> None:
        name = ANONYMOUS if kind == "user" and name.startswith(ANONYMOUS) else name
        periods = totals.periods(run.ended_at or 0, tx.time)
        for scope in {"", run.tenant}:
            for series in series_of(scope, kind, None), series_of(scope, kind, name, run.tenant):
                for span, start in periods:
                    changes[series, span, start].add(total)

    taken = listing.take(tx, [reading.run for reading in readings])
    before, entries = listing.get(tx, taken), {}
    for reading in sorted((reading for reading in readings if reading.run.id in taken), key=lambda r: r.run.id):
        run, usage, old = reading.run, reading.run.usage, before.get(reading.run.id)
        model = reading.calls[-1][0] if reading.calls else ""
        entries[Listed(old.number if old else listing.new_number(run), run.id, int(run.ended), model)] = reading.terms
        if run.ended_at is not None and not (old and old.ended):
            counts = _counts(run.status == "failed", usage.cost, usage.input_tokens, usage.output_tokens)
            seconds = run.ended_at - (run.start_at or run.created_at) if run.status == "completed" else None
            count(run, "agent", run.program, total := Total.of(counts, seconds))
            # A user pays for a child, and did not ask for it.
            count(run, "user", run.user_id, Total(counts._replace(volume=0, failures=0)) if run.parent else total)
            for name, total in reading.calls:
                count(run, "model", name, total)
    listing.put(tx, entries)

    ratings = totals.take_ratings(tx, _BATCH_RUNS)
    rated = listing.get(tx, {run_id for run_id, _ in ratings})
    runs = {run.id: run for run in rows.select(tx, f"id IN {marks(rated)}", list(rated))}
    for run_id, change in ratings:
        if run := runs.get(run_id):  # type: ignore[assignment]
            for kind, name in ("agent", run.program), ("user", run.user_id), ("model", rated[run_id].model):
                if name or kind == "user":
                    count(run, kind, name, Total(change))
    totals.increase(tx, changes)
    return len(ratings) == _BATCH_RUNS


def _has_begun(tx: Transaction) -> bool:
    return not missing(tx, TABLES) and bool(tx.rows("SELECT 1 FROM perdure_listing LIMIT 1"))


class Indexer:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._stepping = runtime, asyncio.Lock()
        self._behind, self._busy_at, self._hurry = False, 0.0, asyncio.Event()
        self._task = asyncio.create_task(self._keep_up())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def step(self) -> bool:
        """Do one batch, and say whether there is more to do."""
        async with self._stepping:
            storage = self._runtime.storage()
            readings, behind, rated = await storage.read(TABLES, _read, self._runtime.metadata_only)
            if readings or rated:
                behind |= await storage.write(TABLES, _write, readings)
            latest = max((reading.run.ended_at or reading.run.created_at for reading in readings), default=0)
            self._behind, self._busy_at = behind, max(self._busy_at, latest)
        return behind

    async def catch_up(self) -> bool:
        """For a page, which waits for one batch at most. Returns whether the rest goes on in the background."""
        if self._behind or await self.step():
            self._hurry.set()
        return self._behind

    async def _keep_up(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_IDLE_SECONDS):
                    await self._hurry.wait()
            asked = self._hurry.is_set()
            self._hurry.clear()
            try:
                if self._runtime.is_open and (asked or await self._runtime.read(_has_begun)):
                    await self._work_off()
            except Exception as error:  # the boundary: the next round tries again
                self._behind = False
                log.warning("The console's index is behind: %s", describe(error)["message"])

    async def _work_off(self) -> None:
        """While runs come and go, in any process, it leaves them the database for three quarters of the time."""
        while True:
            began = time.monotonic()
            if not await self.step():
                return
            await asyncio.sleep(3 * (time.monotonic() - began) if clock.now() - self._busy_at < _IDLE_SECONDS else 0)
