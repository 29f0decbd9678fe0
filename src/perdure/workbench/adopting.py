"""Adopting applies a whole patch or nothing, and never overwrites uncommitted work.

The merge happens among git's objects. The checkout is touched only once all of it is known to fit.
"""

import filecmp
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from io import BytesIO
from pathlib import Path

from perdure import Conflict
from perdure.workbench.git import Git, GitError, Repository

OUTDATED = "The patch conflicts with changes made since its task began."
_CLASH = re.compile(r"^<{7} .*?^>{7} .*?$", re.MULTILINE | re.DOTALL)
_REFUSED = re.compile(r"Cannot merge|would be (overwritten|removed)|would lose untracked")
"""What git says when its last look at the files stops it, before it has written any."""
_CONVERTED = re.compile(rb"\r(?=\n)|(?<=\$Id):[^$\n]*(?=\$)")
"""What git itself takes out of a file, under the attributes `text` and `ident`."""


def merge(repository: Repository, patch: str, onto: str) -> str:
    """The tree `onto` with a commit's change in it. Raises `Conflict`, which quotes the lines that clash."""
    ours = repository.commit(f"{onto}^{{tree}}", f"{patch}^")  # so the patch's parent is the base of the merge
    merged = repository.git("merge-tree", "--write-tree", "--name-only", "-z", ours, patch, ok=(0, 1))
    names, _, notes = merged.partition("\0\0")
    tree, *paths = names.rstrip("\0").split("\0")
    if not notes and not paths:
        return tree
    # A note is its paths, a fixed type and a message.
    lines = [message.strip() for message in re.findall(r"\0CONFLICT ?\([^\0]*\0([^\0]*)", notes)]
    for path in paths[:5]:
        text = repository.git("cat-file", "blob", f"{tree}:{path}", ok=(0, 128))
        if clash := _CLASH.search(text):
            line = text.count("\n", 0, clash.start()) + 1
            lines.append(f"{path}, line {line}:\n{clash[0][:1500]}")
    reasons = "\n".join(lines).replace(ours, "your files").replace(patch, "the patch")
    raise Conflict(f"{OUTDATED} Nothing was changed.\n{reasons}")


def apply(repository: Repository, patch: str) -> list[str]:
    """Put a patch into the checkout's files, and return those that changed. A second time, that is none."""
    with repository.lock("checkout"), repository.staged(even=repository.changed(f"{patch}^", patch)) as git:
        before = git("write-tree")
        after = merge(repository, patch, before)
        _check_room(repository, before, after)
        with _keeping_private(repository, before, after), _keeping_bytes(repository, git, before, after):
            _write(repository, git, before, after)
        return repository.changed(before, after)


def advance(repository: Repository, head: str, commit: str) -> None:
    """Move the checked-out branch from `head` on to a commit that descends from it."""
    git = repository.git
    with repository.lock("checkout"):
        if repository.busy() or repository.head() not in (head, commit):
            raise Conflict("The branch has moved, or is being rebased or merged. Nothing was changed.")
        _check_room(repository, "HEAD", commit)
        # Git would bring back a file that has been deleted.
        if gone := set(git.paths("ls-files", "--deleted")).intersection(repository.changed("HEAD", commit)):
            raise Conflict(f"Uncommitted work is in the way: {min(gone)} is deleted. Nothing was changed.")
        try:
            with _keeping_private(repository, "HEAD", commit), _keeping_bytes(repository, git, "HEAD", commit) as kept:
                git("merge", "-q", "--ff-only", "--no-squash", "--no-autostash", "--no-overwrite-ignore", commit)
        except GitError as error:
            raise Conflict(f"Uncommitted work is in the way. Nothing was changed.\n{error}") from None
        if kept:  # or git would take their new sizes for uncommitted work
            git("update-index", "--remove", "-z", "--stdin", input="\0".join(kept))


def pull(repository: Repository) -> str | None:
    """Take in the upstream's new commits, with a merge if the branch has its own. Returns the new head, if any."""
    git = repository.git
    git("fetch", "-q", "--no-tags", "--no-prune", "--no-write-fetch-head", "--recurse-submodules=no", timeout=120)
    head, theirs, name = git("rev-parse", "HEAD", "@{upstream}", "--abbrev-ref", "@{upstream}").split("\n")
    if repository.holds(head, theirs):
        return None
    if not repository.holds(theirs, head):
        tree, *clashes = git(
            "merge-tree", "--write-tree", "--name-only", "--no-messages", head, theirs, ok=(0, 1)
        ).split("\n")
        if clashes:
            raise Conflict(f"{name} conflicts with this branch in {', '.join(clashes[:5])}. Merge it yourself.")
        theirs = repository.signed(tree, [head, theirs], f"Merge {name}")
    advance(repository, head, theirs)
    return theirs


