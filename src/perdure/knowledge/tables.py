"""The index in SQL. A document is replaced in one transaction, so a reader sees the old one or the new.

The writer keeps an owner's chunks in blocks, ready to rank. A block's version changes whenever it does, so a process
that holds blocks in memory reads again only those that changed.
"""

import os
import time
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from perdure import Conflict, Tables
from perdure.core.jsontext import digest, dumps, loads
from perdure.knowledge.blocks import SCALE, Block, Ids, Scaled
from perdure.knowledge.chunking import Chunk
from perdure.knowledge.documents import Draft
from perdure.knowledge.filters import Condition, passes
from perdure.knowledge.keywords import Postings
from perdure.store.transaction import Bulky, Transaction, batches, marks

BLOCK_CHUNKS, PAGE_ENTRIES = 4096, 4096
_LISTED_SOURCES = 5000
_MERGED_RATIO = 8
"""New chunks join a block of up to so many times their number, so a small write never rewrites a large block."""
IN_TABLE, IN_PGVECTOR = "the database", "pgvector"
_OWNER = "tenant = ? AND user_id = ? AND collection = ?"
_VISIBLE = "tenant = ? AND user_id IN ('', ?) AND collection = ?"
_CHUNK = ", ".join(Chunk._fields)


class Owner(NamedTuple):
    tenant: str
    user: str
    collection: str

    @property
    def label(self) -> str:
        """What an outside store knows it by."""
        return digest(self)


class Setup(NamedTuple):
    """How a block was made. Blocks that were made in different ways cannot be searched together."""

    embedder: str
    language: str
    store: str
    """With "", either place in the database."""
    dimensions: int = 0
    """With 0, not known yet."""

    def check(self, stored: "Setup") -> None:
        stored = stored._replace(store="") if stored.store in (IN_TABLE, IN_PGVECTOR) else stored
        for field, was, given in zip(self._fields, stored, self, strict=True):
            if was != given and given != 0:
                raise Conflict(
                    f"This index was made with the {field} {was or IN_TABLE!r}, and is now used with "
                    f"{given or IN_TABLE!r}. Go back to that, or convert the index: `perdure index --reindex`, or "
                    "`await knowledge.reindex()`.",
                    code="index_mismatch",
                )


class Listed(NamedTuple):
    id: str
    version: str
    user: str
    chunks: int
    setup: Setup


class Stored(NamedTuple):
    source: str
    user_id: str
    id: int
    block: str
    chunks: int
    metadata: str
    fingerprint: str
    folder: str
    path: str


class Ready(NamedTuple):
    id: int
    """Its chunks have the ids from this one on."""
    draft: Draft
    terms: list[bytes]
    vectors: Scaled


def _create(tx: Transaction) -> None:
    blob, id = ("BYTEA", "id BIGINT PRIMARY KEY") if tx.postgres else ("BLOB", "id INTEGER PRIMARY KEY")
    owned = "tenant TEXT NOT NULL, user_id TEXT NOT NULL"
    for statement in (
        f"""CREATE TABLE perdure_blocks (id TEXT PRIMARY KEY, {owned}, collection TEXT NOT NULL,
                setup TEXT NOT NULL, version TEXT NOT NULL, chunks INTEGER NOT NULL, arrays {blob} NOT NULL)""",
        "CREATE INDEX perdure_blocks_owner ON perdure_blocks (tenant, user_id, collection)",
        f"""CREATE TABLE perdure_pages (block TEXT NOT NULL, number INTEGER NOT NULL, {owned}, entries {blob} NOT NULL,
                PRIMARY KEY (block, number))""",
        "CREATE INDEX perdure_pages_owner ON perdure_pages (tenant, user_id)",
        f"""CREATE TABLE perdure_documents ({id}, {owned}, collection TEXT NOT NULL, source TEXT NOT NULL,
                block TEXT NOT NULL, chunks INTEGER NOT NULL, folder TEXT NOT NULL, path TEXT NOT NULL,
                fingerprint TEXT NOT NULL, metadata TEXT NOT NULL)""",
        "CREATE UNIQUE INDEX perdure_documents_source ON perdure_documents (tenant, user_id, collection, source)",
        "CREATE INDEX perdure_documents_block ON perdure_documents (block)",
        f"""CREATE TABLE perdure_chunks ({id}, document BIGINT NOT NULL, {owned}, vector {blob} NOT NULL,
                text TEXT NOT NULL, page INTEGER, section TEXT NOT NULL, locator TEXT NOT NULL,
                start INTEGER NOT NULL)""",
        "CREATE INDEX perdure_chunks_owner ON perdure_chunks (tenant, user_id)",
        # What was sent to outside stores. It names no owner and outlives an erasure, so that a sweep can follow one.
        """CREATE TABLE perdure_placed (document BIGINT PRIMARY KEY, store TEXT NOT NULL, chunks INTEGER NOT NULL,
               spared_until DOUBLE PRECISION NOT NULL)""",
    ):
        tx.run(statement)
    for column in ("perdure_blocks ALTER arrays", "perdure_pages ALTER entries") if tx.postgres else ():
        tx.run(f"ALTER TABLE {column} SET STORAGE EXTERNAL")  # they hardly compress
    try_pgvector(tx)


