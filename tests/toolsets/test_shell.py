import asyncio
import os
import shutil
import socket
import subprocess
import sys

import pytest

from perdure import Runtime, ToolError, UsageError
from perdure.testing import call
from perdure.toolsets import Shell, shell
from tests.services import Unavailable, conda_program
from tests.toolsets.test_files import SECRETS, plant
from tests.toolsets.using import answers, scripted, use


@pytest.fixture
def bubblewrap(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{conda_program('bwrap', 'bubblewrap').parent}")
    if not Shell().sandboxed:
        raise Unavailable("bubblewrap may not make namespaces here.")


@pytest.fixture(params=[True, False], ids=["sandbox", "bare"])
def sandbox(request):
    if request.param:
        request.getfixturevalue("bubblewrap")
    return request.param


async def test_a_command_gives_its_output_and_exit_code(tmp_path, sandbox):
    command = "echo é > made; cat made; echo oops >&2; read -r line; printf '\\xff'; exit 3"
    results = await use([Shell(tmp_path, sandbox=sandbox, approval=False)], call("shell", command=command))
    assert results == [("ok", "é\noops\n\ufffd\n[Exit code 3.]")]
    assert (tmp_path / "made").exists()
    with pytest.raises(ToolError, match="NUL"):
        await Shell(tmp_path).run("\0")


async def test_no_secret_is_inherited(tmp_path, sandbox, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "MARKER")
    output = (await Shell(tmp_path, sandbox=sandbox, env={"GIVEN": "yes"}).run("env")).output
    assert "GIVEN=yes" in output
    assert "MARKER" not in output


async def test_output_is_bounded(tmp_path, sandbox, monkeypatch):
    tool = Shell(tmp_path, sandbox=sandbox, max_output_chars=20)
    assert (await tool.run("seq 100000")).output == "1\n2\n3\n4\n5\n\n[588,875 characters are left out.]\n99\n100000\n"
    monkeypatch.setattr(shell, "_FLOOD_BYTES", 10**6)
    assert "printed too much" in (await tool.run("yes")).stopped


async def test_memory_is_bounded_and_this_python_is_found(tmp_path, sandbox, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(shutil.which("bwrap") or "/none/"))
    tool = Shell(tmp_path, sandbox=sandbox, max_memory_bytes=64 * 2**20)
    done = await tool.run("""python -c 'import time; held = b"x" * 2**27; time.sleep(100)'; echo after""")
    assert (done.exit_code, done.stopped) == (None, "Stopped, because it held over 64 MiB of memory.")


def ticking(name):
    """A process that holds a named pipe open for as long as it lives."""
    return f"sh -c 'exec 3> {name}; echo up >&3; sleep 100'"


@pytest.mark.parametrize("ending", ["timeout", "cancel", "exit"])
async def test_the_whole_process_tree_is_ended(tmp_path, sandbox, ending, monkeypatch):
    starts = {"child": "{} &", "orphan": "({} &);"}
    if sandbox or ending != "exit":
        starts["session"] = "setsid {} &"
    if sandbox:
        starts["daemon"] = "(setsid {} &);"
    for name in *starts, "go":
        os.mkfifo(tmp_path / name)
    timers, timeout = [], asyncio.timeout
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: timers.append(timeout(seconds)) or timers[-1])
    command = " ".join(start.format(ticking(name)) for name, start in starts.items()) + " echo begun; cat go"
    running = asyncio.create_task(Shell(tmp_path, sandbox=sandbox).run(command))
    pipes = [await asyncio.to_thread(open, tmp_path / name) for name in starts]
    assert [await asyncio.to_thread(pipe.readline) for pipe in pipes] == ["up\n"] * len(pipes)
    with await asyncio.to_thread(open, tmp_path / "go", "w") as go:
        if ending == "timeout":
            timers[-1].reschedule(0)
            assert await running == shell.Completed("begun\n", None, "Stopped after 120 seconds.")
        elif ending == "cancel":
            running.cancel()
            await asyncio.wait([running])
        else:
            go.close()
            assert (await running).exit_code == 0
    for pipe in pipes:
        with pipe:
            assert await asyncio.wait_for(asyncio.to_thread(pipe.read), 20) == ""


async def test_a_process_that_is_born_while_the_tree_is_listed_is_ended(tmp_path, monkeypatch):
    for name in "parent", "late", "go":
        os.mkfifo(tmp_path / name)
    (tmp_path / "script").write_text(f"echo up > parent; read -r word < go; setsid {ticking('late')} & wait")
    tree, pipes = shell._tree, []

    def listed_too_soon(process):
        members = tree(process)
        if running.cancelling() and not pipes:
            (tmp_path / "go").write_text("now\n")
            pipes.append((tmp_path / "late").open())
            assert pipes[0].readline() == "up\n"
        return members

    monkeypatch.setattr(shell, "_tree", listed_too_soon)
    running = asyncio.create_task(Shell(tmp_path, sandbox=False).run("setsid sh script & wait"))
    assert await asyncio.to_thread((tmp_path / "parent").read_text) == "up\n"
    running.cancel()
    await asyncio.wait([running])
    with pipes[0] as pipe:
        assert await asyncio.wait_for(asyncio.to_thread(pipe.read), 20) == ""


