import fcntl
import os
import random
import sqlite3
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import pytest
import rgapi
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import Agent, Denied, Media, Runtime, ToolError, UsageError
from perdure.testing import call
from perdure.toolsets import Files
from perdure.toolsets.files import LineEdit, ReadOnly, RunState, edits, searching
from perdure.toolsets.files.backends import Disk
from perdure.toolsets.paths import Secrets
from tests.agent.support import until
from tests.toolsets.using import answers, scripted, use

SECRETS = [
    ".env",
    ".ENV",
    "api/.env.production",
    "deploy/prod.env",
    "certs/server.KEY",
    "id_ed25519",
    ".aws/credentials",
    "gcp-credentials.json",
    ".streamlit/secrets.toml",
    "secrets/db_password.txt",
    ".perdure/notes.txt",
    ".git/config",
    ".ssh/.env.example",
]


def plant(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture
def root(tmp_path):
    plant(tmp_path, {"outside.txt": "MARKER", "root-sibling/a.txt": "MARKER"})
    plant(tmp_path / "root", dict.fromkeys(SECRETS, "MARKER"))
    plant(tmp_path / "root", {"a.txt": "one\ntwo\n", "src/credentials.py": "def two(): ...\n", ".env.example": "KEY="})
    return tmp_path / "root"


def address(files, path, number):
    return files.read_file(path).splitlines()[number - 1].partition("|")[0]


def test_reading_listing_and_searching(root):
    files = Files(root)
    assert [line.partition("|")[2] for line in files.read_file("a.txt").splitlines()] == ["one", "two"]
    assert files.read_file(str(root / "a.txt")) == files.read_file("src/../a.txt") == files.read_file("a.txt")
    assert files.read_file("a.txt", limit=1).endswith("call again with offset=2.]")
    assert files.read_file("a.txt", offset=2) == files.read_file("a.txt").splitlines()[1]
    assert files.ls("src") == "credentials.py"
    assert files.glob("*.{py,txt}") == "a.txt\nsrc/credentials.py"
    assert files.glob("src/**/*.py") == files.glob("*", "src") == "src/credentials.py"
    assert files.grep("tw.") == "a.txt:2:two\nsrc/credentials.py:1:def two(): ..."
    assert files.grep("TWO", glob="*.txt", ignore_case=True) == files.grep("two", "a.txt") == "a.txt:2:two"
    assert files.grep("two", "src/credentials.py") == "src/credentials.py:1:def two(): ..."
    assert files.grep("two", limit=1).endswith("Narrow the search.]")
    assert "KEY=" in files.read_file(".env.example")


def test_grep_finds_what_rgapi_s_own_search_does(tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "CHUNK", 16)
    monkeypatch.setattr(searching, "_BATCH", 8)
    chance, checked = random.Random(8), 0
    pieces = ["ab", "c", "é", *"?*+.()|^$", r"\b", r"\w", r"\s", r"\z", "(?i)", "[^a]", "(?=a)"]
    for n in range(20):
        text = "".join(chance.choices(["a", "b", "c", "ab", "é", " ", "A", "\n", "\r\n"], k=n))
        plant(tmp_path, {f"{chance.choice(['', 'd/', 'd/[e] (f)/'])}{n}.é+": "\ufeff" * (n % 3 == 1) + text})
    for _ in range(50):
        pattern = "".join(chance.choices(pieces, k=chance.randint(1, 3)))
        with suppress(ValueError):
            rows = sorted((row.path, row.line_number, row.line) for row in rgapi.rg(pattern, tmp_path))
            expected = "\n".join(f"{path}:{number}:{line}" for path, number, line in rows)
            assert Files(tmp_path).grep(pattern) == (expected or "No line matches."), pattern
            checked += bool(rows)
    assert checked > 15


def test_grep_searches_text_in_any_encoding(tmp_path):
    text = "total\ncafé total\n"
    plant(tmp_path, {name: text.encode(name) for name in ("latin-1", "utf-16")} | {"binary": b"total\0"})
    plant(tmp_path, {"long": b"\n" * 99_999 + b"\xe9 total", "caf\udce9": "total"})
    assert Files(tmp_path).grep("total$").splitlines() == [
        "caf\udce9:1:total",
        *("latin-1:1:total", "latin-1:2:caf\ufffd total"),
        "long:100000:\ufffd total",
        *("utf-16:1:total", "utf-16:2:café total"),
    ]
    assert Files(tmp_path).grep("^CAF. ", glob="l*", ignore_case=True) == "latin-1:2:caf\ufffd total"
    plant(tmp_path, {"progress": b"50%\r99%"})
    assert Files(tmp_path).grep(r"%\s9") == "progress:1:50%\r99%"


def test_grep_opens_only_the_files_that_its_processes_pick(tmp_path, monkeypatch):
    monkeypatch.setattr(searching, "_FOLDERS_PER_PROCESS", 1)
    wanted = {"a": "needle", "b/c/d": "needle", "caf\udce9/e f/g": "needle", "h/late": "\n" * 99_999 + "needle"}
    wanted |= {"huge": "hay " * 2**18 + "\nneedle", "i/j": "needle\n" + "hay\n" * 99_999 + "\0"}
    plant(tmp_path, wanted | {"b/hay": "hay", "h/long": "hay\n" * 99_999, "k/binary": "needle\0"})
    with monkeypatch.context() as only_processes:
        only_processes.setattr(os, "cpu_count", lambda: 3)
        only_processes.delattr(searching.sifter, "sift")
        assert set(Disk(tmp_path, Secrets([])).find("", ".", "needle")) == set(wanted)
        found = Files(tmp_path).grep("needle")
    assert [line.partition(":")[0] for line in found.splitlines()] == sorted(wanted)
    monkeypatch.setattr(searching, "_PYTHON", "/nowhere")
    assert Files(tmp_path).grep("needle") == found


def test_grep_finds_files_with_long_and_odd_names(tmp_path):
    odd = [*map(chr, range(1, 128)), "é", "\udce9", "\udce2\udc82"]
    names = {f"{n} {'a ' * 99}/{'b ' * 99}{end}" for n, end in enumerate(odd * 2) if end != "/"}
    plant(tmp_path, dict.fromkeys(names, "needle"))
    assert Files(tmp_path).grep("needle", limit=999) == "\n".join(f"{name}:1:needle" for name in sorted(names))


def test_searches_leave_out_what_git_ignores(root):
    plant(root, {".gitignore": "build/\n/src/build*\n", "build/out.txt": "two", "src/build.txt": "two"})
    assert "build" not in Files(root).grep("two") + Files(root).glob("*.txt")


@pytest.mark.parametrize("permissions", ["read-only", "default", "permissive", "strict"])
async def test_there_is_no_way_out_of_the_root_or_into_a_secret(root, permissions):
    (root / "link.txt").symlink_to(".env")
    (root / "up").symlink_to("..")
    (root / "keys").symlink_to(".aws")
    paths = [*SECRETS, "../outside.txt", str(root.parent / "outside.txt"), f"{root}-sibling/a.txt"]
    paths += ["link.txt", "up/outside.txt", "keys/credentials", "src/../.env", ".env/", "up/root/.env"]
    refused = [call("read_file", path=path) for path in paths] + [call("grep", pattern=".", path=p) for p in paths]
    refused += [call("ls", path="up"), call("ls", path="keys"), call("glob", pattern="*", path="..")]
    if permissions != "read-only":
        refused += [call("write_file", path=path, content="x") for path in paths]
        refused += [call("edit_file", path=path, old_text="M", new_text="x") for path in paths]
        refused += [call("delete_file", path=path) for path in paths]
        refused += [call("move_file", path=path, to="b.txt") for path in paths]
        refused += [call("move_file", path="a.txt", to=path) for path in paths]
    wide = [call("grep", pattern="MARK"), call("grep", pattern="M", glob="**"), call("glob", pattern="../*")]
    results = await use([Files(root, permissions=permissions)], refused, wide, ask=lambda pending: True)
    assert {outcome for outcome, _ in results[: len(refused)]} == {"denied"}
    assert {result for _, result in results[len(refused) :]} == {"No line matches.", "No file matches."}
    assert "MARKER" not in str(results)
    assert all((root / path).read_text() == "MARKER" for path in SECRETS)
    assert Files(root).glob("*") == ".env.example\na.txt\nsrc/credentials.py"


@pytest.mark.parametrize("path", [".git/hooks/pre-commit", ".GIT/hooks/x", "hooks/x", "sub/.git", "new/.env"])
def test_nothing_is_written_under_git(root, path):
    (root / ".git/hooks").mkdir()
    (root / "hooks").symlink_to(".git/hooks")
    with pytest.raises(Denied):
        Files(root, permissions="permissive").write_file(path, "x")
    assert not list((root / ".git/hooks").iterdir())


def test_a_link_swapped_in_after_the_check_is_not_followed(root, monkeypatch):
    plant(root, {"sub/outside.txt": "harmless"})
    real, checks = os.path.realpath, []

    def swap_after_the_last_check(path, **options):
        found = real(path, **options)
        if found.endswith("sub/outside.txt") and checks.append(path) is None and len(checks) == 2:
            (root / "sub").rename(root / "old")
            (root / "sub").symlink_to("..")
        return found

    monkeypatch.setattr(os.path, "realpath", swap_after_the_last_check)
    with pytest.raises(ToolError, match="not a folder"):
        Files(root).read_file("sub/outside.txt")


async def test_the_runtime_s_database_is_off_limits_under_any_name(root):
    names = "state", "state-wal", "state-journal"
    rounds = [call("read_file", path=n) for n in names] + [call("write_file", path=n, content="") for n in names]
    agent = scripted([Files(root, permissions="permissive")], rounds, call("grep", pattern="worker"), call("ls"))
    async with Runtime([agent], database=f"sqlite:///{root}/state") as runtime:
        *refused, searched, listed = answers((await (await runtime.submit("worker", "Go.")).result()).events)
    assert {outcome for outcome, _ in refused} == {"denied"}
    assert searched[1] == "No line matches."
    assert "state" not in listed[1]


def test_another_program_s_database_is_neither_shown_nor_replaced(root):
    connection = sqlite3.connect(root / "other.txt")
    connection.executescript("CREATE TABLE MARKER (a)")
    connection.close()
    for attempt in lambda f: f.read_file("other.txt"), lambda f: f.write_file("other.txt", ""):
        with pytest.raises(ToolError, match="binary"):
            attempt(Files(root))
    assert Files(root).grep("MARKER", "other.txt") == "No line matches."


def test_more_can_be_denied(root):
    files = Files({"": root, "again": root}, deny=["src/*.py", "again/a.txt", ".env.example"])
    assert files.glob("*") == "a.txt"
    with pytest.raises(UsageError, match="list of globs"):
        Files(root, deny="*.py")


def test_a_denied_path_may_be_one_of_this_machine(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    everything = Files(root).glob("*").splitlines()
    assert "a.txt" in everything
    for path in root / "a.txt", str(root / "a.*"), f"{root.name}/a.txt", Path("a.txt"):
        assert Files(root, deny=[path]).glob("*").splitlines() == [name for name in everything if name != "a.txt"]
        assert "a.txt" not in Files({"docs": ReadOnly(root)}, deny=[path]).glob("*")


@pytest.mark.parametrize(
    ("permissions", "asked"),
    [("default", ["write_file"]), ("permissive", []), ("strict", ["read_file", "write_file"]), ("read-only", [])],
)
async def test_the_presets_say_what_needs_approval(root, permissions, asked):
    seen = []
    rounds = call("read_file", path="a.txt"), call("write_file", path="b/c.txt", content="new")
    await use([Files(root, permissions=permissions)], *rounds, ask=lambda pending: not seen.append(pending.name))
    assert seen == asked
    assert (root / "b/c.txt").exists() == (permissions != "read-only")


@pytest.mark.parametrize("style", [b"a\nb\nc\n", b"a\r\nb\r\nc\r\n", b"\xef\xbb\xbfa\r\nb\r\nc", b"a\nb\nc"])
def test_edits_keep_line_endings_the_bom_and_the_mode(root, style):
    files, path, ending = Files(root), root / "f.sh", b"\r\n" if b"\r" in style else b"\n"
    expected = style.replace(b"b", b"x" + ending + b"y")
    for edit in (
        lambda: files.edit_file("f.sh", "a\nb", "a\nx\ny"),
        lambda: files.edit_lines("f.sh", [LineEdit(start=address(files, "f.sh", 2), text="x\ny")]),
        lambda: files.write_file("f.sh", "a\nx\ny\nc" + "\n" * style.endswith(b"\n")),
    ):
        path.write_bytes(style)
        path.chmod(0o750)
        edit()
        assert path.read_bytes() == expected
        assert path.stat().st_mode & 0o777 == 0o750


def test_each_line_of_a_mixed_file_keeps_its_own_ending(root):
    files, path = Files(root), root / "mixed.csv"
    for edit in (
        lambda: files.edit_file("mixed.csv", '"x\ny"\nb', '"x\ny"\nB'),
        lambda: files.edit_lines("mixed.csv", [LineEdit(start=address(files, "mixed.csv", 4), text="B")]),
        lambda: files.write_file("mixed.csv", 'a\n"x\ny"\nB\nc\n'),
    ):
        path.write_bytes(b'a\r\n"x\ny"\r\nb\r\nc\n')
        edit()
        assert path.read_bytes() == b'a\r\n"x\ny"\r\nB\r\nc\n'
    files.edit_lines("mixed.csv", [LineEdit(start=address(files, "mixed.csv", 5), text="C")])
    assert path.read_bytes().endswith(b"B\r\nC\n")


def test_a_call_that_could_only_seem_to_work_is_refused(root):
    files = Files(root)
    (root / "dos.txt").write_bytes(b"a\r\n")
    for attempt, problem in [
        (lambda: files.edit_file("dos.txt", "\r\n", "\n", replace_all=True), "keeps the file's line endings"),
        (lambda: files.write_file("new/", ""), "folder's name"),
        (lambda: files.grep("a", glob="!*.py"), "cannot exclude"),
        (lambda: files.glob("*.py, *.txt"), "braces"),
        (lambda: files.grep("a\nb"), "newline .* regex$"),
    ]:
        with pytest.raises(ToolError, match=problem):
            attempt()
    assert "dos.txt" in files.glob("{*.py,*.txt}")
    (root / "Smith, Ada.txt").touch()
    assert files.glob("Smith, *") == "Smith, Ada.txt"


def test_an_edit_that_cannot_be_made_whole_changes_nothing(root, monkeypatch):
    files = Files(root)
    files.write_file("f", "}\n}\n}\n")
    first, second = address(files, "f", 1), address(files, "f", 2)
    for problem, attempt in {
        "more than once": lambda: files.edit_file("f", "}\n}", "x"),
        "not in the file": lambda: files.edit_file("f", "{", "x"),
        "empty": lambda: files.edit_file("f", "", "x"),
        "overlap": lambda: files.edit_lines("f", [{"start": first, "end": second, "text": ""}] * 2),
        "before the start": lambda: files.edit_lines("f", [{"start": second, "end": first, "text": ""}]),
        "9:0000": lambda: files.edit_lines("f", [{"start": first, "text": "x"}, {"start": "9:0000", "text": "y"}]),
        "limit is 8": lambda: Files(root, max_bytes=8).write_file("f", "x" * 9),
    }.items():
        with pytest.raises(ToolError, match=problem):
            attempt()

    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = set(root.iterdir())
    with monkeypatch.context() as patch, pytest.raises(ToolError, match="No space"):
        patch.setattr(os, "fsync", full)
        files.write_file("f", "x")
    assert (root / "f").read_text() == "}\n}\n}\n"
    assert set(root.iterdir()) == before

    files.write_file("f", "new\n}\n}\n}\n")
    with pytest.raises(ToolError, match="Read the file again"):  # line 2 has the same text, but is another line
        files.edit_lines("f", [LineEdit(start=second, text="x")])


@pytest.mark.parametrize("on_disk", [True, False])
async def test_moving_and_deleting(tmp_path, on_disk):
    results = await use(
        [Files(tmp_path if on_disk else RunState(), permissions="permissive")],
        [call("write_file", path=name, content=name) for name in "ab"],
        [call("move_file", path="a", to="d/c"), call("move_file", path="b", to="d/c")],
        [call("move_file", path="d", to="e"), call("delete_file", path="d"), call("delete_file", path="a")],
        [call("delete_file", path="b"), call("grep", pattern=".")],
    )
    assert [outcome for outcome, _ in results[2:]] == ["ok", "error", "error", "error", "error", "ok", "ok"]
    assert results[-1][1] == "d/c:1:a"


def test_a_link_is_edited_through_and_deleted_itself(root):
    (root / "link").symlink_to("a.txt")
    Files(root).edit_file("link", "one", "1")
    Files(root).delete_file("link")
    assert (root / "a.txt").read_text() == "1\ntwo\n"
    assert not (root / "link").is_symlink()


def test_edits_from_several_threads_all_land(root):
    files = Files(root)
    files.write_file("f", "".join(f"<{n}>" for n in range(8)))
    threads = [threading.Thread(target=files.edit_file, args=("f", f"<{n}>", "x")) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (root / "f").read_text() == "x" * 8


def test_an_edit_waits_for_that_of_another_process(root, monkeypatch):
    flock, waiting = fcntl.flock, threading.Event()
    flock(theirs := os.open(root, os.O_RDONLY), fcntl.LOCK_EX)
    monkeypatch.setattr(fcntl, "flock", lambda *given: waiting.set() or flock(*given))
    (ours := threading.Thread(target=Files(root).edit_file, args=("a.txt", "one", "1"))).start()
    assert waiting.wait(60)
    (root / "a.txt").write_text("one\n2\n")
    os.close(theirs)
    ours.join()
    assert (root / "a.txt").read_text() == "1\n2\n"


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.text("ab \f\u2028", max_size=3), st.sampled_from(["\n", "\r\n"])), min_size=1), st.data())
def test_a_line_edit_touches_only_its_lines(pairs, data):
    lines = [line + ending for line, ending in pairs]
    start = data.draw(st.integers(0, len(lines) - 1))
    end, after = data.draw(st.integers(start, len(lines) - 1)), data.draw(st.booleans())
    names = edits.addresses(lines)
    edited = edits.replace_lines("".join(lines), [LineEdit(start=names[start], end=names[end], text="X", after=after)])
    before, _, rest = edited.partition("X")
    assert before == "".join(lines[: end + 1 if after else start])
    assert rest.partition("\n")[2] == "".join(lines[end + 1 :])


