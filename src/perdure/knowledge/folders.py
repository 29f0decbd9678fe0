"""A folder as a durable run. Each step is safe to repeat, and nothing is dropped that was not seen to be gone."""

import os
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from perdure import Context, PerdureError, UsageError, invoke
from perdure.core.jsontext import clean
from perdure.knowledge import tables
from perdure.knowledge.documents import Draft, Intake, check_source
from perdure.knowledge.index import BATCH_CHUNKS, Index
from perdure.knowledge.places import SECRETS, Place, is_skipped, parts_of, place_of
from perdure.knowledge.readers import EDITIONS, READERS
from perdure.knowledge.tables import TABLES

_WITHHELD = "It was skipped, as such a file often holds secrets. If it holds none, index it by its own path."
_JOINED = "Its sources now begin with {}. To keep it apart too, index it with a --name other than its own."
_BATCH_FILES = 500
_STEP_SECONDS = 10
_PROGRESS_EVENTS = 500


@dataclass
class Report:
    """What indexing a folder did."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    removed: int = 0
    chunks: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    """Why each of these could not be read. What the index had of them is kept."""
    warnings: dict[str, str] = field(default_factory=dict)
    """What was left out of files that were indexed, and why a file was skipped."""
    ignored: dict[str, int] = field(default_factory=dict)
    """How many files had each suffix that is not read."""

    def include(self, other: "Report") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) | value if isinstance(value, dict) else getattr(self, name) + value)


class Folder:
    """One attempt at indexing a folder or a file. Only the names of its files are held all at once."""

    def __init__(
        self, ctx: Context, index: Index, intake: Intake, path: str, name: str | None, metadata: dict[str, Any]
    ) -> None:
        self._ctx, self._index, self._intake = ctx, index, intake
        self._root, self._named = Path(path), name is not None
        self._place = Place(check_source((name or self._root.name or "root").rstrip("/")), clean(path), metadata)
        self._files: list[str] | None = None
        """Paths from the root, each with a slash before it. A root that is a file is ""."""
        self._listing, self._shown = Report(), -1

    @property
    def _within(self) -> str:
        """The path to the root from the indexed folder that it is part of, or ""."""
        return clean(str(self._root)).removeprefix(self._place.path).replace(os.sep, "/")

    @cached_property
    def _name(self) -> str:
        """The root's own source."""
        return self._place.name + self._within

    async def run(self, *, allow_empty: bool) -> Report:
        report, after = Report(), None
        if not self._named:
            self._place = await self._ctx.step("place", self._find_place)
        await self._ctx.step("claim", self._claim)
        while True:
            part, after = await self._ctx.step("files", self._some_files, after)
            report.include(part)
            if after is None:
                break
        report.include(await self._ctx.step("drop", self._drop, allow_empty))
        return report

    async def _find_place(self) -> Place:
        return await place_of(self._index, self._intake, self._place)

    async def _claim(self) -> None:
        await self._listed()
        await self._index.fingerprints([])
        owner, (name, path, _) = self._index.owner, self._place
        await self._index.storage.write(TABLES, tables.claim_folder, owner, name, path, take=self._named)

    async def _listed(self) -> list[str]:
        if self._files is None:
            if not await invoke(self._root.exists):
                raise UsageError(f"There is no folder or file at {self._root}. Check the path.")
            self._files = await invoke(lambda: sorted(self._walk()) if self._root.is_dir() else [""])
        return self._files

    def _walk(self) -> Iterator[str]:
        pending, within, warnings = [""], self._within, self._listing.warnings
        inside = Path(self._place.path if within else self._root).resolve()
        ignored, failed = self._listing.ignored, self._listing.failed
        while pending:
            folder = pending.pop()
            try:
                with os.scandir(f"{self._root}{folder}") as entries:
                    for entry in entries:
                        relative, suffix = f"{folder}/{entry.name}", os.path.splitext(entry.name)[1].lower()
                        if is_skipped(entry.path, folder=entry.is_dir(follow_symlinks=False)):
                            continue
                        target = Path(os.path.realpath(entry)) if entry.is_symlink() else None
                        if target and not target.is_relative_to(inside):
                            warnings[clean(self._name + relative)] = "It links out of the folder."
                        elif entry.is_dir(follow_symlinks=False):
                            pending.append(relative)
                        elif suffix not in READERS:
                            ignored[clean(suffix)] = ignored.get(clean(suffix), 0) + 1
                        elif (within + relative)[1:] in SECRETS or (
                            target and target.relative_to(inside).as_posix() in SECRETS
                        ):
                            warnings[clean(self._name + relative)] = _WITHHELD
                        elif clean(relative) != relative:
                            failed[clean(self._name + relative)] = "Its name is not UTF-8. Rename it."
                        else:
                            yield relative
            except OSError as error:
                failed[clean(f"{self._name}{folder}/")] = f"{error.strerror}."

    async def _some_files(self, after: str | None) -> tuple[Report, str | None]:
        """Index the files that follow one, for a while. Returns the last of them, or None at the end."""
        files, report = await self._listed(), Report()
        done, stop_at = 0 if after is None else bisect_right(files, after), time.monotonic() + _STEP_SECONDS
        while done < len(files):
            self._progress(done, len(files))
            batch = files[done : done + _BATCH_FILES]
            known = await self._index.fingerprints([self._name + relative for relative in batch])
            # Small batches first, so that a slow embedder shows progress soon.
            drafts, count = await invoke(self._read, batch, known, report, min(32 + done, BATCH_CHUNKS))
            await self._index.put(drafts)
            done += count
            if time.monotonic() > stop_at:
                return report, files[done - 1]
        self._progress(done, done)
        return report, None

    def _progress(self, done: int, total: int) -> None:
        if (mark := done * _PROGRESS_EVENTS // max(total, 1)) != self._shown:
            self._shown = mark
            self._ctx.emit("progress", {"done": done, "total": total})

    def _read(self, batch: list[str], known: dict[str, str], report: Report, chunks: int) -> tuple[list[Draft], int]:
        """Read files until those that changed have so many chunks. Returns those, and how many were read."""
        drafts, count, intake, stop_at = [], 0, self._intake, time.monotonic() + _STEP_SECONDS
        name, path, metadata = self._place
        for relative in batch:
            if chunks <= 0 or (count and time.monotonic() > stop_at):
                break
            source, count = self._name + relative, count + 1
            edition = EDITIONS.get(os.path.splitext(relative or self._root.name)[1].lower(), "")
            try:
                data = intake.load(f"{self._root}{relative}")
                if check_source(source) in known and known[source] == edition + intake.fingerprint(data, metadata):
                    report.unchanged += 1
                    continue
                draft, warnings = intake.of_file(data, relative or self._root.name, source, metadata)
            except PerdureError as error:
                report.failed[source] = str(error)
                continue
            if warnings:
                report.warnings[source] = " ".join(warnings[:3])
            if known.get(source) == edition + draft.fingerprint:  # the same is left out as before
                report.unchanged += 1
                continue
            drafts.append(draft._replace(folder=name, path=path, fingerprint=edition + draft.fingerprint))
            report.updated += source in known
            report.added += source not in known
            report.chunks += len(draft.chunks)
            chunks -= len(draft.chunks)
        return drafts, count

    async def _drop(self, allow_empty: bool) -> Report:
        files, report, index = await self._listed(), self._listing, self._index
        unseen = tuple(source for source in report.failed if source.endswith("/"))

        def is_gone(source: str) -> bool:
            place = bisect_right(files, relative := source[len(self._name) :])
            return not ((place and files[place - 1] == relative) or source.startswith(unseen))

        own = await self._stored(self._place.name)
        gone = [source for source in own if f"{source}/".startswith(f"{self._name}/") and is_gone(source)]
        if gone and not files and not allow_empty:
            raise UsageError(
                f"{self._root} has no documents, and the index has {len(gone):,} from it. Nothing was dropped, in "
                "case a disk is not mounted. To drop them, say --allow-empty (allow_empty=True in Python).",
                code="empty_folder",
            )
        for part in await parts_of(index, self._place, clean(str(self._root))) if files or allow_empty else ():
            name = self._place.name + part.path.removeprefix(self._place.path).replace(os.sep, "/")
            for source in await self._stored(part.name):
                here = name + source.removeprefix(part.name)
                if f"{here}/".startswith(f"{self._name}/") and (here in own or is_gone(here)):
                    gone.append(source)
                    report.warnings[part.name] = _JOINED.format(name)
        for start in range(0, len(gone) or 1, _BATCH_FILES):
            report.removed += await index.delete(gone[start : start + _BATCH_FILES], [])
        return report

    async def _stored(self, folder: str) -> set[str]:
        sources, some, index = set[str](), [""], self._index
        while some := await index.storage.read(TABLES, tables.folder_sources, index.owner, folder, some[-1]):
            sources.update(some)
        return sources


Progress = Callable[[int, int], object]
"""Takes how many files are done, and how many there are."""