def try_pgvector(tx: Transaction) -> None:
    """Without the extension, or leave to create it, which hosts refuse in several ways, vectors stay as on SQLite."""
    if not tx.postgres:
        return
    if tx.row("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        tx.run("DO $$ BEGIN CREATE EXTENSION IF NOT EXISTS vector; EXCEPTION WHEN OTHERS THEN END $$")
    if tx.row("SELECT to_regtype('halfvec')")[0] and not tx.has_table("perdure_vectors"):
        tx.run(
            """CREATE TABLE perdure_vectors (id BIGINT PRIMARY KEY REFERENCES perdure_chunks ON DELETE CASCADE,
                   embedding halfvec NOT NULL)"""
        )
        tx.run("ALTER TABLE perdure_vectors ALTER embedding SET STORAGE MAIN")  # or a long one costs a second look-up


TABLES = Tables(
    "knowledge", [_create], owned=["perdure_blocks", "perdure_pages", "perdure_documents", "perdure_chunks"]
)


def _in_batches(tx: Transaction, sql: str, first: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Run a statement that ends with `IN`. A `Bulky` one stays so."""
    return [row for batch in batches(values) for row in tx.rows(type(sql)(f"{sql} {marks(batch)}"), [*first, *batch])]


def _insert(tx: Transaction, table: str, rows: Sequence[Sequence[Any]]) -> None:
    """In powers of two. SQLite keeps a statement for each count of rows, and with it the last values that it had."""
    while rows:
        count = min(2 ** len(rows).bit_length() // 2, 256)
        tx.insert(table, rows[:count])
        rows = rows[count:]


# Reading


def blocks(tx: Transaction, owner: Owner, setup: Setup | None = None) -> list[Listed]:
    """Those that an owner may search: its own and its tenant's. They must fit `setup`."""
    rows = tx.rows(
        f"SELECT id, version, user_id, chunks, setup FROM perdure_blocks WHERE {_VISIBLE} ORDER BY id", owner
    )
    setups = {text: Setup(*loads(text)) for text in {row[-1] for row in rows}}
    if setup:
        for stored in setups.values():
            setup.check(stored)
    return [Listed(id, version, user, chunks, setups[text]) for id, version, user, chunks, text in rows]


def block(tx: Transaction, listed: Listed) -> Block | None:
    """With none of its pages yet."""
    row = tx.row(Bulky("SELECT arrays FROM perdure_blocks WHERE id = ? AND version = ?"), listed[:2])
    return Block.from_bytes(row[0]) if row else None


def read_pages(tx: Transaction, listed: Listed, into: Block, numbers: Sequence[int]) -> None:
    sql = """SELECT number, entries FROM perdure_pages JOIN perdure_blocks ON id = block
             WHERE id = ? AND version = ? AND number IN"""
    for number, page in _in_batches(tx, Bulky(sql), listed[:2], numbers):
        into.postings.entries[number * PAGE_ENTRIES :][:PAGE_ENTRIES] = np.frombuffer(page, "<u4")


def described(tx: Transaction, block: str, column: str) -> tuple[Ids, list[str]]:
    """The ids of its documents, and the source or the metadata of each. As one row, they take half the time."""
    joined = "string_agg(int8send(id), ''), string_agg" if tx.postgres else "group_concat(id), group_concat"
    ids, texts = tx.row(Bulky(f"SELECT {joined}({column}, ?) FROM perdure_documents WHERE block = ?"), ("\n", block))
    if not ids:
        return np.empty(0, np.int64), []
    numbers = np.frombuffer(ids, ">i8") if tx.postgres else np.fromstring(ids, np.int64, sep=",")
    return numbers.astype(np.int64), texts.split("\n")


def vectors(tx: Transaction, setup: Setup, ids: list[int]) -> Scaled:
    """Zeros stand for a chunk that has gone. Those in an outside store have no numbers here."""
    if setup.store not in (IN_TABLE, IN_PGVECTOR):
        return np.empty((len(ids), 0), np.int16)
    in_pgvector = setup.store == IN_PGVECTOR
    source = "substr(halfvec_send(embedding), 5) FROM perdure_vectors" if in_pgvector else "vector FROM perdure_chunks"
    found = dict(_in_batches(tx, Bulky(f"SELECT id, {source} WHERE id IN"), (), ids))
    zeros = bytes(2 * setup.dimensions)
    numbers = np.frombuffer(b"".join([found.get(id, zeros) for id in ids]), ">f2" if in_pgvector else "<i2")
    return ((numbers * np.float32(SCALE)).astype(np.int16) if in_pgvector else numbers).reshape(-1, setup.dimensions)


def cosines(tx: Transaction, vector: list[float], ids: list[int]) -> list[float]:
    """By pgvector."""
    sql = "SELECT id, -(embedding <#> ?::halfvec) FROM perdure_vectors WHERE id = ANY (?::bigint[])"
    found = dict(tx.rows(sql, (dumps(vector), "{" + ",".join(map(str, ids)) + "}")))
    return [found.get(id, 0) for id in ids]


def chunks(tx: Transaction, ids: list[int]) -> dict[int, tuple[Chunk, str, str]]:
    """Each with its document's source and metadata."""
    sql = f"""SELECT c.id, source, metadata, {_CHUNK} FROM perdure_chunks c JOIN perdure_documents d ON d.id = document
              WHERE c.id IN"""
    return {row[0]: (Chunk._make(row[3:]), row[1], row[2]) for row in _in_batches(tx, sql, (), ids)}


def documents(tx: Transaction, owner: Owner, sources: Sequence[str] | None, *, shared: bool = False) -> list[Stored]:
    """An owner's, with these sources or any, in order of source. With `shared`, its tenant's come before its own."""
    sql = f"SELECT {', '.join(Stored._fields)} FROM perdure_documents WHERE {_VISIBLE if shared else _OWNER}"
    rows = tx.rows(sql, owner) if sources is None else _in_batches(tx, f"{sql} AND source IN", owner, sources)
    return sorted(map(Stored._make, rows))


def drafts(tx: Transaction, owner: Owner, sources: Sequence[str], *, shared: bool = False) -> list[Draft]:
    sql, found = f"SELECT {_CHUNK} FROM perdure_chunks WHERE id >= ? AND id < ? ORDER BY id", []
    for one in documents(tx, owner, sources, shared=shared):
        chunks = list(map(Chunk._make, tx.rows(sql, (one.id, one.id + one.chunks))))
        found.append(Draft(one.source, loads(one.metadata), one.fingerprint, chunks, one.folder, one.path, one.id))
    return found


def fingerprints(tx: Transaction, owner: Owner, sources: Sequence[str], setup: Setup) -> dict[str, str]:
    blocks(tx, owner, setup)  # a mismatch is refused before anything is embedded
    return {one.source: one.fingerprint for one in documents(tx, owner, sources)}


def folder_sources(tx: Transaction, owner: Owner, folder: str, after: str) -> list[str]:
    """The next few, in the database's order."""
    sql = f"SELECT source FROM perdure_documents WHERE {_OWNER} AND folder = ? AND source > ? ORDER BY source LIMIT ?"
    return tx.column(sql, (*owner, folder, after, _LISTED_SOURCES))


def outdated(tx: Transaction, collection: str, setup: Setup) -> tuple[Owner, list[str]] | None:
    """The owner and the sources of some documents that were not made with `setup`."""
    rows = tx.rows(
        """SELECT tenant, user_id, source FROM perdure_documents WHERE block = (
               SELECT id FROM perdure_blocks WHERE collection = ? AND setup <> ? LIMIT 1) LIMIT 100""",
        (collection, dumps(_placed(tx, setup))),
    )
    return (Owner(rows[0][0], rows[0][1], collection), [source for *_, source in rows]) if rows else None


# Writing


def _lock(tx: Transaction, owner: Owner) -> None:
    """The lock that erasing a user takes, so that a write is erased whole or not at all."""
    tx.serialize(f"owner {owner.tenant} {owner.user}")


def _placed(tx: Transaction, setup: Setup) -> Setup:
    in_pgvector = tx.postgres and tx.has_table("perdure_vectors")
    return setup._replace(store=setup.store or (IN_PGVECTOR if in_pgvector else IN_TABLE))


def swap(tx: Transaction, owner: Owner, setup: Setup, new: Sequence[Ready]) -> list[int]:
    """Store documents in place of those with the same sources, and return the ids of those."""
    _lock(tx, owner)
    blocks(tx, owner, None if any(ready.draft.replaces for ready in new) else setup)  # but for a conversion
    setup, old = _placed(tx, setup), {one.source: one for one in documents(tx, owner, [r.draft.source for r in new])}
    new = [r for r in new if r.draft.replaces in (None, r.draft.source in old and old[r.draft.source].id)]
    _remove(tx, owner, replaced := [old[ready.draft.source] for ready in new if ready.draft.source in old])
    filled = [ready for ready in new if ready.terms]
    home = _add_to_a_block(tx, owner, setup, filled) if filled else ""
    described, chunks = [], []
    for id, draft, terms, vectors in new:
        about = draft.folder, draft.path, draft.fingerprint, dumps(draft.metadata)
        described.append((id, *owner, draft.source, home if terms else "", len(terms), *about))
        for n, chunk in enumerate(draft.chunks):
            chunks.append((id + n, id, *owner[:2], vectors[n].tobytes() if setup.store == IN_TABLE else b"", *chunk))
    _insert(tx, "perdure_documents", described)
    _insert(tx, "perdure_chunks", chunks)
    if setup.store == IN_PGVECTOR:
        rows = [(r.id + n, dumps(vector)) for r in new for n, vector in enumerate((r.vectors / SCALE).tolist())]
        tx.insert("perdure_vectors", rows)
    elif setup.store != IN_TABLE:
        for ready in new:
            if not tx.row("UPDATE perdure_placed SET spared_until = 0 WHERE document = ? RETURNING 1", (ready.id,)):
                raise Conflict(f"The vectors of {ready.draft.source!r} took too long to store. Add it again.")
    return [stored.id for stored in replaced]


def _add_to_a_block(tx: Transaction, owner: Owner, setup: Setup, documents: Sequence[Ready]) -> str:
    """Make a block of them and of the small blocks that there are, and return its id."""
    ids, firsts = np.array([(r.id + n, r.id) for r in documents for n in range(len(r.terms))], np.int64).T
    own = np.concatenate([ready.vectors for ready in documents])
    own = own if setup.store in (IN_TABLE, IN_PGVECTOR) else own[:, :0]
    parts = [(ids, firsts, Postings.of([terms for ready in documents for terms in ready.terms]), own)]
    size, merged = len(ids), list[str]()
    sql = f"SELECT id, chunks FROM perdure_blocks WHERE {_OWNER} AND setup = ? AND chunks < ? ORDER BY chunks, id"
    for id, count in tx.rows(sql, (*owner, dumps(setup), BLOCK_CHUNKS)):
        if size < BLOCK_CHUNKS and count <= _MERGED_RATIO * size and (old := _take(tx, id)):
            parts.insert(0, (old.ids, old.documents, old.postings, vectors(tx, setup, old.ids.tolist())))
            size, merged = size + count, [id, *merged]
    home, *others = merged or [f"{time.time_ns():016x}{os.urandom(4).hex()}"]
    if not merged:
        tx.insert("perdure_blocks", [(home, *owner, dumps(setup), "", 0, b"")])
    elif others:
        tx.run(f"UPDATE perdure_documents SET block = ? WHERE block IN {marks(others)}", (home, *others))
        tx.run(f"DELETE FROM perdure_blocks WHERE id IN {marks(others)}", others)
    _store(tx, owner, home, Block.joined(parts))
    return home


def _take(tx: Transaction, id: str) -> Block | None:
    """A whole block, to be stored anew."""
    if not (row := tx.row(Bulky("SELECT arrays FROM perdure_blocks WHERE id = ?"), (id,))):
        return None
    pages = sorted(tx.rows(Bulky("SELECT number, entries FROM perdure_pages WHERE block = ?"), (id,)))
    tx.run("DELETE FROM perdure_pages WHERE block = ?", (id,))
    return Block.from_bytes(row[0], b"".join(page for _, page in pages))


def _store(tx: Transaction, owner: Owner, id: str, block: Block) -> None:
    if not len(block.ids):
        tx.run("DELETE FROM perdure_blocks WHERE id = ?", (id,))
        return
    version = os.urandom(8).hex()  # a count could repeat after a rollback or a restore
    sql = "UPDATE perdure_blocks SET version = ?, chunks = ?, arrays = ? WHERE id = ?"
    tx.run(sql, (version, len(block.ids), block.to_bytes(), id))
    entries = block.postings.entries.astype("<u4", copy=False)
    pages = np.split(entries, range(PAGE_ENTRIES, len(entries), PAGE_ENTRIES))
    _insert(tx, "perdure_pages", [(id, number, *owner[:2], page.tobytes()) for number, page in enumerate(pages)])


def delete(tx: Transaction, owner: Owner, named: Sequence[str] | None, tests: list[Condition]) -> int:
    """Delete those of the named documents, or of all, that pass the tests."""
    _lock(tx, owner)
    doomed = [one for one in documents(tx, owner, named) if passes(tests, one.source, loads(one.metadata))]
    _remove(tx, owner, doomed)
    tx.erased |= bool(doomed)
    return len(doomed)


def claim_folder(tx: Transaction, owner: Owner, folder: str, path: str, *, take: bool) -> None:
    where, values = f"{_OWNER} AND folder = ? AND path <> ?", (*owner, folder, path)
    if take:
        tx.run(f"UPDATE perdure_documents SET path = ? WHERE {where}", (path, *values))
    elif other := tx.row(f"SELECT path FROM perdure_documents WHERE {where} LIMIT 1", values):
        raise Conflict(
            f"{folder!r} was indexed from {other[0]}. If it has moved, say --name {folder} (name= in Python). "
            "If this is another, give it another name."
        )


def _remove(tx: Transaction, owner: Owner, doomed: Sequence[Stored]) -> None:
    """Their words leave their blocks too, so that nothing of them stays in the database."""
    for home, some in groupby(sorted(doomed, key=attrgetter("block")), attrgetter("block")):
        if old := _take(tx, home):
            _store(tx, owner, home, old.without([stored.id for stored in some]))
    for one in doomed:
        tx.run("DELETE FROM perdure_chunks WHERE id >= ? AND id < ?", (one.id, one.id + one.chunks))
        tx.run("DELETE FROM perdure_documents WHERE id = ?", (one.id,))


# Outside stores


def place(tx: Transaction, store: str, documents: Sequence[Ready]) -> None:
    """Committed before the vectors are sent. For an hour, no sweep takes them for those of a writer that died."""
    _insert(tx, "perdure_placed", [(ready.id, store, len(ready.terms), tx.time + 3600) for ready in documents])


def strays(tx: Transaction, store: str, among: Sequence[int] | None) -> list[tuple[int, int]]:
    """The documents, with their counts of chunks, that a store has and the database has not."""
    sql = """SELECT document, chunks FROM perdure_placed WHERE store = ? AND spared_until < ?
             AND NOT EXISTS (SELECT 1 FROM perdure_documents WHERE id = document)"""
    if among is None:
        return tx.rows(sql, (store, tx.time))
    return _in_batches(tx, f"{sql} AND document IN", (store, tx.time), among)


def forget_strays(tx: Transaction, documents: Sequence[int]) -> None:
    for batch in batches(documents):
        tx.run(f"DELETE FROM perdure_placed WHERE document IN {marks(batch)}", batch)
