"""One search, inside one read. Blocks are numbered straight through, and a filter applies before every cut."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, count, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perdure.core.jsontext import dumps, loads
from perdure.knowledge import tables
from perdure.knowledge.blocks import SCALE, Block, Ids, Scaled
from perdure.knowledge.embedders import Vectors
from perdure.knowledge.filters import Condition
from perdure.knowledge.hits import Hit
from perdure.knowledge.keywords import Postings, Scores, bm25, distinct, terms
from perdure.knowledge.tables import PAGE_ENTRIES, Listed, Owner, Setup
from perdure.store.transaction import Transaction

CANDIDATES = 100
"""The least that keywords put forward, and that an outside store is asked for."""
_COMPARED, _COMPARED_PER_BLOCK = 300, 64
"""The least of vectors that are compared in full."""
_BYTES_PER_CHUNK, _REMEMBERED_FIELDS = 300, 16
_LAST_ID = 2**63 - 1
Mask = NDArray[np.bool_]


def fuse(keywords: Scores, cosines: Scores, keyword_weight: float = 0.5) -> Scores:
    """It runs from 0 to 1 whatever else was found, so a threshold means something."""
    fused: Scores = keyword_weight * np.tanh(keywords) + (1 - keyword_weight) * np.minimum(np.maximum(cosines, 0), 1)
    return fused


def relevance(query: str, vector: Vectors, texts: Sequence[str], vectors: Vectors) -> Scores:
    """The score of each of a few texts that are at hand, given their vectors and the query's."""
    return fuse(bm25(distinct(query), [Postings.of(list(map(terms, texts)))]), np.vecdot(vectors, vector))


