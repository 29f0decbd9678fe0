import asyncio
import shutil

import pytest

from perdure import UsageError
from perdure.workbench.bench import Bench
from perdure.workbench.git import Repository
from tests.provider import fails, hangs
from tests.workbench.shop import CART, FILES, FIX, MODEL, NAMING_RUNNER, OLD_FAILURE, PLAN, TEST, Checkout, edit, write

FIXED = CART.replace("100 + discount", "100 - discount")


async def work(bench, goal="Discounts raise the total"):
    (task,) = await bench.start(goal, MODEL)
    return await bench.finished(task)


async def test_a_goal_becomes_an_adopted_patch_through_the_default_gates_despite_old_failures(tmp_path, coder):
    old = {"shop/cart.py": f"{CART}def f():\n    return missing\n", "tests/test_a.py": OLD_FAILURE}
    files = FILES | old | {"pytest.ini": f"{FILES['pytest.ini'].strip()} -x", "tests/test_b.py": "import nothing"}
    shop = Checkout.create(tmp_path / "plain", files)
    coder.plan = PLAN | {"design": True}
    async with Bench(Repository(shop.root)) as bench:
        task = await work(bench)
        assert [stage.name for stage in task.stages] == ["plan", "search", "design", "implement", "gates", "score"]
        assert [gate.name for gate in task.gates] == ["compile", "import", "lint", "tests"]
        assert [gate.name for gate in task.gates if gate.excused] == ["lint", "tests"]
        assert (task.state, task.patch.score, shop.files()) == ("passed", 100, files)
        assert await bench.adopt(task) == ["shop/cart.py"]
    assert shop.files() == files | {"shop/cart.py": old["shop/cart.py"].replace(CART, FIXED)}
    assert shop.git("status", "--short") == " M shop/cart.py"
    assert shop.worktrees == 0 and not any(bench.repository.worktrees.iterdir())
    (prompt,) = coder.prompts["Reach"]
    assert all(part in prompt for part in ("2. Subtract", "|def total(", "tests/test_cart.py:5:", "Flip the sign."))


@pytest.mark.parametrize(
    ("edits", "state", "asked"),
    [
        ([write("notes.txt", "Hello")], "no worse", 2),
        ([FIX, edit("shop/cart.py", "sorted(items)", "1 / 0")], "failed", 3),
        ([edit("tests/test_cart.py", "    assert", "    return\n    assert")], "weakens tests", 1),
    ],
)
async def test_an_old_failure_excuses_nothing_else(bench, coder, shop, edits, state, asked):
    works = "from shop.cart import describe\ndef test_works():\n    describe([])\n"
    shop.commit({"check.py": NAMING_RUNNER, "tests/test_old.py": OLD_FAILURE + works})
    coder.edits = lambda prompt: [] if "Your edits so far" in prompt else edits
    task = await work(bench)
    assert (task.state, task.patch.score, len(coder.prompts["Reach"])) == (state, 0, asked)
    if state == "no worse":
        assert "If the goal is about this" in coder.prompts["Reach"][1] and await bench.adopt(task) == ["notes.txt"]


async def test_a_failed_gate_is_repaired_and_a_bad_plan_is_replaced(bench, coder):
    coder.plan = {"nonsense": True}
    wrong, mend = edit("shop/cart.py", "100 + discount", "100 * discount"), edit("shop/cart.py", "100 *", "100 -")
    coder.edits = lambda prompt: [mend if "AssertionError" in prompt and "+    return sum" in prompt else wrong]
    task = await work(bench)
    assert (task.state, task.patch.repairs, task.patch.score) == ("passed", 1, 98)
    assert "1. Find the code that the goal is about." in coder.prompts["Reach"][0]


async def test_a_patch_that_never_passes_is_adopted_only_by_force(bench, coder, shop):
    coder.edits = lambda prompt: [write("notes.txt", "No idea.")]
    task = await work(bench)
    assert (task.state, task.patch.repairs) == ("failed", 2)
    with pytest.raises(UsageError, match=r"(?s)AssertionError.*/adopt 1 force"):
        await bench.adopt(task)
    assert await bench.adopt(task, force=True) == ["notes.txt"]


