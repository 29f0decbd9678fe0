import json
import random
from contextlib import suppress

import pytest
from jsonschema_specifications import REGISTRY

from perdure import Agent, LimitExceeded, RunFailed, UsageError
from perdure.teams import Catalog, Team
from perdure.teams.definitions import read, resolve
from perdure.testing import ScriptedModel, call
from tests.teams.support import echo

GRADER = """\
name: grader
description: Grades café reviews.
capabilities: [grading]
instructions: |
  Grade it.
  Be fair.
tools: [lookup]
settings: {temperature: 0}
output:
  properties:
    verdict: {enum: [yes, no]}
    notes: {type: array, items: {$ref: "#/$defs/note"}}
  required: [verdict]
  $defs:
    note: {type: string, minLength: 2}
"""
SUPPORT = {"name": "support", "instructions": "Help ${who} with ${product}. $5.", "variables": {"who": "users"}}


def lookup() -> str:
    return "found"


def catalog(*replies):
    model = ScriptedModel(*replies)
    return Catalog(tools=[lookup, echo("clerk"), "todo"], models={"m": model}, templates=[SUPPORT])


async def test_a_definition_makes_a_working_agent_whose_output_is_checked():
    agent = catalog(call(lookup), "7", {"verdict": "no", "notes": ["x"]}, {"verdict": "no", "notes": ["ok"]}).load(
        GRADER
    )
    assert (await agent.run("Go")).output == {"verdict": "no", "notes": ["ok"]}
    first, *_, last = agent.model.requests
    assert (first.instructions, first.settings, agent.capabilities) == (
        "Grade it.\nBe fair.\n",
        {"temperature": 0},
        ["grading"],
    )
    assert first.output.schema["properties"]["verdict"] == {"enum": ["yes", "no"]}
    assert "notes.0: 'x' is too short" in last.messages[-1].text


async def test_any_agent_may_have_a_schema_for_its_output():
    schema = {"type": "array", "items": {"type": "integer"}}
    assert (await Agent(model=ScriptedModel({"value": [1]}), output=schema).run("Go")).output == [1]
    with pytest.raises(RunFailed, match="is not of type 'integer'"):
        await Agent(model=ScriptedModel(["a"]), output=schema, max_repairs=0).run("Go")


def test_templates_members_and_toolsets_by_name():
    written = {"name": "a", "template": "support", "variables": {"product": "${who}"}, "tools": ["todo"]}
    agent = catalog().load(written | {"members": ["clerk"]})
    assert isinstance(agent, Team) and agent.instructions == "Help users with ${who}. $5."
    assert agent.toolbox.tools[0].name == "clerk" and len(agent.toolbox.tools) > 1


@pytest.mark.parametrize(
    "text", [GRADER, json.dumps(read(GRADER), indent="\t", ensure_ascii=False)], ids=["yaml", "json"]
)
def test_a_file_reads_the_same_however_it_was_saved(text, tmp_path):
    path = tmp_path / "grader"
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(path) == read(path.read_bytes().decode()) == read(GRADER)
    path.write_bytes(text.encode("utf-16"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        read(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name: a\ntools: [shell]", "'shell' is not a tool of the catalog, which has: lookup, clerk, todo"),
        ("name: a\nmodel: openai:gpt-4o", "is not a model"),
        ("name: a\nmembers: [lookup]", "is not a member"),
        ("name: a\nsettings: {model: other}", "settings.model: Extra inputs"),
        ("name: a\ninstruction: x", "instruction: Extra inputs"),
        ("name: a/b", "name: String should match"),
        ("name: a\nbackground: true", "needs `members`"),
        ("name: a\ntools: [lookup, lookup]", "would both be"),
        ("name: a\napproval: yes", "Write true, false or user"),
        ("name: a\noutput: {type: object, requried: [x]}", "Write 'required'"),
        ("name: a\noutput: {properties: {x: {maxlength: 2}}}", "Write 'maxLength'"),
        ("name: a\noutput: {properties: [x]}", "schema is not valid"),
        ("name: a\noutput: {type: nonsense}", "schema is not valid"),
        ("name: a\noutput: {$ref: 'other.json'}", "does not hold"),
        ("name: a\ntemplate: none", "The templates are: support"),
        ("name: a\ntemplate: support", "variable 'product'"),
        ("name: a\ntemplate: support\nvariables: {product: x, typo: y}", "variable 'typo'"),
        ("name: a\nname: b", "line 2: 'name' is given twice"),
        ("name: &x a\ndescription: *x", "aliases"),
        ("name: !!python/name:os.getcwd", "tags are not supported"),
        ("name: " + "[" * 300, "nested too deeply"),
        ("name: a\n\ttools: []", "line 2"),
        ('{"name": "a",}', "begins like JSON"),
        ("grader.yaml", "pathlib.Path"),
        ("", "must have fields"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_definition_is_refused_with_its_cause(text, words):
    with pytest.raises(UsageError) as refusal:
        catalog().load(text)
    assert words in str(refusal.value) and refusal.value.code == "bad_definition"


def test_a_huge_definition_is_refused():
    with pytest.raises(LimitExceeded):
        catalog().load({"name": "a", "instructions": "x" * 300_000})


@pytest.mark.parametrize("line", ["description: !!bool x", "description: !!timestamp x", "output: {done: boolean}"])
def test_tags_and_a_schema_that_checks_nothing_are_refused(line):
    with pytest.raises(UsageError, match=r"tags are not supported|must be a JSON Schema"):
        catalog().load(f"name: a\n{line}")


def test_mangled_text_is_loaded_or_refused_in_words():
    chance, pieces = random.Random(7), [*"!&*{}[]:,-?|>'\"#%\t\n \0", "!!int ", "<<: ", "? [a]", "1e999", "\ud800"]
    for _ in range(300):
        text = list(GRADER)
        for _ in range(chance.randint(1, 3)):
            text[chance.randrange(len(text))] = chance.choice(pieces)
        with suppress(UsageError):
            assert isinstance(catalog().load("".join(text)), Agent)


def test_no_keyword_of_any_draft_is_taken_for_a_misspelling():
    keywords = {key for draft in REGISTRY.values() for key in draft.contents.get("properties", ())}
    assert len(keywords) > 50
    for key in keywords | {"nullable", "propertyOrdering", "example"}:
        assert resolve({"name": "a", "output": {"enum": [1], key: None}}, {}).output


@pytest.mark.parametrize(("written", "approval"), [("approval:", True), ("approval: false", False)])
def test_only_false_lifts_a_templates_approval(written, approval):
    assert resolve(f"name: a\ntemplate: t\n{written}", {"t": {"name": "t", "approval": True}}).approval is approval
