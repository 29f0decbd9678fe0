"""Dropping the content of runs, once nothing can need it to run. Their rows, usage and events' metadata stay.

A family or a conversation loses its content whole, in one transaction, so no run ever resumes from half a history.
"""

from collections.abc import Sequence

from perdure.core.content import without_content
from perdure.store import rows
from perdure.store.erasure import CONVERSATION, IDLE, OVER, clear_tables
from perdure.store.transaction import Transaction, batches, marks

_KEPT = "r.dropped IS NULL AND r.parent IS NULL"


def drop(tx: Transaction, families_before: float, conversations_before: float, limit: int) -> int:
    """Drop that of up to `limit` families and `limit` conversations that were over by then. Returns how many."""
    # A retry may yet take up the children of the run that it retries.
    families = tx.rows(
        f"""SELECT id FROM perdure_runs r WHERE r.dropped IS NULL AND {OVER}
              AND NOT EXISTS (SELECT 1 FROM perdure_runs m WHERE m.retry_of = r.id AND m.dropped IS NULL)
            LIMIT ?{tx.skip_locked}""",
        (families_before, families_before, limit),
    )
    # The lock keeps a new turn out. It is the first that a submit takes.
    conversations = tx.rows(
        f"""SELECT tenant, user_id, id FROM perdure_conversations c
            WHERE (tenant, user_id, id) IN (SELECT r.tenant, r.user_id, r.conversation FROM perdure_runs r
                                            WHERE {_KEPT} AND r.conversation IS NOT NULL AND r.ended_at < ?)
              AND {IDLE} LIMIT ?{tx.skip_locked}""",
        (*[conversations_before] * 3, limit),
    )
    ids = [run_id for root in families for run_id in tx.column(rows.FAMILY, root)]
    untitle = "UPDATE perdure_conversations SET title = NULL, base = NULL WHERE tenant = ? AND user_id = ? AND id = ?"
    for key in conversations:
        ids += tx.column(f"SELECT id FROM perdure_runs WHERE {CONVERSATION} AND dropped IS NULL", key)
        tx.run(untitle, key)
        clear_tables(tx, key)
    for batch in batches(ids):
        _rewrite(tx, batch)
    return len(families) + len(conversations)


def _rewrite(tx: Transaction, ids: Sequence[str]) -> None:
    # Unlisted, so that the console's search forgets any words that it has of them.
    tx.run(f"UPDATE perdure_runs SET dropped = 1, listed = '' WHERE id IN {marks(ids)}", ids)
    events = [without_content(event) for run_id in ids for event in rows.journal(tx, run_id)]
    for table in "perdure_events", "perdure_drafts":
        tx.run(f"DELETE FROM {table} WHERE run IN {marks(ids)}", ids)
    # An upload may outlast the content, and an erasure must still find it.
    tx.run(f"DELETE FROM perdure_entries WHERE run IN {marks(ids)} AND space <> 'upload'", ids)
    tx.insert(rows.EVENTS, rows.to_rows(events))
    tx.run(f"UPDATE perdure_feedback SET comment = NULL WHERE run IN {marks(ids)}", ids)
    tx.erased = True


def drop_files(tx: Transaction, before: float) -> None:
    """A run has its own copy of an upload. A file that a tool stored stays for as long as that run's content may."""
    dropped = tx.rows(
        f"""DELETE FROM perdure_files WHERE created_at < ? AND NOT EXISTS (
                SELECT 1 FROM perdure_runs r WHERE {_KEPT} AND r.created_at <= perdure_files.created_at
                   AND r.tenant = perdure_files.tenant AND r.user_id = perdure_files.user_id)
            RETURNING id""",
        (before,),
    )
    tx.erased |= bool(dropped)
