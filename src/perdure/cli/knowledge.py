"""`index` and `search`: the commands for documents."""

import asyncio
import os
import sys
import textwrap
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from perdure import Storage, UsageError, knowledge
from perdure.cli.apps import database_option, json_option, module_of, options, own_runtime
from perdure.cli.terminal import brief, count, note, progress_bar, say, write_json
from perdure.core.jsontext import loads
from perdure.discovery import top_level

if TYPE_CHECKING:
    from perdure.knowledge import Knowledge, Report

T = TypeVar("T")
_options = options(
    click.option("--tenant", help="The tenant that they belong to."),
    click.option("--user", help="Whose documents they are. Without it, they are the whole tenant's."),
    click.option("--collection", metavar="NAME", help="In place of 'documents'."),
    click.option("--embedder", metavar="PROVIDER:NAME", help="In place of PERDURE_EMBEDDER or the local model."),
    click.option("--app", metavar="APP", help="Use the Knowledge in this file or module, with its settings."),
    database_option,
    json_option,
)


def _knowledge(given: dict[str, Any], **settings: Any) -> "Knowledge":
    """It takes out of `given` the options that say which, and leaves those for its method."""
    app, collection, database, settings["embedder"] = map(given.pop, ("app", "collection", "database", "embedder"))
    settings = {name: value for name, value in settings.items() if value}
    if not app:
        return knowledge.Knowledge(database, name=collection or "documents", **settings)
    if settings:
        raise click.UsageError(f"With --app, its Knowledge has the settings. Leave out the {min(settings)} option.")
    found = {one for one in top_level(module_of(app), knowledge.Knowledge) if collection in (None, one.name)}
    if len(found) != 1:
        raise UsageError(f"{app} has {len(found)} such Knowledge objects at its top level. Name one with --collection.")
    chosen: Knowledge = found.pop()
    if database or not isinstance(chosen.database, str):
        named = database or getattr(chosen.database, "database", None)
        chosen.database = named or getattr(own_runtime(app), "database", None)
    return chosen


def _pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """A value is JSON if it can be, so that year=2024 is a number."""
    pairs: dict[str, Any] = {}
    for key, equals, value in (pair.partition("=") for pair in given):
        if not (key and equals):
            raise click.UsageError(f"Write KEY=VALUE, not {key + equals + value!r}.")
        pairs[key] = value
        with suppress(ValueError):
            pairs[key] = loads(value)
    return pairs


def _run(documents: "Knowledge", work: Coroutine[Any, Any, T]) -> T:
    async def closing() -> T:
        async with documents:
            return await work

    return asyncio.run(closing())


@click.command()
@click.argument("path", required=False)
@click.option("--name", help="What its sources begin with, in place of the folder's name.")
@click.option("--metadata", "-m", metavar="KEY=VALUE", multiple=True, callback=_pairs, help="For every file in it.")
@click.option("--chunk-size", type=int, metavar="CHARS", help="The most that a chunk holds.")
@click.option("--allow-empty", is_flag=True, help="Drop its documents even if none is left.")
@click.option("--reindex", is_flag=True, help="First convert the whole collection to the present embedder and store.")
@click.option("--list", "listing", is_flag=True, help="Show the sources that are indexed, and change nothing.")
@click.option("--remove", metavar="SOURCE", help="Drop this document, or all under this folder. Files are not touched.")
@_options
def index(
    path: str | None, chunk_size: int | None, reindex: bool, listing: bool, remove: str, as_json: bool, **given: Any
) -> None:
    """Bring the index in line with the folder or file at PATH. Exits with 1 if a file could not be read."""
    if bool(path or reindex) + listing + bool(remove) != 1:
        raise click.UsageError("Give one of these: the PATH of a folder or a file, --list, or --remove SOURCE.")
    documents = _knowledge(given, chunking=None if chunk_size is None else knowledge.Chunking(chunk_size))
    if Path("manage.py").is_file() and not (documents.database or Storage.default or os.getenv("PERDURE_DATABASE_URL")):
        note("Django's agents will not find these. For them, name Django's database with --database URL.", "yellow")
    whose = {"tenant": given["tenant"], "user": given["user"]}
    if listing:
        sources = _run(documents, documents.sources(given["metadata"], **whose))
        write_json(sources) if as_json else say("\n".join(sources)) if sources else note("Nothing is indexed here.")
    if remove:
        removed = _run(documents, _remove(documents, remove, given["metadata"], whose))
        write_json({"removed": removed}) if as_json else say(f"Removed {count(removed, 'document')}.")
    if reindex:
        note(f"Converted {count(_run(documents, documents.reindex()), 'document')}.")
    if not path:
        return
    with progress_bar("Indexing") as advance:
        report = _run(documents, documents.index(path, progress=advance, **given))
    write_json(asdict(report)) if as_json else _show(report)
    sys.exit(bool(report.failed))


async def _remove(documents: "Knowledge", source: str, metadata: dict[str, Any], whose: dict[str, Any]) -> int:
    under = metadata | {"source": {"$prefix": f"{source.rstrip('/')}/"}}
    removed = await documents.delete(source, filter=metadata, **whose) + await documents.delete(filter=under, **whose)
    if not removed:
        raise UsageError(f"This owner has no source {source!r}, nor any under it. See them with: perdure index --list")
    return removed


def _show(report: "Report") -> None:
    for problems, style in (report.warnings, "yellow"), (report.failed, "red"):
        for source, why in problems.items():
            note(f"{source}: {why}", style)
    if ignored := [f"{number:,} {suffix or 'with no suffix'}" for suffix, number in sorted(report.ignored.items())]:
        note(f"Ignored files of other types: {', '.join(ignored)}")
    say(
        f"{report.added:,} added, {report.updated:,} updated, {report.unchanged:,} unchanged, "
        f"{report.removed:,} removed, {len(report.failed):,} failed. {count(report.chunks, 'chunk')} stored."
    )


@click.command()
@click.argument("words", metavar="QUERY", nargs=-1, required=True)
@click.option("--top-k", "-k", type=int, metavar="N", help="How many passages. The default is 5.")
@click.option("--threshold", type=float, help="The lowest score, from 0 to 1.")
@click.option("--filter", "-f", metavar="KEY=VALUE", multiple=True, callback=_pairs, help="Metadata that must match.")
@click.option("--rerank", is_flag=True, help="Order the best again, with a slower local model.")
@click.option("--full", is_flag=True, help="Show each passage whole.")
@_options
def search(words: tuple[str, ...], rerank: bool, full: bool, as_json: bool, **given: Any) -> None:
    """Show the passages that best answer a QUERY."""
    documents = _knowledge(given, rerank=rerank)
    hits = _run(documents, documents.search(" ".join(words), **given))
    if as_json:
        write_json([asdict(hit) for hit in hits])
        return
    for hit in hits:
        say(f"{hit.score:.2f}  {hit.source}  {hit.locator}".rstrip(), "bold")
        say(textwrap.indent(hit.text if full else brief(hit.text, 300), "      ") + "\n")
    if not hits:
        indexed = _run(documents, documents.sources(tenant=given["tenant"], user=given["user"]))
        note("No passage matches." if indexed else "Nothing is indexed here. Start with: perdure index PATH")
