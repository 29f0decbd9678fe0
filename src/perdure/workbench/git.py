"""One checkout, through git's plumbing. Nothing that a patch contains is ever executed here.

Hooks are off, and a worktree is reached by its real git folder, never by the `.git` file that a gate could rewrite.
"""

import os
import re
import shutil
import signal
import socket
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired

from filelock import FileLock

from perdure import PerdureError, UsageError, cache_directory

_SETTINGS = ("-c", "core.hooksPath=/dev/null", "-c", "core.quotePath=false", "-c", "core.splitIndex=false")
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_NOBODY = {f"GIT_{who}_{what}": "perdure" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
_UNTRACKED_BYTES = 5 * 2**20
_PATCH_SECONDS = 30 * 86_400


class GitError(PerdureError):
    code = "git"


@dataclass(frozen=True)
class Git:
    """The git command, for one working tree."""

    root: Path
    env: Mapping[str, str]

    def __call__(self, *words: str, input: str = "", ok: Iterable[int] = (0,), timeout: float | None = None) -> str:
        inherited = {name: value for name, value in os.environ.items() if name not in _INHERITED}
        with Popen(
            ["git", "--literal-pathspecs", "--no-optional-locks", *_SETTINGS, *words],
            cwd=self.root,
            env={**inherited, "GIT_TERMINAL_PROMPT": "0", **self.env},
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            start_new_session=True,  # so that Ctrl-C or a closed terminal cannot stop it between two files
        ) as process:
            try:
                output, said = process.communicate(os.fsencode(input), timeout)
            except TimeoutExpired:
                process.terminate()  # so that it removes its lock files
                process.wait()
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # what it has started, such as ssh
                raise GitError(f"git {words[0]} did not finish within {timeout:g} s.") from None
        if process.returncode not in ok:
            raise GitError(f"git {words[0]} failed: {said.decode(errors='replace').strip()}")
        return os.fsdecode(output).removesuffix("\n")

    def paths(self, command: str, *words: str) -> list[str]:
        return self(command, "-z", *words).split("\0")[:-1]

    def using(self, env: Mapping[str, str]) -> "Git":
        return Git(self.root, {**self.env, **env})


class Repository:
    """The checkout that holds `path`. Its state is kept in its git folder, and its worktrees in the user's cache."""

    def __init__(self, path: str | Path = ".") -> None:
        if not shutil.which("git"):
            raise UsageError("The workbench needs git 2.38 or later. Install it.")
        git = Git(Path(path), {})
        if tuple(map(int, re.findall(r"\d+", git("version"))[:2])) < (2, 38):
            raise UsageError(f"The workbench needs git 2.38 or later, and this is {git('version')}. Upgrade it.")
        asked = ("--path-format=absolute", "--show-toplevel", "--git-dir", "--git-common-dir", "HEAD")
        try:
            self.root, self._folder, self._common = map(Path, git("rev-parse", *asked).split("\n")[:3])
        except GitError as error:
            reason = str(error).partition("\n")[0].rpartition("fatal: ")[2]
            raise UsageError(f"Run this in a git checkout that has at least one commit. Git says: {reason}") from None
        self.git, self.state = Git(self.root, {}), self._folder / "perdure"
        self.state.mkdir(exist_ok=True)
        with self.lock("runner"):
            if not ((named := self.state / "runner").exists() and named.read_text().strip()):
                named.write_text(f"{re.sub(r'[^a-z0-9]', '', socket.gethostname().lower())[:20]}{uuid.uuid4().hex[:6]}")
        self.runner = named.read_text().strip()
        """Names this checkout among all that share a database or a remote."""
        self.worktrees = cache_directory().resolve() / "worktrees" / self.runner

    def lock(self, name: str, timeout: float = -1) -> FileLock:
        return FileLock(self.state / f"{name}.lock", timeout, thread_local=False)

    def head(self) -> str:
        return self.git("rev-parse", "HEAD")

    def branch(self) -> str:
        return self.git("branch", "--show-current") or "detached HEAD"

    def holds(self, commit: str, other: str) -> bool:
        """Whether `other` is in a commit's history."""
        return not self.git("rev-list", "-1", f"{commit}..{other}")

    def busy(self) -> bool:
        """Whether somebody is halfway through a rebase, a merge or the like."""
        signs = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "BISECT_LOG")
        return any((self._folder / name).exists() for name in signs)

    # Commits

    def commit(self, tree: str, parent: str, message: str = "Perdure workbench") -> str:
        """A commit that is on no branch."""
        return self.git.using(_NOBODY)("commit-tree", "--no-gpg-sign", "-p", parent, tree, input=message)

    def signed(self, tree: str, parents: list[str], message: str) -> str:
        """The same, in the name of git's user if there is one."""
        git = self.git if self.git("config", "user.email", ok=(0, 1)) else self.git.using(_NOBODY)
        return git("commit-tree", *(word for parent in parents for word in ("-p", parent)), tree, input=message)

    @contextmanager
    def _staging(self) -> Iterator[Git]:
        with tempfile.TemporaryDirectory() as folder:
            yield self.git.using({"GIT_INDEX_FILE": f"{folder}/index"})

    @contextmanager
    def staged(self, even: Iterable[str] = ()) -> Iterator[Git]:
        """Git, with a private index that holds the files as they are now. The user's own is left alone.

        Args:
            even: Files to read even if git was told to overlook them.
        """
        from perdure.toolsets.paths import Secrets  # it loads the engine, which the screen's first frame does not need

        with self._staging() as git:
            with suppress(FileNotFoundError):
                shutil.copy2(self._folder / "index", git.env["GIT_INDEX_FILE"])  # it spares reading unchanged files
            if present := {path for path in even if (self.root / path).is_file()}:
                tracked = "\0".join(present.intersection(git.paths("ls-files")))
                for flag in "--no-assume-unchanged", "--no-skip-worktree":
                    git("update-index", flag, "-z", "--stdin", input=tracked)
            git("add", "--update")
            new = [
                path
                for path in git.paths("ls-files", "--others", "--exclude-standard")
                if not (path.endswith("/") or path in Secrets())
                and (self.root / path).lstat().st_size < _UNTRACKED_BYTES
            ]
            if new:
                git("update-index", "--add", "--remove", "-z", "--stdin", input="".join(f"{path}\0" for path in new))
            yield git

    def snapshot(self) -> str:
        """A commit of the checkout, with its uncommitted work."""
        with self.staged() as git:
            return self.commit(git("write-tree"), "HEAD")

    def mix(self, commit: str, other: str, paths: list[str]) -> str:
        """`commit`, with these paths as they are, or are not, in `other`."""
        with self._staging() as git:
            git("read-tree", commit)
            if paths:
                git("reset", "-q", other, "--pathspec-from-file=-", "--pathspec-file-nul", input="\0".join(paths))
            return self.commit(git("write-tree"), commit)

    def changed(self, base: str, commit: str, *options: str) -> list[str]:
        return self.git.paths("diff-tree", "-r", "--name-only", *options, base, commit)

    def diff(self, base: str, commit: str, *options: str) -> str:
        return self.git("diff-tree", "-p", "--find-renames", *options, base, commit)

    # Worktrees

    def worktree(self, name: str) -> Git:
        path = self.worktrees / name
        return Git(path, {"GIT_DIR": str(self._common / "worktrees" / name), "GIT_WORK_TREE": str(path)})

    def add_worktree(self, name: str, commit: str, keep: bool = False) -> None:
        with self.lock("worktrees"):  # git trips over a worktree that another process is halfway through adding
            self._remove(name)
            self.git("worktree", "add", "--detach", "--no-checkout", str(self.worktrees / name), commit)
            if keep:
                (self._common / "worktrees" / name / "kept").touch()
        self.reset(name, commit)

    def reset(self, name: str, commit: str) -> None:
        """Leave exactly the commit's files in a worktree."""
        git = self.worktree(name)
        # Not `reset`, which would move a branch that somebody has checked out there.
        git("checkout", "-q", "--force", "--detach", "--no-recurse-submodules", commit)
        git("clean", "-qffdx")

    def save(self, name: str, base: str, message: str) -> str:
        """Commit a worktree onto `base`, under a reference that outlasts the worktree."""
        git = self.worktree(name)
        if not (git.root / ".git").exists():  # or the patch would delete every file
            raise GitError(f"The worktree {git.root} was deleted while its task ran. Retry the task.")
        git("add", "--all", "--force")  # all is the writer's, even a file that it has since told git to ignore
        commit = self.commit(git("write-tree"), base, message)
        self.git("update-ref", f"refs/perdure/{name}", commit)
        return commit

    def unkept_worktrees(self) -> list[Path]:
        with self.lock("worktrees"):  # a task that was cancelled may still be adding its own
            return [path for path in self.worktrees.glob("*") if not self._is_kept(path)]

    def _is_kept(self, worktree: Path) -> bool:
        record = self._common / "worktrees" / worktree.name
        # A copy of this checkout has its name, and so keeps its own worktrees in the same folder.
        foreign = (worktree / ".git").exists() and not record.exists()
        return foreign or (record / "kept").exists() or (record / "locked").exists()

    def remove_worktree(self, name: str) -> None:
        with self.lock("worktrees"):
            self._remove(name)

    def _remove(self, name: str) -> None:
        # Not `git worktree prune`, which would also forget the user's own worktrees on a disk that is unplugged.
        for folder in (self.worktrees / name, self._common / "worktrees" / name):
            shutil.rmtree(folder, ignore_errors=True)

    def forget_old_patches(self) -> None:
        for line in self.git("for-each-ref", "--format=%(committerdate:unix) %(refname)", "refs/perdure").splitlines():
            made, name = line.split()
            if int(made) < time.time() - _PATCH_SECONDS:
                self.git("update-ref", "-d", name)
