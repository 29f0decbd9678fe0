import random
import shutil

import pytest

from perdure import Conflict, UsageError
from perdure.workbench import adopting
from perdure.workbench.git import Repository
from tests.workbench.shop import CART, Checkout


def patch_of(repository, files):
    """A file whose content is None is deleted."""
    repository.add_worktree("w", base := repository.snapshot())
    worktree = Checkout(repository.worktrees / "w")
    for name in [name for name, content in files.items() if content is None]:
        (worktree.root / name).unlink()
    worktree.write({name: content for name, content in files.items() if content is not None})
    return repository.save("w", base, "A patch")


@pytest.mark.parametrize(
    ("theirs", "mine", "said"),
    [
        ({"shop/cart.py": CART.replace("+", "-")}, {"shop/cart.py": CART.replace("+", "*")}, "shop/cart.py, line 3"),
        ({"shop/cart.py": None}, {"shop/cart.py": f"{CART}# mine\n"}, "deleted in the patch and modified in your"),
        ({"new.py": "theirs\n"}, {"new.py": "mine\n"}, "add/add"),
        ({"new": "theirs\n"}, {"new/file.py": "mine\n"}, "directory in the way"),
        ({".gitignore": "", "my.log": "theirs"}, {"my.log": "mine"}, "your my.log is in the way"),
        ({"logs": "theirs"}, {"logs/my.log": "mine"}, "your logs/my.log is in the way"),
        ({".gitignore": "", "my.log/x": "theirs"}, {"my.log": "mine"}, "your my.log is in the way"),
    ],
)
def test_uncommitted_work_is_never_overwritten(shop, theirs, mine, said):
    repository = Repository(shop.root)
    patch = patch_of(repository, theirs | {"a first.txt": "It would fit."})
    shop.write(mine)
    before = shop.files()
    with pytest.raises(Conflict, match=said):
        adopting.apply(repository, patch)
    assert shop.files() == before


def test_an_edit_that_git_was_told_to_overlook_is_safe_too(shop):
    repository = Repository(shop.root)
    patch = patch_of(repository, {"a.txt": "", "shop/cart.py": "theirs"})
    shop.git("update-index", "--assume-unchanged", "shop/cart.py")
    shop.write({"shop/cart.py": "mine"})
    with pytest.raises(Conflict, match=r"shop/cart\.py"):
        adopting.apply(repository, patch)
    assert shop.read("shop/cart.py") == "mine" and not (shop.root / "a.txt").exists()


@pytest.mark.parametrize("flag", ["--assume-unchanged", "--skip-worktree"])
def test_an_overlooked_edit_is_merged_with_the_patch(shop, flag):
    shop.git("update-index", flag, "shop/cart.py")
    shop.write({"shop/cart.py": f"{CART}# mine\n"})
    repository, flags = Repository(shop.root), shop.git("ls-files", "-v")
    adopting.apply(repository, patch_of(repository, {"shop/cart.py": CART.replace("+", "-")}))
    assert (shop.read("shop/cart.py"), shop.git("ls-files", "-v")) == (f"{CART.replace('+', '-')}# mine\n", flags)


def adopt(shop, files, commits):
    repository = Repository(shop.root)
    patch = patch_of(repository, files)
    if commits:
        adopting.advance(repository, repository.head(), repository.commit(f"{patch}^{{tree}}", "HEAD"))
        assert not shop.git("status", "--short")
    else:
        adopting.apply(repository, patch)


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize(
    ("attributes", "mine"),
    [
        ("text=auto", "a\r\nb\r\nc"),
        ("text=auto", "a\r\nb\nc\r\n"),
        ("text eol=crlf", "a\nb\nc\n"),
        ("ident", "$Id: old $\nb\nc\n"),
        ("filter=coded", "a\nb\nc\n"),
    ],
)
def test_bytes_outside_the_edit_are_kept(shop, attributes, mine, commits):
    for way in "clean", "smudge":  # it loses nothing, as with Git LFS
        shop.git("config", f"filter.coded.{way}", "tr a-z n-za-m")
    shop.commit({".gitattributes": f"*.txt {attributes}\n", "a.txt": mine, "old.txt": f"moved\n{mine}"})
    plain = mine.replace("\r", "")
    adopt(shop, {"a.txt": plain.replace("b", "B"), "old.txt": None, "new.txt": f"moved\n{plain}"}, commits)
    assert (shop.read("a.txt"), shop.read("new.txt")) == (mine.replace("b", "B"), f"moved\n{mine}")


def test_lines_that_all_end_alike_need_no_matching(shop, monkeypatch):
    monkeypatch.delattr(adopting, "SequenceMatcher")
    shop.commit({".gitattributes": "*.txt text=auto\n", "a.txt": "a\r\nb\r\n"})
    adopt(shop, {"a.txt": "a\nB\nc\n"}, commits=False)
    assert shop.read("a.txt") == "a\r\nB\r\nc\r\n"


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("theirs", [{"a.nb": "B\n"}, {"a.nb": None, "b.nb": "b\n"}, {"a.nb": None}])
def test_what_a_filter_strips_is_never_lost(shop, theirs, commits):
    shop.git("config", "filter.strip.clean", "sed /OUTPUT/d")
    shop.commit({".gitattributes": "*.nb filter=strip\n", "a.nb": "b\nOUTPUT\n"})
    before = shop.files()
    with pytest.raises(Conflict, match=r"a\.nb holds something that git does not store"):
        adopt(shop, theirs, commits)
    assert shop.files() == before


