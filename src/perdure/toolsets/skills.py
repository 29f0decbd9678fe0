"""Skills: instructions that a model loads when it needs them. Until then it sees only names and descriptions."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from perdure import Media, Tool, ToolError, UsageError, cache_directory
from perdure.agent.tool_search import Ranking
from perdure.core.jsontext import digest
from perdure.toolsets.files import Files
from perdure.toolsets.paths import folder

_USUAL_FOLDERS = ("skills", ".agents/skills", ".claude/skills")
_FRONT_MATTER = re.compile(r"(?ms)\A\s*---[ \t]*\n(.*?)^---[ \t]*$")
_MOST_LISTED, _DESCRIPTION_CHARS, _DEPTH = 50, 1_024, 6


@dataclass(frozen=True)
class Skill:
    name: str
    description: str
    """What it does, and when to use it."""
    instructions: str
    files: Mapping[str, str] | Path = field(default_factory=dict)
    """What the instructions refer to: texts by their path, or a folder."""

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w.:-][\w .:-]{0,127}", self.name)):
            raise UsageError("A skill needs a name of up to 128 letters, digits and hyphens.")
        if not (isinstance(self.description, str) and self.description.strip()):
            raise UsageError(f"Skill {self.name!r} needs a description, by which a model knows when to load it.")


class Skills:
    """Skills from folders that hold `SKILL.md` files, from `Skill` objects, and from other `Skills`.

    With no source, those in `skills`, `.agents/skills` and `.claude/skills`.
    """

    def __init__(self, *sources: str | os.PathLike[str] | Skill | Iterable[Skill]) -> None:
        sources = sources or tuple({Path(name).resolve(): None for name in _USUAL_FOLDERS if os.path.isdir(name)})
        if not sources:
            raise UsageError(f"There is no folder of skills: none of {', '.join(_USUAL_FOLDERS)}. Name one.")
        self._skills: dict[str, Skill] = {}
        for source in sources:
            for skill in _skills_of(source):
                if self._skills.setdefault(skill.name, skill) != skill:
                    raise UsageError(f"Two skills are named {skill.name!r}. Use prefixed() or renamed() on one source.")
        self._ranking = Ranking({skill.name: skill.description for skill in self})
        many = len(self._skills) > _MOST_LISTED
        which = "Find one with find_skills." if many else f"The skills:\n{_catalogue(self)}"
        description = f"Get a skill's instructions. Do so before any task that a skill covers. {which}"
        tools = [Tool(self.load_skill, description=description, idempotent=True)]
        tools += [Tool(method, idempotent=True) for method in [self.read_skill_file] + [self.find_skills] * many]
        self.tools = tools if self._skills else []

    @classmethod
    def from_git(cls, url: str, *, ref: str = "HEAD", path: str = ".") -> "Skills":
        """Fetch a repository's skills now. Each commit is fetched once, so a `ref` that is its id works offline."""
        return cls(_checkout(url, ref) / path)

    def __iter__(self) -> Iterator[Skill]:
        return iter(self._skills.values())

    def filtered(self, *wanted: str | Callable[[Skill], bool]) -> "Skills":
        """The skills that match any of these names, globs and functions."""
        for name in wanted:
            if isinstance(name, str) and not any(fnmatchcase(known, name) for known in self._skills):
                raise UsageError(f"No skill matches {name!r}. The skills are: {', '.join(self._skills)}.")
        return Skills(s for s in self if any(w(s) if callable(w) else fnmatchcase(s.name, w) for w in wanted))

    def prefixed(self, prefix: str) -> "Skills":
        return self.renamed({name: prefix + name for name in self._skills})

    def renamed(self, names: Mapping[str, str]) -> "Skills":
        """`names` maps old names to new ones."""
        if unknown := names.keys() - self._skills.keys():
            raise UsageError(f"No skill is named {min(unknown)!r}. The skills are: {', '.join(self._skills)}.")
        return Skills(replace(skill, name=names.get(skill.name, skill.name)) for skill in self)

    def find_skills(self, query: str) -> str:
        """Find skills by the words in their names and descriptions."""
        return (
            _catalogue(self._skills[name] for name in self._ranking.best(query, 10))
            or "No skill matches. Try other words."
        )

    def load_skill(self, name: str) -> str:
        skill = self._named(name)
        paths = Files(skill.files).paths() if isinstance(skill.files, Path) else skill.files
        listed = "\n".join(sorted(path for path in paths if path != "SKILL.md")[:200])
        return skill.instructions + (listed and f"\n\nIts files, for read_skill_file:\n{listed}")

    def read_skill_file(self, name: str, path: str) -> str | Media:
        """Read a file that a skill's instructions refer to."""
        files = self._named(name).files
        if isinstance(files, Path):
            return Files(files).content(path)
        if path not in files:
            raise ToolError(f"{name} has no file {path!r}. Its files are: {', '.join(files) or 'none'}.")
        return files[path]

    def _named(self, name: str) -> Skill:
        if name not in self._skills:
            raise ToolError(f"There is no skill named {name!r}.\n{self.find_skills(name)}")
        return self._skills[name]


