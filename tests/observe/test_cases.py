import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import UsageError
from perdure.observe import load_cases

PAIRS = [("Capital of Norway, please?", "Oslo"), ('Say "hi"; twice\nthanks', "007"), ("Blåbær?", "no")]
CSV = 'input,expected\n"Capital of Norway, please?",Oslo\n"Say ""hi""; twice\nthanks",007\nBlåbær?,no\n'
SEMICOLONS = 'input;expected\nCapital of Norway, please?;Oslo\n"Say ""hi""; twice\nthanks";007\nBlåbær?;no\n'
YAML = """
- {input: "Capital of Norway, please?", expected: Oslo}
- input: |-
    Say "hi"; twice
    thanks
  expected: 007
- {input: "Blåbær?", expected: no}
"""
JSONL = """{"input": "Capital of Norway, please?", "expected": "Oslo"}

{"input": "Say \\"hi\\"; twice\\nthanks", "expected": "007"}
{"input": "Blåbær?", "expected": "no"}
"""
PYTHON = f"from perdure.observe import Case\ncases = [Case(input=i, expected=e) for i, e in {PAIRS!r}]"


@pytest.fixture
def load(tmp_path):
    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_cases(tmp_path / name)

    return load


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("A.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", "sep=;\n" + SEMICOLONS),
        ("a.csv", "Cases for May, with input from sales,\n,\n" + CSV.replace("input,expected", '" Input ", Expected')),
        (
            "a.csv",
            CSV.replace("expected", "expected,Notes,,ID,Owner,# Must fix").replace("Oslo", "Oslo,easy,") + ",,,\n\n",
        ),
        ("a.tsv", SEMICOLONS.replace(";e", "\te").replace("?;", "?\t").replace(";007", "\t007")),
        ("a.yaml", YAML),
        ("a.yml", "\ufeff" + YAML.replace("\n", "\r\n")),
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n")),
        ("a.py", PYTHON),
    ],
)
def test_every_kind_of_file_gives_the_same_cases(load, name, content):
    assert [(case.input, case.expected) for case in load(name, content)] == PAIRS


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(*[st.text('ab ,;\t"\né', min_size=1).map(str.strip).filter(bool)] * 2), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
)
def test_whatever_a_spreadsheet_writes_comes_back(tmp_path_factory, pairs, delimiter):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("expected", "input"), *pairs])
    (file := tmp_path_factory.getbasetemp() / "any.csv").write_bytes(text.getvalue().encode("utf-8-sig"))
    assert [(case.expected, case.input) for case in load_cases(file)] == pairs


def test_cells_hold_lists_numbers_and_json(load):
    (case,) = load(
        "a.csv",
        'input,Contains,tools,Max cost,approve,schema\nHi,"a, b\nc","lookup, refund",0.5,TRUE,"{""type"": ""object""}"',
    )
    assert (case.contains, case.tools, case.max_cost, case.approve) == (["a, b", "c"], ["lookup", "refund"], 0.5, True)
    assert case.json_schema == {"type": "object"}


def test_a_list_is_the_same_however_it_is_written(load):
    cells = 'input,tools,not_tools,not_contains\na,"b, c",d;e,"f, g\nh"\na,"b\nc","[""d"", ""e""]","[""f, g"", ""h""]"'
    listed = "not_contains: ['f, g', h]\ncases:\n- {input: a, tools: 'b, c', not_tools: ['d, e']}"
    for case in *load("a.csv", cells), *load("a.yaml", listed):
        assert (case.tools, case.not_tools, case.not_contains) == (["b", "c"], ["d", "e"], ["f, g", "h"])


@pytest.mark.parametrize("phrase", ["Sorry, I cannot", "1,000", "4, 5"])
def test_a_forbidden_phrase_may_hold_a_comma(load, phrase):
    assert load("a.csv", f'input,not_contains\na,"{phrase}"')[0].not_contains == [phrase]


def test_keys_beside_the_cases_are_their_defaults(load):
    first, second = load("a.yaml", "max_seconds: 5\ncases:\n- {input: a}\n- {input: {n: 1.5}, max_seconds: 9}")
    assert (first.max_seconds, second.max_seconds, second.input) == (5, 9, {"n": 1.5})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", CSV.encode("cp1252"), "CSV UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "CSV UTF-8"),
        ("a.csv", "question,answer\na,b", "named `input`"),
        ("a.csv", "input,expected\n", "no cases"),
        ("a.csv", "input,expected\na,b\nc,", "row 3 .* checks nothing"),
        ("a.csv", "input,expected\n,b", "row 2 .* input"),
        ("a.csv", "input,expected\nHello, you,Hi", "row 2 has more cells"),
        ("a.csv", 'input,expected\n"Hello,Hi\nb,c', "unexpected end"),
        ("a.csv", "input,expected,contians\na,b,c", "no column `contians`.* contains"),
        ("a.csv", "input,expected output\na,b", "no column `expected output`.* expected"),
        ("a.csv", "input,contains,must_not_contain\na,b,c", "Name it `# must_not_contain` .* not_contains"),
        ("a.csv", "input,contains,Forbidden\na,b,c", "no column `Forbidden`"),
        ("a.csv", 'input,not_contains\na,"b, c"', r'row 2 .* Write \["b, c"\] or \["b","c"\]'),
        ("a.yaml", "- input: a\n  not_contains: b; c", "one phrase or several"),
        ("a.csv", "input,expected,Expected\na,b,c", "two columns"),
        ("a.csv", "input;max_cost\na;0,5", "row 2 .* max_cost"),
        ("a.yaml", "- input: a\n  contains: b\n  contains: c", "line 3: 'contains' is given twice"),
        ("a.yaml", "- {input: a, expected: b, tool: c}", "case 1 .* tool"),
        ("a.yaml", "- {input: a, pattern: '('}", "pattern"),
        ("a.yaml", "- {input: a, schema: {type: thing}}", "schema"),
        ("a.yaml", "- input: [a\n", "line 1"),
        ("a.yaml", "- !!python/object/apply:os.getcwd []", "tags are not"),
        ("a.yaml", "[" * 100_000, "cannot be read"),
        ("a.yaml", "", "no cases"),
        ("a.jsonl", '{"input": "a", "expected": "b"}\n{"input"', "line 2 is not JSON"),
        ("a.py", "cases = 1 / 0", "ZeroDivisionError"),
        ("a.xlsx", "PK", "Save it as"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_its_cause(load, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        load(name, content)