@contextmanager
def _keeping_private(repository: Repository, before: str, after: str) -> Iterator[None]:
    """Git makes a changed file anew, which would let everybody read one that only its owner could."""
    paths = [repository.root / name for name in repository.changed(before, after, "--diff-filter=M")]
    modes = {path: path.stat().st_mode for path in paths if _is_plain(path)}
    try:
        yield
    finally:
        for path, mode in modes.items():
            if not mode & 0o004 and path.is_file():
                path.chmod(path.stat().st_mode & (mode | 0o700))


@contextmanager
def _keeping_bytes(repository: Repository, git: Git, before: str, after: str) -> Iterator[list[str]]:
    """Git makes a changed file from what it has stored. Give back its line endings, and refuse to lose any more."""
    root, originals = repository.root, dict[str, bytes]()
    clean = set(git.paths("ls-files")) - set(git.paths("ls-files", "--modified"))  # git itself spares the rest
    names = [name for name in repository.changed(before, after) if name in clean and _is_plain(root / name)]
    with tempfile.TemporaryDirectory() as folder:
        options = (f"--prefix={folder}/", "--ignore-skip-worktree-bits", "-z", "--stdin")
        git("checkout-index", *options, input="\0".join(names))
        for name in names:
            if _is_plain(stored := Path(folder, name)) and not filecmp.cmp(root / name, stored, shallow=False):
                originals[name] = (root / name).read_bytes()
                if _CONVERTED.sub(b"", originals[name]) != _CONVERTED.sub(b"", stored.read_bytes()):
                    raise Conflict(
                        f"Your {name} holds something that git does not store, as when a filter strips it, and that "
                        "would be lost. Take it out, or make this change by hand. Nothing was changed."
                    )
    renames = git.paths("diff-tree", "-r", "-M", "--name-status", "--diff-filter=R", before, after)
    moved = dict(zip(renames[1::3], renames[2::3], strict=True))
    try:
        yield [moved.get(name, name) for name in originals]
    finally:  # a write that was undone has been through git too
        for name, original in originals.items():
            path = root / name if _is_plain(root / name) else root / moved.get(name, name)
            if _is_plain(path) and (written := path.read_bytes()) != original:
                path.write_bytes(_like(original, written))


def _is_plain(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _like(original: bytes, written: bytes) -> bytes:
    """`written`, with each unchanged line as it is in `original`. The others end as the line in their place did."""
    if b"$Id" not in original and (crlf := original.count(b"\r\n")) in (0, original.count(b"\n")):
        return re.sub(rb"\r?\n", b"\r\n" if crlf else b"\n", written)  # to match lines takes quadratic time
    old, new, lines = BytesIO(original).readlines(), BytesIO(written).readlines(), list[bytes]()
    was, now = ([_CONVERTED.sub(b"", line) for line in side] for side in (old, new))
    for kind, start, end, first, last in SequenceMatcher(None, was, now).get_opcodes():
        near = next((line for line in reversed(old[max(start - 2, 0) : start + 1]) if line.endswith(b"\n")), b"")
        ending = b"\r\n" if near.endswith(b"\r\n") else b"\n"
        lines += old[start:end] if kind == "equal" else [re.sub(rb"\r?\n", ending, line) for line in new[first:last]]
    return b"".join(lines)


def _check_room(repository: Repository, before: str, after: str) -> None:
    """Git would overwrite an ignored file without a word, and stop halfway at a folder that it cannot write to."""
    root = repository.root
    # By inode, because where names ignore case, a file that is renamed from a.py to A.py is in its own way.
    removed = [root / name for name in repository.changed(before, after, "--diff-filter=D")]
    leaving = {path.lstat().st_ino for path in removed if os.path.lexists(path)}
    for name in repository.changed(before, after, "--diff-filter=A"):
        path = root / name
        for other in (path, *(parent for parent in path.parents if root in parent.parents), *path.glob("**/*")):
            if (other.is_symlink() or other.is_file()) and other.lstat().st_ino not in leaving:
                there = other.relative_to(root)
                raise Conflict(f"The patch adds {name}, and your {there} is in the way. Move it. Nothing was changed.")
    for name in repository.changed(before, after):
        folder = next(parent for parent in (root / name).parents if parent.is_dir())
        if not os.access(folder, os.W_OK):
            raise Conflict(f"The patch changes {name}, but {folder} cannot be written to. Nothing was changed.")


def _write(repository: Repository, git: Git, before: str, after: str) -> None:
    try:
        git.using({"LC_ALL": "C"})("read-tree", "-m", "-u", "--no-recurse-submodules", before, after)
    except GitError as error:  # such as a full disk
        if _REFUSED.search(str(error)):  # to put files back now would lose what has just been saved
            raise Conflict(f"The patch does not fit your files. Nothing was changed.\n{error}") from None
        for name in repository.changed(before, after, "--diff-filter=A"):
            if (path := repository.root / name).is_file():
                path.unlink()
        earlier = "".join(f"{name}\0" for name in repository.changed(before, after, "--diff-filter=a"))
        git("checkout-index", "--force", "-z", "--stdin", input=earlier)
        raise Conflict(f"The patch could not be written, so your files were put back.\n{error}") from None
