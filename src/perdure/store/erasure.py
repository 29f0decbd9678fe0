"""Removing runs for good. What they spent stays, without content, so that bills still add up."""

from collections.abc import Sequence
from itertools import product

from perdure.core.messages import Media, content_parts
from perdure.store import entries, rows, tables
from perdure.store.transaction import Transaction, batches, marks

_SPENT = f"tenant, user_id, program, created_at, {rows.USAGE_COLUMNS}"
_OF_A_RUN = "events", "signals", "requests", "keys", "drafts", "feedback", "entries", "watchers"
_OWNER = "tenant = ? AND user_id = ?"
CONVERSATION = f"{_OWNER} AND conversation = ?"
_NEEDED = "(m.ended_at IS NULL OR m.ended_at >= ? OR m.wake_at IS NOT NULL)"
OVER = f"""r.parent IS NULL AND r.conversation IS NULL AND r.ended_at < ? AND r.wake_at IS NULL
    AND NOT EXISTS (SELECT 1 FROM perdure_runs m WHERE m.root = r.id AND m.parent IS NOT NULL AND {_NEEDED})"""
"""The condition for a root `r` outside any conversation whose family was over by a time, which is given twice."""
IDLE = f"""c.updated_at < ? AND c.active_run IS NULL
    AND NOT EXISTS (SELECT 1 FROM perdure_conversations f
                    WHERE f.tenant = c.tenant AND f.user_id = c.user_id AND f.base = c.id)
    AND NOT EXISTS (SELECT 1 FROM perdure_runs m
                    WHERE m.tenant = c.tenant AND m.user_id = c.user_id AND m.conversation = c.id AND {_NEEDED})"""
"""The same for a conversation `c`, which also stays while a fork rests on it."""
_BY_OWNER = {f"perdure_{name}" for name in ("runs", "files", "spent", "entries", "blocks", "documents", "chunks")}
"""The tables with an index that begins with tenant and user."""
_SKIPPING = """WITH RECURSIVE found (each_tenant) AS (
                   SELECT min(tenant) FROM {0} UNION ALL
                   SELECT (SELECT min(tenant) FROM {0} WHERE tenant > each_tenant) FROM found
                   WHERE each_tenant IS NOT NULL)
               SELECT each_tenant FROM found
               WHERE (SELECT min(user_id) FROM {0} WHERE tenant = each_tenant AND user_id >= ?) = ?"""


def erase_conversation(tx: Transaction, tenant: str, user: str, conversation: str) -> int:
    owner = tenant, user, conversation
    found = tx.row(
        "DELETE FROM perdure_conversations WHERE tenant = ? AND user_id = ? AND id = ? RETURNING base", owner
    )
    # A fork must not inherit from a later conversation that happens to take the same id.
    tx.run("UPDATE perdure_conversations SET base = NULL WHERE tenant = ? AND user_id = ? AND base = ?", owner)
    count = _erase_turns(tx, CONVERSATION, owner)  # first, so that none of its runs stores anything after this
    clear_tables(tx, owner)
    return count + (_trim_remnant(tx, tenant, user, found[0]) if found and found[0] else 0)


def clear_tables(tx: Transaction, conversation: Sequence[str]) -> None:
    tenant, user, id = conversation
    owners = _aliases(tx, tenant, user)
    for table, by_conversation in tables.owned(tx).items():
        for owner in owners if by_conversation else ():
            tx.run(f"DELETE FROM {table} WHERE {CONVERSATION}", (*owner, id))


def visitors(tenant: str, user: str) -> entries.Place:
    """Lists who a user was before logging in. An app's own rows keep that name, since its keys may forbid a move."""
    return entries.Place(tenant, user, "", "", "visitors")


def _aliases(tx: Transaction, tenant: str, user: str) -> list[tuple[str, str]]:
    return [(tenant, user), *(("", visitor) for visitor in entries.items(tx, visitors(tenant, user), ""))]