def test_what_is_not_text_is_named(root):
    plant(root, {"latin.txt": "café".encode("latin-1"), "big": "x" * 101, "p.png": b"\x89PNG\0", "fake.png": "text"})
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    files = Files(root, max_bytes=100)
    problems = {"latin.txt": "UTF-8", "big": "limit", "pipe": "not a file", "src": "Use ls", "none": "not exist"}
    for path, problem in (problems | {"a\0": "NUL", "x" * 5000: "too long", "loop": "symbolic links"}).items():
        with pytest.raises(ToolError, match=problem) as caught:
            files.read_file(path)
        assert str(root) not in str(caught.value)
    assert files.read_file("p.png") == Media.from_bytes(b"\x89PNG\0", "image/png", "p.png")
    assert files.read_file("fake.png").endswith("|text")
    assert files.grep("x", "pipe") == "No line matches."
    assert "loop" in files.ls()
    with pytest.raises(ToolError, match="pattern cannot be used"):
        files.grep("(")


async def test_a_composite_routes_by_prefix(root, tmp_path):
    plant(tmp_path, {"manual/guide.md": "two ways", "root/scratch/hidden.md": "two"})
    files = Files({"/": root, "/scratch/": RunState(), "docs": ReadOnly(tmp_path / "manual")})
    results = await use(
        [files],
        call("write_file", path="/scratch/n/plan.md", content="two steps"),
        call("grep", pattern="two", glob="*.md"),
        call("glob", pattern="scratch/**"),
        call("ls", path="scratch"),
        call("write_file", path="docs/guide.md", content=""),
        call("write_file", path="scratch/n/plan.md/x", content=""),
        call("ls"),
    )
    assert [result for _, result in results[1:5]] == [
        "docs/guide.md:1:two ways\nscratch/n/plan.md:1:two steps",
        "scratch/n/plan.md",
        "n/",
        "docs/guide.md is read-only.",
    ]
    assert results[5][0] == "error"
    assert {"a.txt", "docs/", "scratch/"} <= set(results[6][1].split())
    assert not (root / "scratch/n").exists()