def _catalogue(skills: Iterable[Skill]) -> str:
    return "\n".join(f"- {skill.name}: {' '.join(skill.description.split())[:_DESCRIPTION_CHARS]}" for skill in skills)


def _skills_of(source: str | os.PathLike[str] | Skill | Iterable[Skill]) -> Iterable[Skill]:
    if not isinstance(source, str | os.PathLike):
        return [source] if isinstance(source, Skill) else source
    if not (skills := list(map(_read, _skill_folders(folder(source, None), _DEPTH)))):
        raise UsageError(f"There is no SKILL.md in or under {os.fspath(source)!r}.")
    return skills


def _skill_folders(top: Path, depth: int) -> Iterator[Path]:
    if (top / "SKILL.md").is_file():
        yield top.resolve()
    elif depth:
        for child in sorted(top.iterdir()):
            if child.is_dir() and child.name not in (".git", "node_modules"):
                yield from _skill_folders(child, depth - 1)


def _read(root: Path) -> Skill:
    try:
        text = re.sub(r"\r\n?", "\n", str(Files(root).content("SKILL.md")).removeprefix("\ufeff"))
        if not (front := _FRONT_MATTER.match(text)):
            raise UsageError("It must begin with `name:` and `description:` between two lines of `---`.")
        # Every value as text, or a skill named `on` would be True.
        fields = yaml.load(front[1], yaml.BaseLoader)  # noqa: S506
        fields = fields if isinstance(fields, dict) else {}
        return Skill(fields.get("name", root.name), fields.get("description", ""), text[front.end() :].strip(), root)
    except (yaml.YAMLError, RecursionError) as error:
        problem = f"Its front matter is not YAML. Put quotes around a value that holds a colon. {error}"
    except (UsageError, ToolError) as error:
        problem = str(error)
    raise UsageError(f"{root / 'SKILL.md'} cannot be used. {problem}")


def _checkout(url: str, ref: str) -> Path:
    def git(*arguments: str | Path) -> str:
        env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")}
        # A link in a repository could lead anywhere on this machine.
        command: list[str | Path] = ["git", "-c", "core.symlinks=false", *arguments]
        try:
            env |= {"GIT_TERMINAL_PROMPT": "0"}
            return subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=True).stdout
        except (OSError, subprocess.SubprocessError) as error:
            said = re.sub(r"//[^/\s]*@", "//", str(getattr(error, "stderr", None) or type(error).__name__))
        raise UsageError(f"git could not fetch the skills: {said.strip()}")

    listed = ref if re.fullmatch(r"[0-9a-f]{40}", ref) else git("ls-remote", "--", url, ref)
    if not listed:
        raise UsageError(f"The repository has no branch or tag {ref!r}. Give one, or a commit's full id.")
    cache = cache_directory() / "skills"
    if not (target := cache / digest(listed)).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            store, tree = f"--git-dir={scratch}/git", Path(scratch, "skills")
            tree.mkdir()
            git("init", "--bare", f"{scratch}/git")
            git(store, "fetch", "--depth=1", "--", url, ref)
            git(store, f"--work-tree={tree}", "checkout", "FETCH_HEAD", "--", ".")
            with suppress(OSError):  # another process was quicker
                tree.rename(target)
    return target