def attach(tx: Transaction, run_id: str, file_ids: Sequence[str]) -> None:
    """Note a run's uploads, in the transaction that stores its copies. Those cannot say, as a hook may mask them.

    The note is an entry with the file's id for a conversation, so an index leads to it from either id.
    """
    for file_id in file_ids:
        entries.put(tx, entries.Place("", "", file_id, run_id, "upload"), "", None)


def _erase_turns(tx: Transaction, where: str, parameters: Sequence[str]) -> int:
    """With their uploads. A run from format 1 or from Python code has no notes, so its copies are matched too."""
    runs, owner = f"SELECT id FROM perdure_runs WHERE {where}", parameters[:2]
    uploads = tx.column(
        f"SELECT conversation FROM perdure_entries WHERE space = 'upload' AND run IN ({runs})", parameters
    )
    if tx.row(f"SELECT 1 FROM perdure_files WHERE {_OWNER} LIMIT 1", owner):
        same = f"SELECT id FROM perdure_files WHERE {_OWNER} AND name = ? AND base64 = ? AND created_at <= ?"
        for copy, latest in _given(tx, where, parameters, '"media"').items():
            uploads += tx.column(same, (*owner, *copy, latest))
    count = _erase(tx, where, parameters)
    _erase_uploads(tx, uploads)
    return count


def _erase_uploads(tx: Transaction, file_ids: Sequence[str]) -> None:
    """But for those that a run still has."""
    file = f"SELECT tenant, user_id, name, base64, created_at FROM perdure_files WHERE id = ?{tx.for_update}"
    noted = "SELECT 1 FROM perdure_entries WHERE tenant = '' AND user_id = '' AND conversation = ? AND space = 'upload'"
    for file_id in sorted(set(file_ids)):
        # The lock comes first, or two erasures at once could each leave the file to the other.
        if (found := tx.row(file, (file_id,))) and not tx.row(f"{noted} LIMIT 1", (file_id,)):
            *owner, name, data, created_at = found
            if _given(tx, _OWNER, owner, data[-100:]).get((name, data), 0) < created_at:
                tx.run("DELETE FROM perdure_files WHERE id = ?", (file_id,))
                tx.erased = True


def _given(tx: Transaction, where: str, parameters: Sequence[str], sample: str) -> dict[tuple[str, str], float]:
    """When these runs were last given each file, by name and content. It reads only messages that hold `sample`."""
    said = f"""WHERE run IN (SELECT id FROM perdure_runs WHERE {where}) AND type IN ('run.queued', 'message.received')
               AND data LIKE ? ORDER BY time"""
    return {
        (part.name, part.data): event.timestamp
        for event in rows.events(tx, said, (*parameters, f"%{sample}%"))
        for part in content_parts(event.data.get("input") or event.data.get("message"))
        if isinstance(part, Media) and part.name and part.data is not None
        if "\0" not in part.name + part.data  # no upload has one, and PostgreSQL would refuse to look
    }


def erase_unshared(tx: Transaction, tenant: str, user: str, conversation: str) -> int:
    """Erase a conversation, but for the turns that its forks show.

    Those stay as a remnant: a conversation whose id is its `uid`, which is in no list and goes with the last fork.
    """
    owner, of = (tenant, user, conversation), "WHERE tenant = ? AND user_id = ? AND"
    rename = f"UPDATE perdure_conversations SET id = uid, title = NULL, active_run = NULL {of} id = ? RETURNING id"
    if not (found := tx.row(rename, owner)) or found[0] == conversation:
        return erase_conversation(tx, *owner)
    tx.run(f"UPDATE perdure_conversations SET base = ? {of} base = ?", (*found, *owner))
    tx.run(f"UPDATE perdure_runs SET conversation = ? {of} conversation = ? AND ended_at IS NOT NULL", (*found, *owner))
    return erase_conversation(tx, *owner) + _trim_remnant(tx, tenant, user, found[0])


