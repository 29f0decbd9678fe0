import os

import pytest

from perdure import RunFailed, Runtime
from perdure.knowledge import Chunking, Report, folders, tables


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs/sub").mkdir(parents=True)
    for name, text in {"a.md": "red kettle", "b.txt": "blue toaster", "sub/c\u00a0d.csv": "item\nmixer"}.items():
        (tmp_path / "docs" / name).write_text(text)
    return tmp_path / "docs"


async def texts(knowledge, query):
    return [hit.text for hit in await knowledge.search(query, threshold=0.1)]


async def test_only_what_changed_is_indexed_again(make, database, docs, monkeypatch):
    monkeypatch.setattr(tables, "_LISTED_SOURCES", 1)
    knowledge, progress = make(database), []
    await knowledge.add("not from the folder", source="docs/own.md")
    assert await knowledge.index(docs, progress=lambda *done: progress.append(done)) == Report(added=3, chunks=3)
    assert (progress[0], progress[-1]) == ((0, 3), (3, 3))
    before = (docs / "a.md").stat()
    (docs / "a.md").write_text("tan kettle")
    os.utime(docs / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    (docs / "b.txt").unlink()
    knowledge.embedder.embedded.clear()
    assert await knowledge.index(docs) == Report(updated=1, unchanged=1, removed=1, chunks=1)
    assert knowledge.embedder.embedded == await texts(knowledge, "kettle toaster") == ["tan kettle"]
    assert await knowledge.sources() == ["docs/a.md", "docs/own.md", "docs/sub/c\u00a0d.csv"]


async def test_new_settings_and_an_emptied_file_count_as_changes(make, docs):
    await make().index(docs)
    assert (await make(chunking=Chunking(50)).index(docs)).updated == 3
    (docs / "a.md").write_text("")
    assert (await make(chunking=Chunking(50)).index(docs, metadata={"team": "x"})).updated == 3
    assert (await texts(make(), "kettle"), len(await make().sources({"team": "x"}))) == ([], 3)


async def test_what_cannot_be_read_is_named_and_keeps_its_old_text(make, docs, tmp_path, monkeypatch):
    await (knowledge := make()).index(docs)
    (docs / "a.md").write_bytes("café".encode("cp1252"))
    for name in "bad.pdf", "new.md", "photo.png", ".env.md", "~$lock.docx", os.fsdecode(b"\xff.md"), "../secret.md":
        (docs / name).write_text("words")
    (docs / "link.md").symlink_to(tmp_path / "secret.md")
    (docs / "loop").symlink_to(docs)
    os.mkfifo(docs / "pipe.txt")

    def scandir(path, real=os.scandir):  # root may read any folder
        if str(path).endswith("/sub"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        report = await knowledge.index(docs)
    assert sorted(report.failed) == ["docs/a.md", "docs/bad.pdf", "docs/pipe.txt", "docs/sub/", "docs/\ufffd.md"]
    assert (report.added, report.removed, list(report.warnings), report.ignored[".png"]) == (1, 0, ["docs/link.md"], 1)
    assert await knowledge.sources() == ["docs/a.md", "docs/b.txt", "docs/new.md", "docs/sub/c\u00a0d.csv"]
    assert await texts(knowledge, "kettle") == ["red kettle"]


async def test_a_folder_that_is_empty_or_gone_drops_nothing_until_told(make, docs):
    await (knowledge := make()).index(docs)
    docs.rename(docs.with_name("away"))
    with pytest.raises(RunFailed, match=r"^There is no folder"):
        await knowledge.index(docs, allow_empty=True)
    docs.mkdir()
    with pytest.raises(RunFailed, match="--allow-empty") as raised:
        await knowledge.index(docs)
    assert (raised.value.code, len(await knowledge.sources())) == ("empty_folder", 3)
    assert await knowledge.index(docs, allow_empty=True) == Report(removed=3)


async def test_two_folders_of_one_name_do_not_replace_each_other(make, docs, tmp_path):
    await (knowledge := make()).index(docs)
    (other := tmp_path / "other/docs").mkdir(parents=True)
    (other / "a.md").write_text("red kettle")
    with pytest.raises(RunFailed, match="--name docs"):
        await knowledge.index(other)
    assert await knowledge.index(other, name="more") == Report(added=1, chunks=1)
    assert await knowledge.index(other, name="docs") == Report(unchanged=1, removed=2)
    assert await knowledge.index(other / "a.md", tenant="t") == Report(added=1, chunks=1)
    assert await knowledge.sources(tenant="t") == ["a.md"]


async def test_secrets_and_installed_packages_are_skipped(make, docs):
    for name in "credentials.csv", "sub/secrets/db.txt", "env/pyvenv.cfg", "env/a.txt", "lib/site-packages/a.txt":
        (docs / name).parent.mkdir(parents=True, exist_ok=True)
        (docs / name).write_text("hunter2")
    (docs / "link.csv").symlink_to("credentials.csv")
    report = await (knowledge := make()).index(docs)
    assert sorted(report.warnings) == ["docs/credentials.csv", "docs/link.csv", "docs/sub/secrets/db.txt"]
    assert (report.added, (await knowledge.index(docs / "sub/secrets")).added) == (3, 0)
    await knowledge.index(docs / "credentials.csv")
    await knowledge.index(docs)
    assert "credentials.csv" in await knowledge.sources()


async def test_a_file_has_one_source_by_whichever_path_it_is_indexed(make, database, docs):
    knowledge = make(database)
    for part in "a.md", "b.txt", "sub":
        await knowledge.index(docs / part)
    (docs / "b.txt").unlink()
    await knowledge.index(docs, metadata={"team": "x"})
    (docs / "a.md").write_text("tan kettle")
    assert await knowledge.index(docs / "a.md") == Report(updated=1, chunks=1)
    assert await knowledge.index(docs / "sub") == Report(unchanged=1)
    assert await knowledge.sources() == await knowledge.sources({"team": "x"}) == ["docs/a.md", "docs/sub/c\u00a0d.csv"]
    await knowledge.index(docs / "a.md", name="mine")
    await knowledge.index(docs / "sub", metadata={"team": "y"})
    assert await knowledge.index(docs, metadata={"team": "x"}) == Report(unchanged=2)


async def test_a_part_that_joins_its_folder_is_named_and_keeps_its_links(make, docs):
    (docs / "sub/link.md").symlink_to("../a.md")
    await (knowledge := make()).index(docs / "sub", name="sub")
    assert "now begin with docs/sub" in (await knowledge.index(docs)).warnings["sub"]
    assert await knowledge.index(docs / "sub") == Report(unchanged=2)


async def test_a_part_that_joins_with_new_metadata_leaves_no_stale_copy(make, docs):
    await (knowledge := make()).index(docs / "sub", metadata={"edition": 1})
    await knowledge.index(docs, metadata={"edition": 2})
    assert len(await knowledge.sources()) == 4
    assert "now begin with docs/sub" in (await knowledge.index(docs / "sub", metadata={"edition": 2})).warnings["sub"]
    assert await knowledge.sources() == ["docs/a.md", "docs/b.txt", "docs/sub/c\u00a0d.csv"]


async def test_one_shared_file_is_not_taken_for_a_move(make, tmp_path):
    knowledge = make()
    for name in "may", "june":
        (folder := tmp_path / name).mkdir()
        (folder / "terms.md").write_text("tan kettle")
        (folder / "sales.md").write_text(name)
        (upload := tmp_path / f"{name}.md").write_text("red kettle")
        assert ((await knowledge.index(folder)).added, (await knowledge.index(upload)).added) == (2, 1)
        folder.rename(tmp_path / f"old {name}")
        upload.unlink()


async def test_a_renamed_folder_is_not_indexed_twice(make, database, docs):
    await (knowledge := make(database)).index(docs)
    moved = docs.rename(docs.with_name("moved"))
    (moved / "a.md").write_text("tan kettle")
    with pytest.raises(RunFailed, match="--name docs"):
        await knowledge.index(moved)
    assert await knowledge.index(moved, name="docs") == Report(updated=1, unchanged=2, chunks=1)
    assert await knowledge.index(moved) == Report(unchanged=3)


async def test_a_type_is_read_again_when_its_reader_changes(make, docs, monkeypatch):
    await (knowledge := make()).index(docs)
    monkeypatch.setitem(folders.EDITIONS, ".csv", "next ")
    assert await knowledge.index(docs) == Report(updated=1, unchanged=2, chunks=1)


async def test_a_failed_run_goes_on_from_where_it_stopped(make, docs, tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_STEP_SECONDS", 0)
    knowledge = make(None)
    knowledge.embedder.fail_on = "mixer"
    async with Runtime([knowledge.indexer], database=f"sqlite:///{tmp_path}/perdure.db") as runtime:
        run = await runtime.submit(knowledge.indexer, {"path": str(docs)}, tenant="t")
        with pytest.raises(RunFailed, match="the embedder is down"):
            await run.result()
        knowledge.embedder.fail_on = None
        assert (await (await run.retry()).result()).output == Report(added=3, chunks=3)
    assert len(knowledge.embedder.embedded) == len(await make().sources(tenant="t")) == 3


async def test_a_file_or_its_bytes_can_be_added(make, docs):
    knowledge = make()
    await knowledge.add_file(docs / "a.md")
    await knowledge.add_file(b"<p>green mixer</p>", source="upload.html", user="u1")
    assert await knowledge.sources(user="u1") == ["a.md", "upload.html"]
    with pytest.raises(Exception, match=r"old\.doc: Its type cannot be read"):
        await knowledge.add_file(b"x", source="old.doc")


async def test_versions_tell_what_changed_and_passages_give_it(make, tmp_path):
    knowledge = make()
    (folder := tmp_path / "notes").mkdir()
    for name in "a", "b":
        (folder / f"{name}.md").write_text(f"# {name}\n\nA kettle.")
    await knowledge.index(folder)
    before = await knowledge.versions()
    (folder / "b.md").write_text("A toaster.")
    await knowledge.index(folder)
    assert [source for source, version in (await knowledge.versions()).items() if before[source] != version] == [
        "notes/b.md"
    ]
    await knowledge.add_file(b"My own.", source="notes/b.md", user="u")
    for user, text in (None, "A toaster."), ("u", "My own."), ("v", "A toaster."):
        assert [hit.text for hit in await knowledge.passages("notes/b.md", user=user)] == [text]
    assert await knowledge.versions(user="u") != await knowledge.versions(user="v") == await knowledge.versions()
    assert await knowledge.passages("notes/b.md", tenant="other") == []
