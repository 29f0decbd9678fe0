"""Shell commands. One runs in the sandbox or with a person's approval, and nothing that it starts outlives it."""

import asyncio
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import psutil
import rgapi
from pydantic import Field

from perdure import Context, Tool, ToolError, UsageError, invoke
from perdure.agent.tools import Approval
from perdure.toolsets.output import Bounded
from perdure.toolsets.paths import Root, Secrets, folder, globs_in, own_databases, past_unreadable

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ", "VIRTUAL_ENV")
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
_ETC = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "passwd", "group", "localtime", "os-release"),
    *("hosts", "nsswitch.conf", "resolv.conf", "ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "mime.types", "fonts"),
)
_APPLICATIONS = ("/usr/src", "/usr/local/src", "/usr/local/etc")
"""Where container images put an application and its settings."""
_PYTHON = ("bin", "lib", "lib64", "include", "share", "pyvenv.cfg")
_PACKAGES = ["site-packages", "node_modules", "**/.git/objects"]
"""Not searched for secrets: they are large, and their certificates are public."""
_TOKEN_IN_GIT = re.compile(rb"(?i)https?://[^/\s]+@|extraheader|password|token")
_FLOOD_BYTES = 256 * 2**20
_COMMAND_BYTES = 100_000
_WEIGH_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class Completed:
    output: str
    """Standard output and error as they came, with the middle left out if there was too much."""
    exit_code: int | None
    """None if the command was stopped."""
    stopped: str | None = None
    """Why it was stopped."""