async def test_gates_are_sandboxed_and_leave_nothing_in_the_patch(bench, coder, shop, tmp_path):
    probe = f"""import os, socket
def test_probe():
    open("litter.txt", "w").close()
    assert not os.path.exists({str(shop.root)!r}) and "OPENAI_API_KEY" not in os.environ
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
"""
    coder.edits = lambda prompt: [FIX, write("tests/test_probe.py", probe)]
    task = await work(bench)
    assert (task.state, task.patch.files) == ("passed", ["shop/cart.py", "tests/test_probe.py"])


async def test_a_write_is_carried_or_refused(bench, coder, shop):
    Checkout.create(shop.root / "vendor", {"v.txt": ""})
    shop.commit({".gitignore": "*.log\nlib/\n", "far.txt": ""})
    shop.git("sparse-checkout", "set", "--no-cone", "/*", "!/far.txt")
    shop.write({"notes.txt": "mine", "old.log": "tracked"})
    shop.git("add", "--force", "old.log")
    move = "move_file", {"path": "notes.txt", "to": "lib/notes.txt"}
    refused = [move, write("web/lib/a.js", ""), write(":!a.log", ""), write("vendor/v.txt", ""), write("../a", "")]
    carried = [write("old.log", "new"), write("a.tmp", "new"), write(".gitignore", "*.tmp\n*.log\nlib/\n")]
    coder.edits = lambda prompt: [FIX, *refused, write("far.txt", "new"), *carried]
    assert await bench.adopt(await work(bench)) == [".gitignore", "a.tmp", "old.log", "shop/cart.py"]
    told = str(coder.requests[-1])
    assert told.count("Git ignores") == 3 and "vendor is a repository of its own" in told and "outside the root" in told
    assert "outside the sparse checkout" in told and shop.read("notes.txt") == "mine"


