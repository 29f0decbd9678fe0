"""Who is working, and which programs this database has ever had a worker for."""

from dataclasses import dataclass

from pydantic_core import from_json

from perdure.core.jsontext import dumps
from perdure.store.transaction import Transaction

_COLUMNS = "id, host, pid, programs, queues, concurrency"


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    id: str
    host: str
    pid: int
    programs: list[str]
    queues: list[str] | None
    """None means every queue."""
    concurrency: int


def announce(tx: Transaction, worker: WorkerInfo, lease_seconds: float) -> None:
    tx.run("DELETE FROM perdure_workers WHERE alive_until < ?", (tx.now - 86_400,))
    lists = dumps(worker.programs), dumps(worker.queues)
    row = worker.id, worker.host, worker.pid, *lists, worker.concurrency, tx.now + lease_seconds
    tx.insert(f"perdure_workers ({_COLUMNS}, alive_until)", [row])
    for name in sorted(worker.programs):
        tx.run("INSERT INTO perdure_programs (name) VALUES (?) ON CONFLICT DO NOTHING", (name,))


def retire(tx: Transaction, worker_id: str) -> None:
    tx.run("DELETE FROM perdure_workers WHERE id = ?", (worker_id,))


def alive(tx: Transaction) -> list[WorkerInfo]:
    found = tx.rows(f"SELECT {_COLUMNS} FROM perdure_workers WHERE alive_until > ? ORDER BY host, pid", (tx.now,))
    return [
        WorkerInfo(id, host, pid, from_json(programs), from_json(queues), concurrency)
        for id, host, pid, programs, queues, concurrency in found
    ]


def programs(tx: Transaction) -> set[str]:
    return {name for (name,) in tx.rows("SELECT name FROM perdure_programs")}