class Shell:
    """Runs commands in a folder. On Linux with bubblewrap they can write nowhere else, and have no network.

    Args:
        root: The working directory, or a function of the context that gives it.
        timeout: The most seconds that a command may take.
        max_memory_bytes: What a command's processes may hold together. The default is half of the machine's.
        sandbox: True refuses to work without a sandbox, and False uses none.
        approval: By default, only a command outside a sandbox or with the network needs an operator's.
        env: Variables for the commands. Of this process's own they get only the path, language and time zone.
        readable, writable: More folders for the sandbox to show.
        deny: Globs that the sandbox hides, beside the usual homes of secrets.
    """

    def __init__(
        self,
        root: Root = ".",
        *,
        timeout: float = 120,
        max_output_chars: int = 30_000,
        max_memory_bytes: int | None = None,
        sandbox: bool | None = None,
        network: bool = False,
        approval: Approval | None = None,
        env: Mapping[str, str] | None = None,
        readable: Iterable[str | Path] = (),
        writable: Iterable[str | Path] = (),
        deny: Iterable[str | os.PathLike[str]] = (),
    ) -> None:
        if timeout <= 0 or isinstance(readable, str) or isinstance(writable, str):
            raise UsageError("Shell needs a timeout above 0, and lists of folders for `readable` and `writable`.")
        self._root = root if callable(root) else folder(root, None)
        self._timeout, self._max_output_chars, self._env = timeout, max_output_chars, dict(env or {})
        self._max_memory_bytes = max_memory_bytes or psutil.virtual_memory().total // 2
        self._sandbox, self._network, self._secrets = sandbox, network, Secrets(globs_in({"": self._root}, deny))
        self._more = dict.fromkeys((folder(path, None) for path in readable), "--ro-bind")
        self._more |= dict.fromkeys((folder(path, None) for path in writable), "--bind")
        if sandbox and not self.sandboxed:
            raise UsageError(
                "There is no sandbox here. Install bubblewrap and allow user namespaces, as `bwrap --unshare-all "
                "--ro-bind / / true` shows, or drop sandbox=True to have each command approved."
            )
        approval = self._is_exposed if approval is None else approval
        # The call's own limit is later than the command's, whose outcome is then known.
        self.tools = [Tool(self._execute, name="shell", approval=approval, sequential=True, timeout=timeout + 60)]

    @property
    def sandboxed(self) -> bool:
        """Whether commands run in a sandbox on this machine."""
        return self._sandbox is not False and _works(shutil.which("bwrap"))

    def _is_exposed(self, ctx: Context, arguments: dict[str, Any]) -> bool:
        return self._network or not self.sandboxed

    async def _execute(self, ctx: Context, command: str, timeout: Annotated[float, Field(gt=0)] | None = None) -> str:
        """Run a shell command in the working folder, and get its output and exit code.

        Each command has a new shell and no input. Whatever it starts is ended with it.

        Args:
            timeout: Seconds after which to stop it, if that should be sooner than usual.
        """
        done = await self.run(command, timeout=min(timeout or self._timeout, self._timeout), ctx=ctx)
        return f"{done.output.rstrip()}\n[{done.stopped or f'Exit code {done.exit_code}.'}]".lstrip("\n")

    async def run(self, command: str, *, timeout: float | None = None, ctx: Context | None = None) -> Completed:
        """Run a command as the tool does, but with nobody's approval."""
        if "\0" in command or len(command.encode()) > _COMMAND_BYTES:
            raise ToolError(f"A command has no NUL, and at most {_COMMAND_BYTES:,} bytes. Put long text in a file.")
        root, arguments, env = await invoke(self._prepare, command, ctx)
        loop, output, seconds = asyncio.get_running_loop(), Bounded(self._max_output_chars), timeout or self._timeout
        # A pipe of our own, since asyncio would wait for every process that has inherited one of its.
        reader, writer = os.pipe()
        with io.FileIO(reader) as pipe:
            starting = asyncio.create_task(
                asyncio.create_subprocess_exec(
                    *arguments, cwd=root, env=env, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer,
                    start_new_session=True,
                )
            )  # fmt: skip
            try:
                process = await asyncio.shield(starting)
            except asyncio.CancelledError:  # asyncio would kill the shell alone
                _end_tree(process := await starting)
                await process.wait()
                raise
            finally:
                os.close(writer)
            os.set_blocking(reader, False)
            stopped = None
            weighing: asyncio.TimerHandle

            def stop(why: str) -> None:
                nonlocal stopped
                stopped = why
                _end_tree(process)

            def weigh() -> None:
                nonlocal weighing
                weighing = loop.call_later(_WEIGH_SECONDS, weigh)
                with suppress(psutil.Error):  # one has just ended
                    if sum(member.memory_info().rss for member in _tree(process)) > self._max_memory_bytes:
                        stop(f"Stopped, because it held over {self._max_memory_bytes >> 20:,} MiB of memory.")

            def take() -> None:
                if (data := pipe.read(2**20)) == b"":
                    loop.remove_reader(reader)
                output.add_bytes(data or b"")
                if output.total > _FLOOD_BYTES:
                    stop("Stopped, because it printed too much.")

            loop.add_reader(reader, take)
            weighing = loop.call_later(_WEIGH_SECONDS, weigh)
            try:
                async with asyncio.timeout(seconds):
                    await process.wait()
            except TimeoutError:
                stopped = f"Stopped after {seconds:g} seconds."
            finally:
                weighing.cancel()
                _end_tree(process)
                take()
                loop.remove_reader(reader)
                await process.wait()
        return Completed(output.text(), None if stopped else process.returncode, stopped)

    def _prepare(self, command: str, ctx: Context | None) -> tuple[Path, list[str], dict[str, str]]:
        root = folder(self._root, ctx)
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {"TERM": "dumb"}
        # An application that was started as .venv/bin/python has no `python` on its path.
        env["PATH"] = os.pathsep.join([env.get("PATH", os.defpath), os.path.dirname(sys.executable)])
        shell = [shutil.which("bash", path=os.defpath) or "/bin/sh", "-c", command]
        if not self.sandboxed:
            return root, shell, env | {"HOME": str(Path.home())} | self._env
        mounts = [argument for mount in self._mounts(root) for argument in map(str, mount)]
        isolated = _isolation(shutil.which("bwrap") or "bwrap") + ["--share-net"] * self._network
        return root, [*isolated, *mounts, "--chdir", str(root), "--", *shell], env | {"HOME": "/tmp"} | self._env  # noqa: S108

    def _mounts(self, root: Path) -> list[tuple[str | Path, ...]]:
        """In order: a later one covers an earlier."""
        python = {Path(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in _PYTHON}
        mounts: list[tuple[str | Path, ...]] = [("--tmpfs", path) for path in _APPLICATIONS if os.path.isdir(path)]
        mounts += [("--ro-bind-try", path, path) for path in sorted(python)]
        tops = self._more | {root: "--bind"}
        folders = dict(tops)
        hidden = {path for path in map(Path, own_databases()) if path.exists() and tops.keys() & path.parents}
        for top in (top for top in tops if top == root or top.name not in _PACKAGES):
            for path in self._guarded(top):
                if next(parent for parent in path.parents if parent in tops) != top:
                    continue  # it is judged by its name in the nearer folder
                if path.name == ".git":
                    folders[path] = "--ro-bind"
                else:
                    hidden.add(path)
        for git in [path for path in folders if path.name == ".git"]:
            if (config := git / "config").is_file() and _TOKEN_IN_GIT.search(config.read_bytes()):
                hidden.add(config)
        hidden -= {path for top in tops for path in (top, *top.parents)}  # as for a worktree under .perdure
        hidden = {path for path in hidden if hidden.isdisjoint(path.parents)}
        # A mount point cannot be renamed, so no command can move a secret to where the next would not look.
        for parent in sorted({parent for path in hidden for parent in path.parents}):
            if parent not in folders and parent.parent in folders:
                folders[parent] = folders[parent.parent]
        mounts += [(how, path, path) for path, how in sorted(folders.items())]
        for path in sorted(hidden):
            mounts.append(("--tmpfs", path, "--remount-ro", path) if path.is_dir() else ("--ro-bind", os.devnull, path))
        return mounts

    def _guarded(self, top: Path) -> list[Path]:
        """The secrets and the repositories in a folder, and what cannot be searched for them."""
        wanted, unreadable = rf"{self._secrets.regex}|(?:^|/)\.git$", list[Path]()
        options = {"dirs": True, "hidden": True, "ignore": False, "skip_dir": _PACKAGES, "path_re": wanted}
        found = [
            path
            for path in past_unreadable(rgapi.fd, top, unreadable, **options)
            # A link is as open as what it leads to.
            if (path.name == ".git" or path.relative_to(top).as_posix() in self._secrets) and not path.is_symlink()
        ]
        return found + unreadable


def _isolation(bwrap: str) -> list[str]:
    # As root, a command would keep the capability to unmount what hides the secrets.
    arguments = [bwrap, "--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    for path in *_SYSTEM, *(f"/etc/{name}" for name in _ETC):
        arguments += ["--ro-bind-try", path, path]
    return [*arguments, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]  # noqa: S108


@cache
def _works(bwrap: str | None) -> bool:
    """It is often installed where it may not make namespaces, as in a container."""
    return (
        bool(bwrap)
        and not subprocess.run([*_isolation(str(bwrap)), "/bin/sh", "-c", ":"], capture_output=True).returncode
    )


def _tree(process: asyncio.subprocess.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if process.returncode is None:
            top = psutil.Process(process.pid)
            return [top, *top.children(recursive=True)]
    return []


def _end_tree(process: asyncio.subprocess.Process) -> None:
    """The command's process group, and the groups of those descendants that have left it.

    They are frozen until a listing shows no new group, since a process can fork between being listed and being killed.
    """
    frozen: set[int] = set()
    while groups := _groups(process) - frozen:
        _signal(groups, signal.SIGSTOP)
        frozen |= groups
    _signal(frozen, signal.SIGKILL)


def _groups(process: asyncio.subprocess.Process) -> set[int]:
    groups = {process.pid}
    for member in _tree(process):
        with suppress(ProcessLookupError):
            groups.add(os.getpgid(member.pid))
    return groups


def _signal(groups: set[int], number: signal.Signals) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)
