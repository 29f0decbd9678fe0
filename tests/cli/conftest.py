import json
import os
import select
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

from tests.provider import Provider

APP = '''
import time
from pathlib import Path

from perdure import Agent, Context, tool, workflow

print("the app was imported")

def enter(line):
    with open("ledger", "a") as file:
        file.write(f"{line}\\n")

def lookup(ctx: Context, order: int) -> str:
    """Look up an order."""
    print("a tool printed")
    ctx.emit("progress", "half")
    enter(f"lookup {order}")
    time.sleep(order // 100)
    return "delivered"

@tool(approval=True)
def refund(order: int, note: str = "") -> str:
    """Refund an order."""
    print(note)
    enter(f"refund {order}")
    return "refunded"

clerk = Agent("clerk", tools=[lookup, refund])
support = Agent("support", tools=[lookup, refund, clerk])
'''
FLOWS = """
from perdure import Context, workflow

@workflow
async def double(ctx: Context, input: dict) -> dict:
    return {"total": input["n"] * await ctx.ask("Times what?", options=[2, 3])}

@workflow
async def broken(ctx: Context) -> None:
    raise ValueError("no good")
"""


class Terminal:
    """A command on a pseudo-terminal."""

    def __init__(self, process, fd):
        self.process, self.fd, self.raw, self._seen = process, fd, b"", 0

    def expect(self, text):
        give_up = time.monotonic() + 30
        while (found := self.raw.find(text.encode(), self._seen)) < 0:
            assert time.monotonic() < give_up and self._read(), f"{text!r} is not in {self.raw.decode()}"
        self._seen = found + len(text.encode())

    def type(self, text):
        os.write(self.fd, text.encode())

    def finish(self):
        while self._read():
            pass
        return self.process.wait(30)

    def _read(self):
        if not select.select([self.fd], [], [], 0.1)[0]:
            return self.process.poll() is None
        try:
            self.raw += (chunk := os.read(self.fd, 65_536))
        except OSError:
            return False
        return bool(chunk)


class Shell:
    """Runs the real command in a folder of its own, against a stand-in provider."""

    def __init__(self, folder, provider, stack):
        self.folder, self.provider, self._stack = folder, provider, stack
        dropped = ("_API_KEY", "_BASE_URL", "_COLOR")
        kept = {k: v for k, v in os.environ.items() if not (k.endswith(dropped) or k.startswith("PERDURE_"))}
        self.env = kept | provider.env | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}

    def __call__(self, *words, code=0, input=""):
        process = self.start(*words)
        out, err = process.communicate(input.encode(), timeout=500)
        assert process.returncode == code, err.decode()
        assert b"Traceback" not in err
        return out.decode(), err.decode()

    def json(self, *words, **options):
        return json.loads(self(*words, "--json", **options)[0])

    def start(self, *words, **options):
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        command = [sys.executable, "-m", "perdure", *words]
        process = self._stack.enter_context(subprocess.Popen(command, cwd=self.folder, env=self.env, **options))
        self._stack.callback(process.kill)
        return process

    def terminal(self, *words):
        ours, theirs = os.openpty()
        self._stack.callback(os.close, ours)
        process = self.start(*words, stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        return Terminal(process, ours)

    def wait_for_requests(self, number):
        give_up = time.monotonic() + 30
        while len(self.provider.requests) < number:
            assert time.monotonic() < give_up
            time.sleep(0.01)

    @property
    def ledger(self):
        path = self.folder / "ledger"
        return path.read_text().splitlines() if path.exists() else []


@pytest.fixture
def perdure(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    (tmp_path / "flows.py").write_text(FLOWS)
    with Provider() as provider, ExitStack() as stack:
        yield Shell(tmp_path, provider, stack)
    assert not provider.rejected