def _trim_remnant(tx: Transaction, *owner: str) -> int:
    of = "FROM perdure_conversations WHERE tenant = ? AND user_id = ? AND"
    if not tx.row(f"SELECT 1 {of} id = ? AND id = uid{tx.for_update}", owner):
        return 0
    if not tx.row(f"SELECT 1 {of} base = ?", owner):
        return erase_conversation(tx, *owner)
    shown = """SELECT r.id FROM perdure_conversations f JOIN perdure_runs r
                 ON r.tenant = f.tenant AND r.user_id = f.user_id AND r.conversation = f.base AND r.turn < f.base_turn
               WHERE f.tenant = ? AND f.user_id = ? AND f.base = ?
                 AND NOT EXISTS (SELECT 1 FROM perdure_runs retry
                                 WHERE retry.retry_of = r.id AND retry.turn <= f.base_turn)"""
    return _erase_turns(tx, f"{CONVERSATION} AND root NOT IN ({shown})", owner * 2)


def tenants_of(tx: Transaction, user: str) -> list[str]:
    """Those in which a user of this name has anything. Where an index allows, it skips from one to the next."""
    tenants = set[str]()
    for table in "perdure_runs", "perdure_files", "perdure_spent", *tables.owned(tx):
        if table in _BY_OWNER:
            tenants.update(tx.column(_SKIPPING.format(table), (user, user)))
        else:
            tenants.update(tx.column(f"SELECT DISTINCT tenant FROM {table} WHERE user_id = ?", (user,)))
    return sorted(tenants)


def erase_user(tx: Transaction, tenant: str, user: str) -> int:
    owner = tenant, user
    tx.run("DELETE FROM perdure_conversations WHERE tenant = ? AND user_id = ?", owner)
    tx.run(f"DELETE FROM perdure_files WHERE {_OWNER}", owner)  # which spares the search for their copies
    count, tx.erased = _erase_turns(tx, _OWNER, owner), True
    tx.serialize(f"owner {tenant} {user}")  # or a write to several tables could land between two of these
    for table, alias in product(["perdure_files", *tables.owned(tx)], _aliases(tx, *owner)):
        tx.run(f"DELETE FROM {table} WHERE {_OWNER}", alias)
    tx.run("UPDATE perdure_spent SET user_id = '' WHERE tenant = ? AND user_id = ?", owner)
    return count


def prune(tx: Transaction, before: float, limit: int) -> int:
    """Erase up to `limit` whole conversations and `limit` other families that were over by `before`."""
    tx.run("DELETE FROM perdure_files WHERE created_at < ?", (before,))  # a run has its own copy
    due = before, before, limit
    idle = tx.rows(f"SELECT tenant, user_id, id FROM perdure_conversations c WHERE {IDLE} LIMIT ?{tx.skip_locked}", due)
    over = tx.column(f"SELECT id FROM perdure_runs r WHERE {OVER} ORDER BY id LIMIT ?", due)
    count = sum(erase_conversation(tx, *conversation) for conversation in idle)
    # All at once and by their roots: to follow each family's parents, PostgreSQL may read the whole table.
    families = f"(id IN {marks(over)} OR (parent IS NOT NULL AND root IN {marks(over)}))"
    return count + (_erase(tx, families, over * 2) if over else 0)


def forget(tx: Transaction, root: str) -> list[str]:
    """Drop a family and its usage, and return its ids. This is how an in-memory run leaves nothing behind."""
    _delete(tx, ids := tx.column(rows.FAMILY, (root,)))
    return ids


def _erase(tx: Transaction, where: str, parameters: Sequence[str]) -> int:
    ids = rows.lock_all(tx, where, parameters)
    tx.run(
        f"INSERT INTO perdure_spent ({_SPENT}) SELECT {_SPENT} FROM perdure_runs WHERE calls > 0 AND {where}",
        parameters,
    )
    _delete(tx, ids)
    tx.erased |= bool(ids)
    return len(ids)


def _delete(tx: Transaction, ids: Sequence[str]) -> None:
    for batch in batches(ids):
        # With the row gone, a worker that still holds the run fails its next fence and commits nothing.
        tx.run(f"DELETE FROM perdure_runs WHERE id IN {marks(batch)}", batch)
        for table in _OF_A_RUN + ("listing",) * tx.has_table("perdure_listing"):  # the console makes it on first use
            tx.run(f"DELETE FROM perdure_{table} WHERE run IN {marks(batch)}", batch)
    tx.notice.changed.update(ids)
