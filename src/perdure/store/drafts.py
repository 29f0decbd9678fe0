"""Live text on its way to readers in other processes. Losing it costs nothing that was promised."""

from collections.abc import Sequence

from pydantic_core import from_json

from perdure.core.events import Draft
from perdure.core.jsontext import dumps
from perdure.store.transaction import Transaction


def write(tx: Transaction, drafts: Sequence[tuple[str, int, Draft]]) -> None:
    """Add new pieces, each given with its run and epoch. Those of an old epoch are never read."""
    rows = [(run, epoch, draft.after, draft.first, dumps(draft.pieces)) for run, epoch, draft in drafts]
    tx.insert("perdure_drafts", rows)


def read(tx: Transaction, run_id: str, epoch: int, known: tuple[int, int] = (0, 0)) -> Draft | None:
    """The pieces past `known`, which is a draft's `after` and how many of its pieces the reader has."""
    rows = tx.rows(
        """SELECT after_seq, position, pieces FROM perdure_drafts
           WHERE run = ? AND epoch = ? AND (after_seq, position) >= (?, ?) ORDER BY after_seq, position""",
        (run_id, epoch, *known),
    )
    if not rows:
        return None
    draft = Draft(rows[0][0], [], rows[0][1])
    for after, position, pieces in rows:
        if (after, position) == (draft.after, draft.first + len(draft.pieces)):  # stop at a lost batch
            draft.pieces += from_json(pieces)
    return draft


def clear(tx: Transaction, run_id: str) -> None:
    tx.run("DELETE FROM perdure_drafts WHERE run = ?", (run_id,))