async def test_a_command_that_is_cancelled_as_it_starts_is_ended(tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "child")
    start, pipes = subprocess.Popen.__init__, []

    def slow(*arguments, **options):
        start(*arguments, **options)
        pipes.append((tmp_path / "child").open())
        assert pipes[0].readline() == "up\n"
        running.cancel()

    monkeypatch.setattr(subprocess.Popen, "__init__", slow)
    running = asyncio.create_task(Shell(tmp_path, sandbox=False).run(f"{ticking('child')} & wait"))
    await asyncio.wait([running])
    with pipes[0] as pipe:
        assert await asyncio.wait_for(asyncio.to_thread(pipe.read), 20) == ""


async def test_a_timeout_is_a_known_outcome(tmp_path, sandbox):
    tool = Shell(tmp_path, sandbox=sandbox, approval=False, timeout=0.05)
    assert await use([tool], call("shell", command="sleep 50", timeout=99)) == [("ok", "[Stopped after 0.05 seconds.]")]


async def test_the_sandbox_has_no_network(tmp_path, bubblewrap):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f": > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert (await Shell(tmp_path).run(command)).exit_code
        assert (await Shell(tmp_path, network=True).run(command)).exit_code == 0


async def test_the_sandbox_shows_only_the_root_and_no_secret_in_it(tmp_path, bubblewrap):
    root = tmp_path / "root"
    plant(root, dict.fromkeys(SECRETS, "MARKER") | {"conf/prod.yml": "MARKER", "a.txt": "open", ".git/hooks/x": ""})
    plant(tmp_path, {"outside.txt": "MARKER", "root/.git/config": "url = https://me:MARKER@example.com/r"})
    plant(tmp_path, {"shared/b.txt": "shared", "shared/.env": "MARKER"})
    (root / "link").symlink_to(tmp_path / "outside.txt")
    tool = Shell(root, deny=["conf/prod.yml"], readable=[tmp_path / "shared"])
    command = (
        f"mv conf c; mv api node_modules; mv .env e; ln .ENV f; cat a.txt ../shared/b.txt link; grep -r MARK {tmp_path}"
    )
    for _ in range(2):
        output = (await tool.run(command)).output
        assert "openshared" in output
        assert "MARKER" not in output
    await tool.run("for f in ../outside.txt ../shared/b.txt .git/hooks/x .env; do echo changed > $f; done; rm -rf .git")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and "changed" in path.read_text()]
    assert (root / ".git/hooks/x").exists()


async def test_the_sandbox_hides_the_runtime_s_database(tmp_path, bubblewrap):
    agent = scripted([Shell(tmp_path)], call("shell", command="mv data d; cat */* | wc -c; rm -rf data"))
    async with Runtime([agent], database=f"sqlite:///{tmp_path}/data/state") as runtime:
        ((outcome, result),) = answers((await (await runtime.submit("worker", "Go.")).result()).events)
    assert outcome == "ok"
    assert "0" in result.splitlines()
    assert (tmp_path / "data/state").exists()


async def test_python_and_git_work_in_the_sandbox(tmp_path, bubblewrap):
    await asyncio.to_thread(subprocess.run, ["git", "init", "-q", tmp_path], check=True)
    done = await Shell(tmp_path).run(f'{sys.executable} -c \'import pydantic; open("a", "w")\'; git status --short')
    assert done.output == "?? a\n"


async def test_a_hidden_file_is_never_taken_for_an_empty_one(tmp_path, bubblewrap):
    plant(tmp_path, {".npmrc": "MARKER\n", "a": "old\n"})
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b -c maintenance.auto=0 commit -qm a"
    assert (await Shell(tmp_path, sandbox=False).run(commit)).exit_code == 0
    shell = Shell(tmp_path)
    for command in "echo new > a; git diff", "git stash", "git commit -am b", "cp .npmrc copy":
        assert (await shell.run(command)).exit_code
    assert "+new" in (await shell.run("git diff -- . ':!.npmrc'")).output
    assert (tmp_path / ".npmrc").read_text() == "MARKER\n"


async def test_without_a_sandbox_each_command_needs_approval(tmp_path, bubblewrap, monkeypatch):
    async def asked(**options):
        seen = []
        await use([Shell(tmp_path, **options)], call("shell", command=":"), ask=lambda p: bool(seen.append(p)))
        return bool(seen)

    assert [await asked(), await asked(network=True), await asked(sandbox=False)] == [False, True, True]
    plant(tmp_path, {"bin/bwrap": "#!/bin/sh\nexit 1"})
    (tmp_path / "bin/bwrap").chmod(0o755)
    for path in tmp_path, tmp_path / "bin":  # missing, then unable to work
        monkeypatch.setenv("PATH", str(path))
        assert await asked()
        with pytest.raises(UsageError, match="Install bubblewrap"):
            Shell(tmp_path, sandbox=True)


def test_what_cannot_be_read_is_passed_over_and_stays_hidden(tmp_path, bubblewrap):
    plant(tmp_path, {"locked/.env": "MARKER", "sub/locked/a": "MARKER", "sub/closed": "MARKER", "open": "MARK"})
    for name in "locked", "sub/locked", "sub/closed":
        (tmp_path / name).chmod(0)
    script = """
import asyncio, perdure.toolsets as t
print(t.Files().grep("MARK"), t.Files().grep("MARK."), *t.Files().glob("*").split())
print(asyncio.run(t.Shell(sandbox=True).run("chmod 700 locked; cat locked/.env")).output)
"""
    # Root reads everything, unless it gives that up.
    limited = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    output = subprocess.check_output([*limited, sys.executable, "-c", script], cwd=tmp_path, text=True)
    for name in "locked", "sub/locked":
        (tmp_path / name).chmod(0o700)
    assert output.startswith("open:1:MARK No line matches. open sub/closed\n")
    assert "No such file" in output
