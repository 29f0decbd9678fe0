import time

APP = """
import time
from pathlib import Path

from perdure.knowledge import Knowledge


class Lengths:
    name = "lengths"

    def embed(self, texts, query):
        with open("ledger", "a") as file:
            file.writelines(f"{text}\\n" for text in texts)
        while "page 39" in texts and Path("hold").exists():
            time.sleep(0.01)
        return [[1, len(text)] for text in texts]


knowledge = Knowledge(embedder=Lengths())
"""


def test_a_folder_is_indexed_and_searched_with_no_key(perdure):
    (docs := perdure.folder / "docs").mkdir()
    (docs / "refunds.md").write_text("# Terms\n\nCustomers get their money back within 30 days. \x9b2J[red]")
    (docs / "parcels.txt").write_text("Parcels leave the warehouse at noon.")
    (docs / "bad.pdf").write_text("no PDF")
    (perdure.folder / "manage.py").touch()
    out, err = perdure("index", "docs", "-m", "year=2025", code=1)
    assert "name Django's database with --database" in err
    assert out.startswith("2 added, 0 updated, 0 unchanged, 0 removed, 1 failed.")
    assert "docs/bad.pdf: It is damaged" in err
    out, _ = perdure("search", "refund", "policy", "-k", "1", "-f", 'year={"$gte": 2025}')
    assert "docs/refunds.md  Terms, line 1" in out and "30 days. \\x9b2J[red]" in out and "Parcels" not in out

    (perdure.folder / "library.py").write_text(APP)
    assert "perdure index --reindex" in perdure("search", "noon", "--app", "library.py", code=1)[1]
    assert "Converted 2 documents" in perdure("index", "--reindex", "--app", "library.py")[1]
    assert perdure.json("search", "noon", "--app", "library.py")[0]["source"] == "docs/parcels.txt"

    assert perdure("index", "--list")[0] == "docs/parcels.txt\ndocs/refunds.md\n"
    assert "no source 'doc'" in perdure("index", "--remove", "doc", code=1)[1]
    assert perdure("index", "--remove", "docs/parcels.txt")[0] == "Removed 1 document.\n"
    assert (perdure.json("index", "--remove", "docs"), perdure.json("index", "--list")) == ({"removed": 1}, [])


def test_indexing_that_was_killed_is_finished_by_the_next(perdure):
    (docs := perdure.folder / "docs").mkdir()
    for number in range(40):
        (docs / f"{number:02}.txt").write_text(f"page {number}")
    (perdure.folder / "library.py").write_text(APP)
    (perdure.folder / "hold").touch()
    perdure.env["PERDURE_LEASE_SECONDS"] = "1"
    terminal = perdure.terminal("index", "docs", "--app", "library.py")
    terminal.expect("32/40")
    while "page 39" not in perdure.ledger:
        time.sleep(0.01)
    terminal.process.kill()
    terminal.finish()
    (perdure.folder / "hold").unlink()
    perdure.env["PERDURE_LEASE_SECONDS"] = "15"
    assert perdure.json("index", "docs", "--app", "library.py")["unchanged"] == 40
    assert (perdure.ledger.count("page 0"), perdure.ledger.count("page 39")) == (1, 2)


def test_a_chat_is_remembered_for_its_user(perdure):
    (perdure.folder / "pal.py").write_text(
        f"{APP}from perdure import Agent\nfrom perdure.knowledge import Memory\n"
        "pal = Agent('pal', memory=Memory(embedder=Lengths()))"
    )
    extracted = '{"facts": [{"key": "city", "text": "Lives in Oslo.", "confidence": 1}], "forget": []}'
    perdure.provider.add("Nice.", extracted, "There.", extracted)
    out, err = perdure("chat", "--app", "pal.py", "--user", "ada", input="\ufeffI live in Oslo.\r\n")
    assert perdure.provider.requests[0]["messages"][-1]["content"] == "I live in Oslo."
    assert out == "Nice.\n" and "--user ada" in err
    assert perdure("run", "--app", "pal.py", "--user", "ada", "Where?")[0] == "There.\n"
    assert "Lives in Oslo." in perdure.provider.requests[2]["messages"][0]["content"]
