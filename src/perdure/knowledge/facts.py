"""What is remembered, as one owner sees it. A fact has a key, and a later fact under that key replaces it."""

import base64
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from perdure import Context, Entries, LimitExceeded, Storage, UsageError
from perdure.core import clock
from perdure.core.jsontext import digest
from perdure.engine.storage import EntryScope
from perdure.knowledge import embedders
from perdure.knowledge.ranking import relevance
from perdure.knowledge.trials import Overlay, is_trial

log = logging.getLogger("perdure")
Scope = Literal["conversation", "user", "project", "global"]
FACT_CHARS = 1_000
_EXTRACTION_SECONDS = 31 * 86_400
"""A turn may wait for an approval this long before its words are read."""


@dataclass(frozen=True, slots=True)
class Fact:
    key: str
    scope: Scope
    text: str
    confidence: float | None
    """The model's, for a fact that it extracted. None for one that was set."""
    time: float


class Facts:
    """Get it from `Memory.of`."""

    def __init__(
        self, storage: Storage, project: str, embedder: embedders.Embedder, limit: int, ctx: Context | None
    ) -> None:
        self._storage, self._project, self._embedder, self._limit, self._ctx = storage, project, embedder, limit, ctx
        owners = {"conversation": storage.conversation, "user": storage.user}
        self.scopes: list[Scope] = [scope for scope in get_args(Scope) if owners.get(scope, True)]
        """Those that this owner has. With no user there are no user's facts, or all such callers would share them."""

    async def _entries(self, scope: Scope) -> Entries | Overlay:
        if scope not in self.scopes:
            known = scope in get_args(Scope)
            remedy = f"Name the {scope} that they belong to." if known else f"Use one of {', '.join(get_args(Scope))}."
            raise UsageError(f"There are no {scope!r} memories here. {remedy}")
        if scope == "project":
            return await self._space(f"memories of {self._project}", "tenant")
        return await self._space("memories", scope)

    async def _space(self, name: str, scope: EntryScope = "user") -> Entries | Overlay:
        entries, ctx = self._storage.entries(name, scope=scope), self._ctx
        if not (ctx and await is_trial(ctx)):
            return entries
        # A trial is in no conversation, so these belong to its family.
        return Overlay(entries, ctx.storage.entries(f"trial {digest(entries._place)}", scope="conversation"))

    async def get(self, key: str, *, scope: Scope = "user") -> Fact | None:
        stored = await (await self._entries(scope)).get(key)
        return _fact(key, scope, stored) if stored else None

    async def set(self, key: str, text: str, *, scope: Scope = "user", confidence: float | None = None) -> Fact:
        """Store a fact. One with a confidence counts as extracted."""
        if not isinstance(text, str) or not 0 < len(text.strip()) <= FACT_CHARS:
            raise UsageError(f"A memory is a text of 1 to {FACT_CHARS:,} characters. Split a longer one.")
        fact = Fact(key, scope, text.strip(), confidence, clock.now())
        return await self._put(fact, (await embedders.embed(self._embedder, [fact.text]))[0])

    async def _put(self, fact: Fact, vector: embedders.Vectors) -> Fact:
        """Unless the one under its key is later. It comes embedded, so that no fact goes for one that fails."""
        entries = await self._entries(fact.scope)
        if await entries.count() >= self._limit and not await entries.get(fact.key):
            extracted = [old for old in await self.list(scope=fact.scope) if old.confidence is not None]
            if not extracted:
                raise LimitExceeded(
                    f"There are {self._limit:,} {fact.scope} memories. Delete some, or raise the limit."
                )
            await entries.delete(min(extracted, key=lambda old: old.time).key)
        new = {"text": fact.text, "confidence": fact.confidence, "time": fact.time, "embedder": self._embedder.name}
        new["vector"] = base64.b64encode(vector.astype("<f2").tobytes()).decode()
        stored = await entries.update(fact.key, lambda old: old if old and old["time"] > fact.time else new)
        return _fact(fact.key, fact.scope, stored)

    async def learn(self, facts: Sequence[Fact], outdated: Collection[str], time: float) -> None:
        """Take in what the user said at `time`. It undoes nothing that was set, said or forgotten since."""
        if facts := [fact for fact in facts if 0 < len(fact.text) <= FACT_CHARS]:
            vectors = await embedders.embed(self._embedder, [fact.text for fact in facts])
            forgotten = await (await self._space("forgotten")).get("times", {})  # after that, which is slow
            for fact, vector in zip(facts, vectors, strict=True):
                try:
                    if max(forgotten.get(digest(fact.key), 0), forgotten.get("all", 0)) <= time:
                        await self._put(fact, vector)
                except (UsageError, LimitExceeded) as error:  # one that does not fit must not cost the others
                    log.warning("An extracted fact was left out (%s).", error.code)
        for key in outdated:
            with suppress(UsageError):  # no fact has such a key
                if (old := await self.get(key)) and old.time <= time:
                    await self._note_forgotten(
                        "user", digest(key), time
                    )  # as of the words, or later ones would be lost
                    await (await self._entries("user")).delete(key)

    async def delete(self, key: str, *, scope: Scope = "user") -> bool:
        """Returns whether it was there."""
        await self._note_forgotten(scope, digest(key), clock.now())
        return await (await self._entries(scope)).delete(key)

    async def clear(self, *, scope: Scope = "user") -> int:
        """Returns how many there were."""
        await self._note_forgotten(scope, "all", clock.now())
        return await (await self._entries(scope)).clear()

    async def _note_forgotten(self, scope: Scope, what: str, when: float) -> None:
        """So that words from before do not bring a fact back."""

        def noted(times: dict[str, float] | None) -> dict[str, float]:
            recent = {key: time for key, time in (times or {}).items() if time > when - _EXTRACTION_SECONDS}
            return recent | {what: max(when, recent.get(what, 0))}

        if scope == "user" and self._storage.user:
            await (await self._space("forgotten")).update("times", noted)

    async def recall(self, query: str, *, top_k: int = 10, scopes: Collection[Scope] | None = None) -> Sequence[Fact]:
        """The most relevant facts, or with no query the newest. Their fixed order keeps a prompt cacheable."""
        stored = [
            (key, scope, value)
            for scope in scopes or self.scopes
            for key, value in (await (await self._entries(scope)).items()).items()
        ]
        if len(stored) > top_k:
            values = [value for *_, value in stored]
            if query.strip():
                (asked,) = await embedders.embed(self._embedder, [query], query=True)
                scores = relevance(query, asked, [value["text"] for value in values], await self._vectors(values))
            else:  # as for a message that is only a picture. Providers refuse to embed no text.
                scores = np.array([value["time"] for value in values])
            stored = [stored[index] for index in sorted(np.argsort(-scores, kind="stable")[:top_k])]
        return [_fact(*found) for found in stored]

    async def _vectors(self, values: Sequence[dict[str, Any]]) -> embedders.Vectors:
        """Those of another embedder cannot be compared, so their facts are embedded anew."""
        stale = [value["text"] for value in values if value["embedder"] != self._embedder.name]
        anew = dict(zip(stale, await embedders.embed(self._embedder, stale), strict=True)) if stale else {}
        rows = [anew.get(value["text"], np.frombuffer(base64.b64decode(value["vector"]), "<f2")) for value in values]
        return np.array(rows, np.float32)

    async def list(self, *, scope: Scope = "user") -> Sequence[Fact]:
        """In order of key."""
        entries = await self._entries(scope)
        return [_fact(key, scope, stored) for key, stored in (await entries.items()).items()]


def _fact(key: str, scope: Scope, stored: dict[str, Any]) -> Fact:
    return Fact(key, scope, stored["text"], stored["confidence"], stored["time"])