def test_a_file_that_is_saved_during_an_adoption_is_kept(shop, monkeypatch):
    repository, write = Repository(shop.root), adopting._write
    patch = patch_of(repository, {"a.txt": "", "shop/cart.py": "theirs"})
    monkeypatch.setattr(adopting, "_write", lambda *given: shop.write({"shop/cart.py": "mine"}) or write(*given))
    with pytest.raises(Conflict, match="Nothing was changed"):
        adopting.apply(repository, patch)
    assert shop.read("shop/cart.py") == "mine" and not (shop.root / "a.txt").exists()


def test_a_commit_respects_a_deleted_file_and_a_private_one(shop):
    repository, head, cart = Repository(shop.root), shop.git("rev-parse", "HEAD"), shop.root / "shop/cart.py"
    commit = repository.commit(f"{patch_of(repository, {'shop/cart.py': 'theirs'})}^{{tree}}", head)
    cart.unlink()
    with pytest.raises(Conflict, match="is deleted"):
        adopting.advance(repository, head, commit)
    shop.git("restore", ".")
    shop.git("config", "branch.main.mergeOptions", "--squash")
    cart.chmod(0o600)
    adopting.advance(repository, head, commit)
    assert (repository.head(), cart.read_text(), cart.stat().st_mode & 0o777) == (commit, "theirs", 0o600)


def test_cleaning_up_spares_branches_and_the_worktrees_of_others(shop, tmp_path):
    repository, copy = Repository(shop.root), shutil.copytree(shop.root, tmp_path / "copy")
    repository.add_worktree("w", "HEAD")
    (worktree := Checkout(repository.worktrees / "w")).git("switch", "-qc", "mine")
    mine = worktree.commit({"mine.txt": ""})
    repository.reset("w", repository.head())
    assert shop.git("rev-parse", "mine") == mine and repository.unkept_worktrees() == [worktree.root]
    assert not Repository(copy).unkept_worktrees()
    (copy / ".git/perdure/runner").write_text("")
    assert not Repository(copy).unkept_worktrees()
    shop.git("worktree", "lock", str(worktree.root))
    assert not repository.unkept_worktrees()


def test_a_write_that_fails_halfway_is_undone(shop):
    shop.commit({".gitattributes": "z.bin filter=broken\n*.py text\n", "shop/cart.py": CART.replace("\n", "\r\n")})
    repository = Repository(shop.root)
    patch = patch_of(repository, {"a.txt": "new", "check.py": None, "shop/cart.py": "theirs", "z.bin": "last"})
    for name, value in {"clean": "cat", "smudge": "false", "required": "true"}.items():
        shop.git("config", f"filter.broken.{name}", value)
    shop.write({"shop/__init__.py": "# mine"})
    before = shop.files()
    with pytest.raises(Conflict, match="put back"):
        adopting.apply(repository, patch)
    assert shop.files() == before


def test_an_adoption_that_was_cut_off_is_finished_and_a_file_may_become_a_folder(shop):
    repository = Repository(shop.root)
    patch = patch_of(repository, {"a.txt": "new", "check.py": None, "check.py/b.txt": "new"})
    shop.write({"a.txt": "new"})
    assert adopting.apply(repository, patch) == ["check.py", "check.py/b.txt"]
    assert adopting.apply(repository, patch) == []


def test_autocrlf_is_followed_and_hooks_are_not_run(shop):
    shop.git("config", "core.autocrlf", "true")
    shop.write({"shop/cart.py": CART.replace("\n", "\r\n"), ".git/hooks/post-checkout": "#!/bin/sh\nexit 1\n"})
    (shop.root / ".git/hooks/post-checkout").chmod(0o755)
    repository, fixed = Repository(shop.root), CART.replace("+", "-").replace("\n", "\r\n")
    assert adopting.apply(repository, patch_of(repository, {"shop/cart.py": fixed})) == ["shop/cart.py"]
    assert shop.read("shop/cart.py") == fixed


def test_any_two_edits_are_both_kept_or_nothing_changes(shop):
    rng, repository, outcomes = random.Random(12), Repository(shop.root), set()
    start = {name: [f"{name} {n}\n" for n in range(8)] for name in ("a", "b c")}

    def edited(*changes):
        merged = {place: text for change in changes for place, text in change.items()}
        return {name: "".join(merged.get((name, n), line) for n, line in enumerate(start[name])) for name in start}

    shop.commit(edited())
    for _ in range(6):
        theirs, mine = ({(name, rng.randrange(8)): f"{who}\n" for name in start} for who in ("theirs", "mine"))
        shop.write(edited())
        patch = patch_of(repository, edited(theirs))
        shop.write(edited(mine))
        try:
            expected = adopting.apply(repository, patch) and edited(mine, theirs)
            assert mine.keys().isdisjoint(theirs)
        except Conflict:
            expected = edited(mine)
        outcomes.add(expected == edited(mine))
        assert {name: shop.read(name) for name in start} == expected
    assert outcomes == {True, False}


def test_a_folder_with_no_commit_is_refused(tmp_path):
    for _ in "outside git", "before the first commit":
        with pytest.raises(UsageError, match="at least one commit"):
            Repository(tmp_path)
        Checkout(tmp_path).git("init", "-q")