class Held:
    """A block in memory. Until it is read whole, each search reads the pages and the vectors that it needs."""

    def __init__(self, listed: Listed, block: Block, before: "Held | None") -> None:
        self.listed, self.block, self.searched, self.whole = listed, block, False, False
        self._unread = set(range(len(block.postings.entries) // PAGE_ENTRIES + 1))
        self._vectors: Scaled | None = None
        each = _BYTES_PER_CHUNK + 2 * listed.setup.dimensions * (listed.setup.store == tables.IN_TABLE)
        self.bytes = each * listed.chunks + sum(array.nbytes for array in block.postings)
        self._columns: dict[str, tuple[list[Any], NDArray[np.intp]]] = {}
        # A document never changes under its id, so what filters know of a block still holds when it has lost some.
        if before and (columns := before._columns.copy()):
            kept = np.isin(before.block.ids, block.ids, assume_unique=True)
            if np.array_equal(before.block.ids[kept], block.ids):
                self._columns = {name: (values, codes[kept]) for name, (values, codes) in columns.items()}

    def read_whole(self, tx: Transaction) -> None:
        self._read_pages(tx, self._unread)
        if self.listed.setup.store == tables.IN_TABLE:
            self._vectors = tables.vectors(tx, self.listed.setup, self.block.ids.tolist())
        self.whole = True

    def _read_pages(self, tx: Transaction, numbers: set[int]) -> None:
        tables.read_pages(tx, self.listed, self.block, list(read := numbers & self._unread))
        self._unread = self._unread - read

    def postings(self, tx: Transaction, words: NDArray[np.uint32]) -> Postings:
        if self._unread:
            spans, size = self.block.postings.spans(words), PAGE_ENTRIES
            self._read_pages(tx, {page for start, end in spans for page in range(start // size, end // size + 1)})
        self.searched = True
        return self.block.postings

    def cosines(self, tx: Transaction, vector: Vectors, places: NDArray[np.intp]) -> Any:
        if self._vectors is not None:
            rows = self._vectors.take(places, axis=0)
        else:
            rows = tables.vectors(tx, self.listed.setup, self.block.ids[places].tolist())
        # `@` would start BLAS's threads, which make a search ten times slower on a busy machine.
        return np.vecdot(rows.astype(np.float32), vector) / SCALE

    def passing(self, tx: Transaction, tests: list[Condition]) -> Mask:
        """For each chunk, whether it passes. Each distinct value is tested once."""
        passed = np.ones(len(self.block.ids), bool)
        for name, test in tests:
            values, codes = self._columns.get(name) or self._column(tx, name)
            passed &= np.array([*map(test, values), False])[codes]  # the last is for a document that has gone
        return passed

    def _column(self, tx: Transaction, name: str) -> tuple[list[Any], NDArray[np.intp]]:
        ids, texts = tables.described(tx, self.listed.id, "source" if name == "source" else "metadata")
        if name == "source":
            values, codes = texts, np.arange(len(texts))
        else:
            texts, of_document = _coded(texts)
            texts, of_text = _coded(dumps(loads(text).get(name)) for text in texts)
            values, codes = loads(f"[{','.join(texts)}]"), of_text[of_document]
        if len(self._columns) > _REMEMBERED_FIELDS:
            self._columns.clear()
        # A document that has left the block since that was read finds another's id, or the one that is added here.
        ids, codes, documents = np.append(ids, _LAST_ID), np.append(codes, -1), self.block.documents
        order = ids.argsort(kind="stable")
        places = order[ids[order].searchsorted(documents)]
        return self._columns.setdefault(name, (values, np.where(ids[places] == documents, codes[places], -1)))


class Cache:
    """The blocks of the owners that searched last. A search works even if its own do not fit."""

    def __init__(self, limit_bytes: int) -> None:
        self._owners: dict[tuple[str, str], dict[str, Held]] = {}
        self._free, self._lock, self.sweep_at = limit_bytes, threading.Lock(), 0.0

    def get(self, tx: Transaction, owner: Owner, listed: Sequence[Listed]) -> list[Held]:
        found = list[Held]()
        with self._lock:
            for user in sorted({"", owner.user}):
                old, new = self._owners.get(key := (owner.tenant, user), {}), {}
                for one in (one for one in listed if one.user == user):
                    if (before := old.get(one.id)) and before.listed.version == one.version:
                        new[one.id] = before
                    elif block := tables.block(tx, one):
                        new[one.id] = Held(one, block, before)
                self._drop(key)
                if new:
                    self._owners[key] = new
                    self._free -= sum(held.bytes for held in new.values())
                found += new.values()
            while self._free < 0 and self._owners:
                self._drop(next(iter(self._owners)))
        return found

    def _drop(self, key: tuple[str, str]) -> None:
        self._free += sum(held.bytes for held in self._owners.pop(key, {}).values())


@dataclass(slots=True)
class Search:
    cache: Cache
    owner: Owner
    setup: Setup
    tests: list[Condition]
    words: NDArray[np.uint32]
    vector: Vectors
    limit: int
    keyword_weight: float
    seen: set[tuple[Listed, ...]] = field(default_factory=set)
    """The states of the index that it has met. With several, a document may have been missed."""

    def _list(self, tx: Transaction) -> list[Listed]:
        self.seen.add(tuple(listed := tables.blocks(tx, self.owner, self.setup)))
        return listed

    def passing(self, tx: Transaction) -> tuple[int, Ids, Ids]:
        """How many chunks there are, and the ids and documents of those that pass the filter."""
        held = self.cache.get(tx, self.owner, self._list(tx))
        parts = [np.array(one.block[:2])[:, one.passing(tx, self.tests)] for one in held]
        ids, documents = np.concatenate([np.empty((2, 0), np.int64), *parts], axis=1)
        return sum(len(one.block.ids) for one in held), ids, documents

    def hits(self, tx: Transaction, nearest: dict[int, float] | None) -> list[Hit]:
        """`nearest` are the cosines, by id, that an outside store gave."""
        if not (held := self.cache.get(tx, self.owner, self._list(tx))):
            return []
        # One for each search, so that none waits long, and a process that searches once reads little.
        if due := next((one for one in held if one.searched and not one.whole), None):
            due.read_whole(tx)
        ids = np.concatenate([one.block.ids for one in held])
        allowed = np.concatenate([one.passing(tx, self.tests) for one in held]) if self.tests else None
        keywords, chosen = bm25(self.words, [one.postings(tx, self.words) for one in held]), np.zeros(len(ids), bool)

        def choose(scores: NDArray[Any], offset: int, limit: int) -> None:
            passed = scores if allowed is None else scores * allowed[offset : offset + len(scores)]
            chosen[offset:][_top(passed, limit)] = True

        choose(keywords, 0, max(CANDIDATES, 2 * self.limit))
        if nearest is None:
            offsets = [0, *accumulate(len(one.block.ids) for one in held)]
            for one, offset in zip(held, offsets, strict=False):
                quota = max(_COMPARED * one.listed.chunks // len(ids), _COMPARED_PER_BLOCK, 4 * self.limit)
                choose(one.block.agreement(self.vector), offset, quota)
            if all(one.listed.setup.store == tables.IN_PGVECTOR for one in held):
                cosines = np.array(tables.cosines(tx, self.vector.tolist(), ids[chosen].tolist()))
            else:
                spans = zip(held, (chosen[a:b].nonzero()[0] for a, b in pairwise(offsets)), strict=True)
                cosines = np.concatenate([one.cosines(tx, self.vector, places) for one, places in spans])
        else:  # what it has and the blocks have not is left out, whoever that belongs to
            choose(np.isin(ids, list(nearest)), 0, len(ids))
            last = min(nearest.values(), default=0)  # any other candidate is taken to be as near as that
            cosines = np.array([nearest.get(id, last) for id in ids[chosen].tolist()])
        candidates = chosen.nonzero()[0]
        scores = fuse(keywords[candidates], cosines, self.keyword_weight)
        order = (-scores).argsort(kind="stable")[: self.limit]
        best = dict(zip(ids[candidates[order]].tolist(), scores[order].tolist(), strict=True))
        found = tables.chunks(tx, list(best))
        if tx.postgres:  # on a framework's connection, each statement may see another moment
            self._list(tx)
        return [Hit.of(*found[id], score) for id, score in best.items() if score > 0 and id in found]


def _coded(texts: Iterable[str]) -> tuple[list[str], NDArray[np.intp]]:
    """The distinct texts, and the place of each text among those."""
    place_of = defaultdict[str, int](count().__next__)
    places = np.fromiter(map(place_of.__getitem__, texts), np.intp)
    return list(place_of), places


def _top(scores: NDArray[Any], limit: int) -> NDArray[np.intp]:
    if len(scores) > limit and scores.all():
        return scores.argpartition(-limit)[-limit:]
    places = (scores > 0).nonzero()[0]  # selecting among many zeros is slow
    return places if len(places) <= limit else places[scores[places].argpartition(-limit)[-limit:]]
