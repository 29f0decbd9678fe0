"""What stopping a run costs on a server whose statistics lag behind its tables."""

from perdure import Runtime
from perdure.store import lifecycle, rows
from tests.scale.test_pruning import READ


async def test_stopping_a_run_with_no_children_reads_no_others(postgres_url):
    def pause(tx):
        (before,) = tx.row(READ)
        lifecycle.request_stop(tx, "r7", "pause")
        return rows.get(tx, "r7").status, tx.row(READ)[0] - before

    runs = [rows.RunRow(f"r{n}", "job", f"r{n}", 1, status="waiting") for n in range(3000)]
    async with Runtime(database=postgres_url, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, []) for run in runs])
        status, read = await runtime.write(pause)
    assert status == "paused"
    assert 0 < read < 100
