"""Which paths are kept from a model. The file tools and the shell's sandbox follow this one rule."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from perdure import Context, ToolError, UsageError
from perdure.core.secret_paths import SECRETS as SECRETS
from perdure.core.secret_paths import Secrets as Secrets
from perdure.core.secret_paths import glob_regex as glob_regex
from perdure.store import sqlite
from perdure.store.database import database_url, sqlite_file

Root = str | os.PathLike[str] | Callable[[Context], str | os.PathLike[str]]
"""A folder, or a function that gives each run's own."""

_MOST_UNREADABLE = 50


def globs_in(roots: Mapping[str, object], deny: Iterable[str | os.PathLike[str]]) -> list[str]:
    """`deny`, and again from its root each that leads into one as a path of this machine. Roots go by their prefix."""
    if isinstance(deny, str | os.PathLike):
        raise UsageError(f"`deny` must be a list of globs, as in deny=[{deny!r}].")
    globs = [os.fspath(glob) for glob in deny]
    paths = [Path(os.path.realpath(os.path.expanduser(glob))) for glob in globs]
    return globs + [
        Path("/", prefix, path.relative_to(root)).as_posix()
        for prefix, root in roots.items()
        for path in paths
        if isinstance(root, Path) and root in path.parents
    ]


def own_databases() -> set[str]:
    """The real paths of Perdure's and Django's SQLite databases, with their journals."""
    names: list[object] = [*sqlite.opened]
    if default := sqlite_file(database_url()):
        names.append(default)
    if (django := sys.modules.get("django.conf")) and django.settings.configured:
        names += [db.get("NAME") for db in django.settings.DATABASES.values() if "lite" in db.get("ENGINE", "")]
    paths = {os.path.realpath(os.path.expanduser(str(name))) for name in names}
    return {path + suffix for path in paths for suffix in ("", "-wal", "-shm", "-journal")}


def past_unreadable(
    walk: Callable[..., Iterable[Path]], root: Path, unreadable: list[Path], **options: Any
) -> Iterator[Path]:
    """rgapi stops at a folder that it may not read, so start again without that."""
    seen = set[Path]()
    while True:
        skipped = "|".join(f"^{re.escape(path.relative_to(root).as_posix())}$" for path in unreadable) or None
        try:
            for path in walk(root=root, skip_dir_re=skipped, skip_path_re=skipped, **options):
                if path not in seen:
                    seen.add(path)
                    yield path
            return
        except ValueError as error:
            if not (name := str(error).rpartition(": Permission denied")[0]):
                raise ToolError(f"The search failed: {str(error).replace(f'{root}/', '')}") from None
        if Path(name) in unreadable or root not in Path(name).parents or len(unreadable) > _MOST_UNREADABLE:
            raise ToolError("Too much of that may not be read. Its permissions need changing.")
        unreadable.append(Path(name))


def folder(root: Root, ctx: Context | None) -> Path:
    """The real path of a root. One that is made for each run is created on first use."""
    if callable(root):
        if ctx is None:
            raise UsageError("This root depends on the run. Pass ctx=, or make the toolset with a fixed folder.")
        root = Path(root(ctx)).expanduser()
        root.mkdir(parents=True, exist_ok=True)
    if not (path := Path(root).expanduser().resolve()).is_dir():
        raise UsageError(f"{os.fspath(root)!r} is not a folder. Create it, or give another root.")
    return path
