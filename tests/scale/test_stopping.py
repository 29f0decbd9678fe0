"""What stopping a run costs on a server whose statistics lag behind its tables."""

import pytest

from perdure import Event, Runtime
from perdure.store import lifecycle, rows
from tests.scale.test_pruning import READ


@pytest.mark.parametrize(("stop", "status"), [("pause", "paused"), ("cancel", "cancelled")])
async def test_stopping_a_run_with_no_children_reads_no_others(postgres_url, stop, status):
    def stopping(tx):
        (before,) = tx.row(READ)
        lifecycle.request_stop(tx, "r7", stop)
        return rows.get(tx, "r7").status, tx.row(READ)[0] - before

    family = [rows.RunRow(f"r{n}", "job", "r0", 1, parent="r0" if n else None) for n in range(3000)]
    for run in family:
        run.status, run.dependants = "waiting", 1  # as when it has asked a question
    async with Runtime(database=postgres_url, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, [Event(run.id, 1, "run.queued", 1, {})]) for run in family])
        found, read = await runtime.write(stopping)
    assert found == status
    assert 0 < read < 100
