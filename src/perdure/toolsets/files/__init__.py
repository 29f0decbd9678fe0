"""File tools. Every path goes through `_locate` and its back end's check, whichever tool was given it."""

import mimetypes
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import rgapi
from pydantic import Field

from perdure import Context, Denied, Media, Tool, ToolError, UsageError
from perdure.toolsets.files import edits as text
from perdure.toolsets.files.backends import Backend, Disk, InState, joined
from perdure.toolsets.files.edits import LineEdit
from perdure.toolsets.files.searching import matches
from perdure.toolsets.paths import Root, Secrets, folder, glob_regex, globs_in

__all__ = ["Files", "LineEdit", "ReadOnly", "RunState"]

Permissions = Literal["read-only", "default", "permissive", "strict"]
Count = Annotated[int, Field(ge=1)]
_VIEWABLE = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF", b"%PDF")
_MOST_ENTRIES = 1_000
_editing = threading.Lock()
"""Or of two runs that edit one file, the slower would undo the other's change."""


class RunState:
    """Files that are kept in `ctx.state`: private to a run, journalled with it, and never on a disk of their own."""


@dataclass(frozen=True)
class ReadOnly:
    """A folder that is never written, whatever the permissions."""

    root: Root


Place = Root | RunState | ReadOnly


class Files:
    """Reads, searches and edits files. Each tool is also a method, for use outside a run.

    Args:
        root: A folder, a function of the context that gives one, `RunState()`, or a dict of these by path prefix.
        permissions: "read-only" offers no writing tool. "default" needs approval to write to a disk,
            "strict" for every call, and "permissive" for none.
        deny: Globs that are off limits, beside the usual homes of secrets.
        max_bytes: The largest file that is read or written.
    """

    def __init__(
        self,
        root: Place | Mapping[str, Place] = ".",
        *,
        permissions: Permissions = "default",
        deny: Iterable[str | os.PathLike[str]] = (),
        max_bytes: int = 10 * 2**20,
    ) -> None:
        if permissions not in get_args(Permissions):
            raise UsageError(f"`permissions` must be one of {', '.join(get_args(Permissions))}, not {permissions!r}.")
        places = root if isinstance(root, Mapping) else {"": root}
        self._places = {prefix.strip("/"): _pinned(place) for prefix, place in places.items()}
        if any("/" in prefix for prefix in self._places):
            raise UsageError("A prefix is the name of one top-level folder, such as 'scratch', or '' for the rest.")
        self._permissions, self._max_bytes = permissions, max_bytes
        roots = {prefix: place.root if isinstance(place, ReadOnly) else place for prefix, place in self._places.items()}
        self._secrets = Secrets(globs_in(roots, deny))
        reads = partial(Tool, idempotent=True, approval=permissions == "strict")
        writes = partial(Tool, sequential=True, approval=self._needs_approval)
        self.tools = [reads(self.ls), reads(self.read_file), reads(self.glob), reads(self.grep)]
        if permissions != "read-only":
            self.tools.append(writes(self.write_file, idempotent=True))
            self.tools += map(writes, (self.edit_file, self.edit_lines, self.move_file, self.delete_file))

    def ls(self, path: str = ".", *, ctx: Context | None = None) -> str:
        """List a folder. The names of folders end with a slash."""
        with _explained(path):
            names = set()
            for prefix, backend, inner in self._reach(path, ctx):
                names.update([f"{prefix}/"] if prefix and not self._normal(path, ctx) else backend.ls(inner))
        return _listing(sorted(names), _MOST_ENTRIES, "The folder is empty.")

    def read_file(
        self, path: str, offset: Count = 1, limit: Count = 2_000, *, ctx: Context | None = None
    ) -> str | Media:
        """Read a text file, an image or a PDF. Each line of text follows its address, `number:hash|`.

        Args:
            offset: The number of the first line to show.
            limit: How many lines to show.
        """
        if isinstance(content := self.content(path, ctx=ctx), Media):
            return content
        lines = text.lines_of(content)
        if offset > len(lines):
            return f"[The file has {len(lines):,} lines.]"
        end = offset - 1 + limit
        addressed = islice(zip(text.addresses(lines[:end]), lines, strict=False), offset - 1, None)
        shown = [f"{address}|{text.clipped(line)}" for address, line in addressed]
        if end < len(lines):
            shown.append(f"[The file has {len(lines):,} lines. For more, call again with offset={end + 1}.]")
        return "\n".join(shown)

    def glob(self, pattern: str, path: str = ".", *, ctx: Context | None = None) -> str:
        """Find files by name, leaving out what git ignores.

        Args:
            pattern: Such as `*.py`, which matches at any depth, or `src/**/*.{ts,tsx}`.
            path: The folder to look in.
        """
        found = islice(self.paths(pattern, path, ctx=ctx), _MOST_ENTRIES + 1)
        return _listing(sorted(found), _MOST_ENTRIES, "No file matches.")

    def grep(
        self,
        pattern: str,
        path: str = ".",
        glob: str | None = None,
        ignore_case: bool = False,
        limit: Annotated[int, Field(ge=1, le=_MOST_ENTRIES)] = 200,
        *,
        ctx: Context | None = None,
    ) -> str:
        """Find the lines that match a regular expression, leaving out what git ignores and binary files.

        Args:
            path: The folder or the file to search.
            glob: Search only the files that match, such as `*.py`.
            limit: How many lines to show.
        """

        def found() -> Iterator[tuple[str, int, str]]:
            content = rgapi.compile(flagged := "(?i)" * ignore_case + pattern)
            for name, backend, inner in self._find(path, glob, ctx, flagged):
                with suppress(OSError, ToolError), backend.open(inner) as file:  # it may not be read, or is no file
                    yield from ((name, *match) for match in matches(file, content))

        with _explained(path, ValueError):
            lines = sorted(islice(found(), limit + 1))
        return _listing([f"{name}:{number}:{line}" for name, number, line in lines], limit, "No line matches.")

    def write_file(self, path: str, content: str, *, ctx: Context | None = None) -> str:
        """Create a text file, with the folders above it, or replace all of one."""
        if path.endswith("/"):
            raise ToolError(f"{path} is a folder's name. Write a file in it, which makes the folder.")
        self._change(path, partial(text.restyled, content), ctx, create=True)
        return f"Wrote {path}."

    def edit_file(
        self, path: str, old_text: str, new_text: str, replace_all: bool = False, *, ctx: Context | None = None
    ) -> str:
        """Replace a piece of text in a file.

        Args:
            old_text: Exactly as it is in the file, without line addresses. It must be there once.
            replace_all: Replace it wherever it is.
        """
        self._change(path, lambda old: text.replace_text(old, old_text, new_text, replace_all), ctx)
        return f"Edited {path}."

    def edit_lines(
        self, path: str, edits: Annotated[list[LineEdit], Field(min_length=1)], *, ctx: Context | None = None
    ) -> str:
        """Replace, delete or insert lines by the addresses that read_file showed. All the edits are made, or none.

        An edit changes the addresses of the lines below it, so give all the edits of a file in one call.
        """
        self._change(path, lambda old: text.replace_lines(old, [LineEdit.model_validate(e) for e in edits]), ctx)
        return f"Edited {path}."

    def move_file(self, path: str, to: str, *, ctx: Context | None = None) -> str:
        """Rename or move one file, to a path that is free."""
        with self._writing(path, ctx) as (prefix, backend, inner):
            new_prefix, _, new_inner = self._locate(to, ctx, write=True)
            if prefix != new_prefix:
                raise ToolError(f"{path} and {to} are kept in different places. Write the one and delete the other.")
            backend.move(inner, new_inner)
        return f"Moved {path} to {to}."

    def delete_file(self, path: str, *, ctx: Context | None = None) -> str:
        """Delete one file."""
        with self._writing(path, ctx) as (_, backend, inner):
            backend.delete(inner)
        return f"Deleted {path}."

    # For programs, and not offered as tools

    def content(self, path: str, *, ctx: Context | None = None) -> str | Media:
        """All of a file, as it is."""
        data, name = self.data(path, ctx=ctx), posixpath.basename(posixpath.normpath(path))
        if (media_type := mimetypes.guess_type(f"/{name}")[0]) in _VIEWABLE and data.startswith(_SIGNATURES):
            return Media.from_bytes(data, media_type, name)
        return text.decode(data, path)

    def data(self, path: str, *, ctx: Context | None = None) -> bytes:
        with _explained(path):
            _, backend, inner = self._locate(path, ctx)
            return self._read(backend, inner, path)

    def paths(self, pattern: str | None = None, path: str = ".", *, ctx: Context | None = None) -> Iterator[str]:
        """What `glob` finds, with no limit and in no order."""
        with _explained(path, ValueError):
            yield from (name for name, _, _ in self._find(path, pattern, ctx))

    # Reading and writing

    def _read(self, backend: Backend, inner: str, path: str) -> bytes:
        with backend.open(inner) as file:
            if (size := file.seek(0, os.SEEK_END)) > self._max_bytes:
                raise ToolError(f"{path} has {size:,} bytes, and the limit is {self._max_bytes:,}. Use grep.")
            file.seek(0)
            return file.read()

    @contextmanager
    def _writing(self, path: str, ctx: Context | None) -> Iterator[tuple[str, Backend, str]]:
        with _explained(path), ExitStack() as stack:
            prefix, backend, inner = self._locate(path, ctx, write=True)
            if isinstance(backend, Disk):
                backend.lock(inner, stack)
            with _editing:
                yield prefix, backend, inner

    def _change(self, path: str, change: Callable[[str], str], ctx: Context | None, create: bool = False) -> None:
        with self._writing(path, ctx) as (_, backend, inner):
            try:
                old = text.decode(self._read(backend, inner, path), path)
            except FileNotFoundError:
                if not create:
                    raise
                old = ""
            if len(data := change(old).encode()) > self._max_bytes:
                raise ToolError(f"{path} would have {len(data):,} bytes, and the limit is {self._max_bytes:,}.")
            backend.write(inner, data)

    def _needs_approval(self, ctx: Context, arguments: dict[str, Any]) -> bool:
        """It raises if the path is off limits, so that nobody is asked about a call that would be refused."""
        for path in arguments.get("to", arguments["path"]), arguments["path"]:
            with _explained(path):
                _, backend, _ = self._locate(path, ctx, write=True)
        return self._permissions == "strict" or (self._permissions == "default" and isinstance(backend, Disk))

    # Routing

    def _normal(self, path: str, ctx: Context | None) -> str:
        """Relative to the top. An absolute path must begin with the root, as a shell shows it, or with a prefix."""
        if "\0" in path:
            raise ToolError("A path cannot hold a NUL character.")
        normal = posixpath.normpath(path)
        if normal.startswith("/"):
            top = self._backend("", ctx) if "" in self._places else None
            if isinstance(top, Disk) and Path(normal).is_relative_to(top.root):
                normal = Path(normal).relative_to(top.root).as_posix()
            elif not isinstance(top, Disk) or normal.lstrip("/").partition("/")[0] in self._places:
                normal = normal.lstrip("/")
        if normal.startswith(("/", "../")) or normal == "..":
            raise Denied(f"{path} is outside the root. Give a path relative to it.")
        return "" if normal == "." else normal

    def _locate(self, path: str, ctx: Context | None, *, write: bool = False) -> tuple[str, Backend, str]:
        normal = self._normal(path, ctx)
        prefix, _, inner = normal.partition("/")
        if prefix not in self._places:
            prefix, inner = "", normal
        if prefix not in self._places:
            raise ToolError(f"Every path begins with one of: {', '.join(self._places)}.")
        if write and (self._permissions == "read-only" or isinstance(self._places[prefix], ReadOnly)):
            raise Denied(f"{path} is read-only.")
        backend = self._backend(prefix, ctx)
        backend.check(inner, write=write)
        return prefix, backend, inner

    def _reach(self, path: str, ctx: Context | None) -> list[tuple[str, Backend, str]]:
        if self._normal(path, ctx):
            return [self._locate(path, ctx)]
        return [(prefix, self._backend(prefix, ctx), "") for prefix in self._places]

    def _backend(self, prefix: str, ctx: Context | None) -> Backend:
        place, secrets = self._places[prefix], self._secrets.under(prefix)
        if not isinstance(place, RunState):
            return Disk(folder(place.root if isinstance(place, ReadOnly) else place, ctx), secrets)
        if ctx is None:
            raise UsageError("These files belong to a run. Pass its ctx=.")
        return InState(ctx.state, prefix, secrets)

    def _find(
        self, path: str, glob: str | None, ctx: Context | None, pattern: str | None = None
    ) -> Iterator[tuple[str, Backend, str]]:
        """Each file under a path, with its back end and its path there."""
        if glob and re.search(r"^!\*|\*[^,*]*, ?\*", re.sub(r"\{[^{}]*\}", "", glob)):  # it would find nothing
            raise ToolError("A glob cannot exclude, and alternatives go in braces, as in *.{py,tsx}.")
        names = f"{glob_regex(glob)}$" if glob else "."
        wanted, top = rgapi.compile(names), not self._normal(path, ctx)
        for prefix, backend, inner in self._reach(path, ctx):
            mounted = top and prefix  # the glob may name the prefix, which the back end does not know
            for name in backend.find(inner, "." if mounted else names, pattern):
                shadowed = not prefix and name.partition("/")[0] in self._places
                if not shadowed and (not mounted or wanted.is_match(joined(prefix, name))):
                    yield joined(prefix, name), backend, name


def _pinned(place: Place) -> Place:
    """A fixed folder is checked now, and stays where it is if the working directory changes."""
    if isinstance(place, ReadOnly):
        return place if callable(place.root) else ReadOnly(folder(place.root, None))
    if isinstance(place, type) or not (callable(place) or isinstance(place, str | os.PathLike | RunState)):
        raise UsageError(f"{place!r} is not a root. Give a folder, a function of the context, or RunState().")
    return place if callable(place) or isinstance(place, RunState) else folder(place, None)


@contextmanager
def _explained(path: str, *of_patterns: type[Exception]) -> Iterator[None]:
    """The system's own message would give away where the root is."""
    try:
        yield
    except FileNotFoundError:
        raise ToolError(f"{path} does not exist. Use ls or glob to find it.") from None
    except NotADirectoryError:
        raise ToolError(f"{path} is not a folder, or is not in one.") from None
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
    except of_patterns as error:
        raise ToolError(f"The pattern cannot be used: {str(error).removesuffix(' without multiline=True')}") from None


def _listing(lines: list[str], most: int, otherwise: str) -> str:
    more = [f"[There are more than these {most:,}. Narrow the search.]"] * (len(lines) > most)
    return "\n".join(lines[:most] + more) or otherwise
