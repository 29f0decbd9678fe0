import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import perdure as package
from perdure import Event, Runtime
from perdure.cli.demo import verify
from perdure.cli.view import _Tail
from perdure.store.claims import OWN_QUEUE


def test_help_loads_no_command():
    command = [sys.executable, "-X", "importtime", "-m", "perdure", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "doctor" in done.stdout
    assert not [name for name in (" rich", " aiohttp", " perdure.cli.") if name in done.stderr]


def test_init_writes_a_project_that_works_and_overwrites_nothing(perdure):
    (perdure.folder / ".env").write_text("MINE=1\n")
    perdure("init")
    assert (perdure.folder / ".env").read_text() == "MINE=1\n"
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=perdure.folder, check=True)
    (support,) = perdure.json("tools", "--app", "agents.py")
    assert [(tool["name"], tool["approval"]) for tool in support["tools"]] == [
        ("order_status", False),
        ("refund", True),
    ]
    assert "nothing was written" in perdure("init", code=1)[1]


def test_doctor_names_fixes_and_no_secrets(perdure):
    perdure.env["OPENAI_BASE_URL"] = perdure.provider.url.replace("://", "://ada:hunter2@")
    out, _ = perdure("doctor")
    assert "OPENAI_API_KEY" in out and "test-key" not in out and "hunter2" not in out
    assert re.search("Installed: .*server", out) and out.count("extras") <= 2
    assert not (perdure.folder / ".perdure").exists()
    out, _ = perdure("doctor", "--model", "groq:m", "--database", "sqlite:///shop.py", code=1)
    assert "Set GROQ_API_KEY" in out and "Choose another path" in out


async def test_doctor_finds_runs_that_a_live_worker_will_never_take(perdure):
    @package.workflow
    async def trial(ctx):
        pass

    url = f"sqlite:///{perdure.folder}/runs.db"
    async with Runtime([trial], database=url, concurrency=0) as interrupted:
        run = await interrupted.submit(trial, queue=OWN_QUEUE)
    async with Runtime([trial], database=url):
        out, _ = perdure("doctor", "--database", url)
    assert "1 live worker" in out and "An interrupted eval left 1 run of 'trial'" in out and f"cancel {run.id}" in out


def test_migrate_makes_the_tables_of_every_battery_and_of_the_app(perdure):
    with (perdure.folder / "shop.py").open("a") as app:
        app.write("from perdure import Tables\nORDERS = Tables('orders', [['CREATE TABLE orders (id TEXT)']])")
    perdure("migrate", "--app", "shop.py")
    sources = "".join(path.read_text() for path in Path(package.__file__).parent.rglob("*.py"))
    with closing(sqlite3.connect(perdure.folder / ".perdure/perdure.db")) as database:
        made = {name for (name,) in database.execute("SELECT name FROM perdure_tables")}
    assert made == {"orders", *re.findall(r'= Tables\(\s*"(\w+)"', sources)}


def test_migrate_takes_a_file_of_tables_alone_and_names_a_bad_one(perdure, shared_database):
    source = "from perdure import Tables\nORDERS = Tables('orders', [['{} TABLE orders (id TEXT)']])"
    (perdure.folder / "orders.py").write_text(source.format("MAKE"))
    _, error = perdure("migrate", "--app", "orders.py", "--database", shared_database, code=1)
    assert "'orders'" in error and "MAKE" in error
    (perdure.folder / "orders.py").write_text(source.format("CREATE"))
    perdure("migrate", "--app", "orders.py", "--database", shared_database)
    with Runtime(database=shared_database) as runtime:
        assert runtime.sync(runtime.read(lambda tx: tx.has_table("orders")))
    (perdure.folder / "empty.py").touch()
    assert "no top-level" in perdure("migrate", "--app", "empty.py", code=1)[1]


def test_a_frame_does_not_grow_with_the_answer():
    tail = _Tail()
    tail.add("Some code:\n```python\n")
    for number in range(100_000):
        tail.add(f"x = {number}\n")
    assert str(tail).startswith("```python\nx = ") and len(str(tail)) < 10_000


@pytest.mark.parametrize("repeated", ["refund 1", "model reply"])
def test_the_demo_would_notice_a_repeat(repeated):
    types = "model.completed", "tool.started", "model.completed", "run.completed"
    events = [Event("r", seq, type, 0, {"name": "refund"}) for seq, type in enumerate(types, 1)]
    entries = ["process 1: model reply", "process 1: refund 1", "process 2: model reply"]
    assert all(verify(events, entries, [1, 2]).values())
    assert not all(verify(events, [*entries, f"process 2: {repeated}"], [1, 2]).values())


@pytest.mark.timeout(600)
def test_the_demo_on_the_real_local_model(perdure):
    for name in perdure.provider.env:
        del perdure.env[name]
    perdure.env |= {name: value for name, value in os.environ.items() if name == "PERDURE_CACHE_DIR"}
    report = perdure.json("demo")
    assert list(report["checks"].values()) == [True] * 3
    shown, _ = perdure("runs", "show", report["id"])
    assert "refund(order=4417)" in shown and "Attempt 2" in shown
