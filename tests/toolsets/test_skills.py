import shutil
import subprocess

import pytest

from perdure import Denied, ToolError, UsageError
from perdure.testing import call
from perdure.toolsets import Skills
from perdure.toolsets.skills import Skill
from tests.toolsets.test_files import plant
from tests.toolsets.using import answers, scripted

REFUNDS = "---\nname: refunds\ndescription: >\n  Use for\n  refunds.\n---\n\nFollow ref/policy.md.\n---\nThe end.\n"
TONE = Skill("tone", "Use when writing.", "Be brief.", {"words.txt": "no jargon"})


@pytest.fixture
def root(tmp_path):
    plant(tmp_path, {"skills/shop/refunds/SKILL.md": REFUNDS, "skills/shop/refunds/ref/policy.md": "Ten days."})
    return tmp_path / "skills"


def names(skills):
    return [skill.name for skill in skills]


async def test_a_model_sees_descriptions_then_instructions_then_files(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    rounds = call("load_skill", name="refunds"), call("read_skill_file", name="refunds", path="ref/policy.md")
    agent = scripted(["skills"], *rounds, call("load_skill", name="refund"))
    loaded, read, mistaken = answers((await agent.run("Go.")).events)
    assert agent.model.requests[0].tools[0].description.endswith("\n- refunds: Use for refunds.")
    assert "Follow" not in str(agent.model.requests[0].tools)
    assert loaded[1] == "Follow ref/policy.md.\n---\nThe end.\n\nIts files, for read_skill_file:\nref/policy.md"
    assert read[1] == "Ten days."
    assert (mistaken[0], "- refunds" in mistaken[1]) == ("error", True)


def test_only_a_skill_s_own_files_can_be_read(root):
    plant(root, {"other.txt": "MARKER", "shop/refunds/.env": "MARKER"})
    (root / "shop/refunds/link").symlink_to(root / "other.txt")
    for path in "../../other.txt", str(root / "other.txt"), ".env", "link":
        with pytest.raises(Denied):
            Skills(root).read_skill_file("refunds", path)


def test_sources_are_combined_filtered_prefixed_and_renamed(root):
    skills = Skills(root, TONE, Skills(root).prefixed("old-"))
    assert names(skills) == ["refunds", "tone", "old-refunds"]
    assert names(skills.filtered("old-*", lambda skill: "writing" in skill.description)) == ["tone", "old-refunds"]
    assert skills.renamed({"tone": "style"}).read_skill_file("style", "words.txt") == "no jargon"
    assert skills.read_skill_file("old-refunds", "ref/policy.md") == "Ten days."
    assert skills.filtered(lambda skill: False).tools == []
    for misuse in lambda: skills.renamed({"tone": "refunds"}), lambda: skills.renamed({"x": "y"}):
        with pytest.raises(UsageError, match="named"):
            misuse()
    with pytest.raises(UsageError, match="No skill matches"):
        skills.filtered("tones")


def test_many_skills_are_found_by_search():
    skills = Skills([Skill(f"s{n}", f"Number {n}.", "") for n in range(60)], TONE)
    assert "tone" not in skills.tools[0].spec.description
    assert skills.tools[-1]("writing a letter") == "- tone: Use when writing."


@pytest.mark.parametrize("saved", ["\ufeff" + REFUNDS, REFUNDS.replace("\n", "\r\n"), REFUNDS.replace("name:", "x:")])
def test_a_file_as_people_save_it_reads_the_same(root, saved):
    clean = list(Skills(root))
    plant(root, {"shop/refunds/SKILL.md": saved})
    assert list(Skills(root)) == clean


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("# Refunds", "must begin"),
        ("---\nname: a\n---\n", "needs a description"),
        ("---\nname: [a]\ndescription: b\n---\n", "needs a name"),
        ("---\ndescription: Use when: asked\n---\n", "Put quotes"),
        (REFUNDS.encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_skill_is_named(root, content, problem):
    plant(root, {"bad/SKILL.md": content})
    with pytest.raises(UsageError, match=f"bad/SKILL.md.*{problem}"):
        Skills(root)


def test_skills_from_git(root, tmp_path, monkeypatch):
    def git(*arguments):
        identity = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *identity, *arguments], cwd=root, text=True).strip()

    def policy(**options):
        return Skills.from_git(root.as_uri(), path="shop", **options).read_skill_file("refunds", "ref/policy.md")

    monkeypatch.setenv("PERDURE_CACHE_DIR", str(tmp_path / "cache"))
    plant(tmp_path, {"private/SKILL.md": REFUNDS.replace("refunds", "private")})
    (root / "link").symlink_to(tmp_path / "private")
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "One"], ["tag", "v1"]:
        git(*command)
    first = git("rev-parse", "HEAD")
    assert names(Skills.from_git(root.as_uri())) == ["refunds"]
    plant(root, {"shop/refunds/ref/policy.md": "Five days."})
    git("commit", "-qam", "Two")
    assert [policy(), policy(ref="v1"), policy(ref=first)] == ["Five days.", "Ten days.", "Ten days."]
    with pytest.raises(UsageError, match="no branch or tag"):
        policy(ref="v2")
    shutil.rmtree(root)
    assert policy(ref=first) == "Ten days."
    assert list(tmp_path.glob("cache/skills/*/shop/refunds/SKILL.md"))
    with pytest.raises(UsageError, match="could not fetch") as caught:
        Skills.from_git(f"file://me:MARKER@{root}")
    assert "MARKER" not in str(caught.value)


def test_published_skills_load(data):
    skills = Skills(data / "skills")
    assert names(skills) == ["brand-guidelines", "frontend-design", "internal-comms", "theme-factory"]
    assert "themes/ocean-depths.md" in skills.load_skill("theme-factory")
    assert "Ocean Depths" in skills.read_skill_file("theme-factory", "themes/ocean-depths.md")
    with pytest.raises(ToolError, match="does not exist"):
        skills.read_skill_file("theme-factory", "theme-showcase.pdf")
