"""What a path's sources are called. A file has one source, by whichever path it is indexed, unless it is named."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from perdure import Conflict, PerdureError, invoke
from perdure.core.jsontext import loads
from perdure.core.secret_paths import Secrets
from perdure.knowledge.documents import Intake
from perdure.knowledge.index import Index
from perdure.knowledge.tables import TABLES, Owner
from perdure.store.transaction import Transaction

SECRETS = Secrets()
_SKIPPED = ("node_modules", "__pycache__", "site-packages")
_OWNER = "tenant = ? AND user_id = ? AND collection = ?"
_COMPARED_FILES = 20


class Place(NamedTuple):
    """A folder or a file that is indexed as a whole."""

    name: str
    path: str
    metadata: dict[str, Any]


def is_skipped(path: str, *, folder: bool) -> bool:
    """Office keeps a "~$" file beside each that is open."""
    name = os.path.basename(path)
    return name.startswith((".", "~$")) or name in _SKIPPED or (folder and os.path.exists(f"{path}/pyvenv.cfg"))


async def place_of(index: Index, intake: Intake, given: Place) -> Place:
    """The indexed folder that a path with no name of its own is, or is part of. Else the path itself."""
    places = await index.storage.read(TABLES, _places, index.owner)
    same = [place.name for place in places if place.path == given.path]
    named = given._replace(name=same[0]) if same and given.name not in same else given
    outer: list[Place] = await invoke(lambda: [place for place in places if _is_part(named, place)])
    if outer or same or not await invoke(os.path.isdir, given.path):
        return min(outer, key=lambda place: len(place.path), default=named)
    for place in await invoke(lambda: [one for one in places if not os.path.exists(one.path)]):
        stored = await index.storage.read(TABLES, _some_fingerprints, index.owner, place.name)
        # A disk that is not mounted looks the same as a move, so the user must say.
        if place.name != given.name and await invoke(_has_most, intake, given.path, place.name, stored):
            raise Conflict(
                f"{given.path} has the files of {place.name!r}, which was indexed from {place.path}. If that has "
                f"moved, say --name {place.name} (name= in Python). If this is another, say --name {given.name}."
            )
    return given


async def parts_of(index: Index, whole: Place, root: str) -> list[Place]:
    """What was indexed by itself before the folder that it is in. `root` has just been given the folder's metadata."""
    stored = await index.storage.read(TABLES, _places, index.owner)
    places = [place._replace(metadata=whole.metadata) if place.path == root else place for place in stored]
    return await invoke(lambda: [place for place in places if _is_part(place, whole)])  # type: ignore[no-any-return]


def _is_part(part: Place, whole: Place) -> bool:
    """Whether indexing the whole reaches it, and it has no name or metadata that sets it apart."""
    if not part.path.startswith(f"{whole.path}{os.sep}") or part.name == whole.name:
        return False
    path, relative = Path(part.path), Path(part.path).relative_to(whole.path)
    return (
        part.name == path.name
        and part.metadata in ({}, whole.metadata)
        and relative.as_posix() not in SECRETS
        and os.path.realpath(path) == os.path.join(os.path.realpath(whole.path), relative)
        and not any(is_skipped(str(step), folder=True) for step in [path, *path.parents][: len(relative.parts)])
    )


def _has_most(intake: Intake, path: str, name: str, stored: list[tuple[str, str]]) -> bool:
    same = 0
    for source, fingerprint in stored:
        with suppress(PerdureError):
            same += hashlib.sha256(intake.load(path + source.removeprefix(name))).hexdigest() in fingerprint
    return same * 2 > len(stored)


def _places(tx: Transaction, owner: Owner) -> list[Place]:
    sql = f"SELECT DISTINCT folder, path, metadata FROM perdure_documents WHERE {_OWNER} AND folder <> ''"
    return [Place(name, path, loads(metadata)) for name, path, metadata in sorted(tx.rows(sql, owner))]


def _some_fingerprints(tx: Transaction, owner: Owner, folder: str) -> list[tuple[str, str]]:
    sql = f"SELECT source, fingerprint FROM perdure_documents WHERE {_OWNER} AND folder = ? ORDER BY source LIMIT ?"
    return tx.rows(sql, (*owner, folder, _COMPARED_FILES))