async def test_without_a_sandbox_it_refuses_to_start(shop, monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    with pytest.raises(UsageError, match="--no-sandbox"):
        Bench(Repository(shop.root))


@pytest.mark.parametrize(
    ("cheat", "objection"),
    [
        (("delete_file", {"path": "tests/test_cart.py"}), "removes or changes a line of tests/test_cart.py"),
        (edit("tests/test_cart.py", "    assert", "    return\n    assert"), "passes only with its changes to tests/"),
    ],
)
async def test_a_patch_that_weakens_the_tests_does_not_pass(bench, coder, cheat, objection):
    coder.edits = lambda prompt: [cheat]
    task = await work(bench)
    assert (task.state, task.patch.score) == ("weakens tests", 0)
    with pytest.raises(UsageError, match=objection):
        await bench.adopt(task)


async def test_a_patch_cannot_choose_its_own_gates(bench, coder):
    coder.edits = lambda prompt: [write("perdure.toml", '[gates]\ntests = "true"\n')]
    assert (await work(bench)).state == "failed"


async def test_of_two_patches_in_conflict_the_second_changes_nothing_and_can_be_retried(bench, coder, shop):
    other = edit("shop/cart.py", "(100 + discount) / 100", "(1 - discount / 100)")
    coder.edits = lambda prompt: [other if "root cause" in prompt else FIX, write(f"{len(prompt)}.txt", "new")]
    first, second = await asyncio.gather(*map(bench.finished, await bench.start("Fix discounts", MODEL, 2)))
    await bench.adopt(first)
    before = shop.files()
    with pytest.raises(UsageError, match="/retry 2") as refused:
        await bench.adopt(second)
    for part in ("shop/cart.py, line 3", "<<<<<<< your files", "100 - discount", "1 - discount", ">>>>>>> the patch"):
        assert part in str(refused.value)
    assert shop.files() == before and (first.state, second.state) == ("adopted", "passed")
    third = await bench.finished(await bench.retry(second, MODEL))
    assert third.number == 3 and "100 - discount" in coder.prompts["Reach"][-1]


async def test_a_task_sees_a_dirty_tree_but_not_its_secrets(bench, coder, shop):
    mine = {"shop/cart.py": f"{CART}# discount draft\n", ".env": "DISCOUNT=hunter2", "tests/test_more.py": TEST}
    shop.write(mine)
    shop.git("add", "tests/test_more.py")
    task = await work(bench)
    assert "discount draft" in coder.prompts["Reach"][0] and "hunter2" not in str(coder.requests)
    assert ".env" not in shop.git("ls-tree", task.patch.commit) and task.patch.files == ["shop/cart.py"]
    await bench.adopt(task)
    assert shop.read("shop/cart.py") == f"{FIXED}# discount draft\n"
    assert shop.git("status", "--short").splitlines() == [" M shop/cart.py", "A  tests/test_more.py", "?? .env"]


async def test_renames_crlf_and_paths_with_spaces(bench, coder, shop):
    notes = "".join(f"line {n}\r\n" for n in range(20))
    shop.commit({"shop/cart.py": CART.replace("\n", "\r\n"), "old notes/é à.txt": notes, "caf\udce9.txt": "discount"})
    move = ("move_file", {"path": "old notes/é à.txt", "to": "new notes/it's [1].txt"})
    coder.edits = lambda prompt: [edit("shop/cart.py", "+ discount) / 100\n", "- discount) / 100\n    # net\n"), move]
    task = await work(bench)
    assert (task.patch.added, task.patch.removed) == (2, 1) and "rename to new notes/it's" in await bench.diff(task)
    shop.write({"old notes/é à.txt": f"{notes}mine\r\n"})
    await bench.adopt(task)
    assert shop.read("shop/cart.py") == FIXED.replace("/ 100\n", "/ 100\n    # net\n").replace("\n", "\r\n")
    assert shop.read("new notes/it's [1].txt") == f"{notes}mine\r\n" and not (shop.root / "old notes").exists()


async def test_names_and_lines_that_are_not_utf_8_are_shown_and_kept(bench, coder, shop):
    shop.commit({"latin.txt": "\udce9\n", "gone.txt": "\udce9 old"})
    move = ("move_file", {"path": "latin.txt", "to": "tests/latin.txt"})

    def edits(prompt):
        (next(bench.repository.worktrees.iterdir()) / "tests/caf\udce9.txt").touch()
        return [FIX] if "so far" in prompt else [move, ("delete_file", {"path": "gone.txt"})]

    coder.edits = edits
    task = await work(bench, "Fix discounts")
    assert (task.state, task.patch.repairs) == ("passed", 1) and "-\ufffd" in coder.prompts["Reach"][1]
    assert "tests/caf\ufffd.txt" in await bench.adopt(task) and not shop.read("tests/caf\udce9.txt")
    assert shop.read("tests/latin.txt") == "\udce9\n"


async def test_worktrees_go_after_a_cancel_or_an_error_unless_kept(bench, coder, shop, until):
    coder.edits = lambda prompt: hangs("Thinking") if "hang" in prompt.split("\n")[0] else fails(401, "Bad key.")
    (hung,) = await bench.start("hang", MODEL)
    await until(lambda: coder.prompts["Reach"])
    assert (await work(bench)).state == "error" and shop.worktrees == 1
    await bench.cancel(hung)
    assert (await bench.finished(hung)).state == "cancelled" and shop.worktrees == 0
    bench.keep, coder.edits = True, lambda prompt: [FIX]
    kept = await work(bench)
    assert shop.worktrees == 1 and (bench.repository.worktrees / kept.run / "shop/cart.py").read_text() == FIXED


async def test_a_worktree_that_vanishes_gives_no_patch(bench, coder):
    coder.edits = lambda prompt: shutil.rmtree(bench.repository.worktrees) or [write("a.txt", "")]
    assert "was deleted while its task ran" in (await work(bench)).ending.data["error"]["message"]


async def test_a_task_stays_with_its_checkout_on_a_shared_database(shop, coder, tmp_path, postgres_url):
    other = Checkout.create(tmp_path / "other", {"a.txt": ""})
    async with Bench(Repository(other.root), database=postgres_url) as stranger:
        async with Bench(Repository(shop.root), database=postgres_url, executes=False) as idle:
            (task,) = await idle.start("Fix discounts", MODEL)
        await stranger.runtime.drain()
        await stranger.refresh()
        assert not stranger.tasks and await (await stranger.runtime.get(task.run)).status() == "queued"
        async with Bench(Repository(shop.root), database=postgres_url) as owner:
            await owner.refresh()
            assert (await owner.finished(owner.tasks[1])).state == "passed"