async def test_files_in_run_state_survive_a_restart_and_belong_to_their_run(shared_database):
    def agent():
        rounds = call("ls"), call("write_file", path="a", content="kept"), call("read_file", path="a")
        return scripted([Files(RunState())], *rounds, approval=lambda ctx, arguments: ctx.tool == "read_file")

    for _ in range(2):
        async with Runtime([agent()], database=shared_database) as runtime:
            run = await runtime.submit("worker", "Go.")
            asked = await until(run, "approval.requested")
        async with Runtime([agent()], database=shared_database) as runtime:
            run = await runtime.get(run.id)
            await run.approve(asked.data["call_id"])
            listed, _, read = answers((await run.result()).events)
        assert listed[1] == "The folder is empty."
        assert read[1].endswith("|kept")


async def test_each_user_can_have_a_root(tmp_path):
    files = Files(lambda ctx: tmp_path / ctx.user, permissions="permissive")
    await use([files], call("write_file", path="a", content="x"), user="u1")
    assert await use([files], call("ls"), user="u2") == [("ok", "The folder is empty.")]


def test_toolsets_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert Agent(tools=["files", "shell"]).toolbox.find("grep").idempotent
    for name, problem in ("fils", "one of: files"), ("sql", r"SQL\(url\)"):
        with pytest.raises(UsageError, match=problem):
            Agent(tools=[name])
    with pytest.raises(UsageError, match="not a folder"):
        Files("missing")


def test_making_toolsets_loads_no_library_that_only_their_calls_need():
    code = """import sys
from perdure.toolsets import *
MCP(["server"]), Web(), GitHub(), Notion("token"), OpenAPI({"openapi": "3.1.0"})
print(*{"aiohttp", "bs4", "httpx2", "jsonschema", "mcp", "psycopg"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "\n"


def test_a_match_late_in_a_long_line_is_shown(tmp_path):
    plant(tmp_path, {"min.js": "é" * 5_000 + "needle;"})
    assert Files(tmp_path).grep("needle") == f"min.js:1:[4,750 characters, then] {'é' * 250}needle;"


def test_brackets_in_a_glob_also_stand_for_themselves(tmp_path):
    plant(tmp_path, {"app/[id]/page.tsx": "", "app/d/page.tsx": "", "app/x/page.tsx": ""})
    assert Files(tmp_path).glob("app/[id]/*") == "app/[id]/page.tsx\napp/d/page.tsx"
    assert Files(tmp_path, deny=["app/[id]", "[user-id]"]).glob("*") == "app/x/page.tsx"
