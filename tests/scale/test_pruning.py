"""What pruning costs on a server whose statistics lag behind its tables."""

from perdure import Runtime
from perdure.store import erasure, rows

READ = "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^perdure_runs'"


async def test_pruning_does_not_read_the_table_again_for_each_family(postgres_url):
    def prune(tx):
        (before,) = tx.row(READ)
        return erasure.prune(tx, 3, 100), tx.row(READ)[0] - before

    over = {"status": "completed", "ended_at": 2}
    runs = [rows.RunRow(f"r{n:04}", "job", f"r{n:04}", 1, **over) for n in range(3000)]
    runs += [rows.RunRow("child", "job", "r0000", 1, parent="r0000", depth=1, **over)]
    runs += [rows.RunRow("grandchild", "job", "r0000", 1, parent="child", depth=2, **over)]
    async with Runtime(database=postgres_url, concurrency=0) as runtime:
        await runtime.write(rows.insert_all, [(run, []) for run in runs])
        erased, read = await runtime.write(prune)
    assert erased == 102
    assert 0 < read < 10 * len(runs)
