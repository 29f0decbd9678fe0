"""Cases, and the files that hold them. A check that cannot be read is an error, never a check that is left out."""

import csv
import difflib
import io
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jsonschema
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from perdure import Result, UsageError
from perdure.core.jsontext import dumps, loads, plain
from perdure.core.yamltext import load_yaml
from perdure.engine.signature import explain

_FILE_BYTES = 100 * 2**20
_CHECKS = "contains", "not_contains", "pattern", "json_schema", "tools", "not_tools", "judge", "check"
_JSON_CELLS = "schema", "history", "metadata"
_JSON_STARTS = {"tools": ("[", "{"), "not_tools": ("[", "{"), "not_contains": ('["',)}
_OF_CHECKS = re.compile(
    r"(^|_)(must|should|not(_|$)|never|forbid|banned|avoid|require|expect|contain|(in|ex)clude|assert)"
)
_WORDS = re.compile(r"\s*[^\s,;]+(\s*[,;]\s*[^\s,;\d][^\s,;]*)+\s*")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split(text: str, separators: str) -> list[str]:
    return [item.strip() for item in re.split(f"[{separators}]", text) if item.strip()]


def _names(value: Any) -> Any:
    return [name for item in _listed(value) for name in (_split(item, "\n,;") if isinstance(item, str) else [item])]


Words = Annotated[str, Field(min_length=1), BeforeValidator(lambda value: str(value) if type(value) is int else value)]
Texts = Annotated[list[Words], BeforeValidator(_listed)]


class Case(BaseModel):
    """An input, and what must hold of its run. The fields are also the keys and columns of a file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: Any
    name: Words | None = None
    agent: str | None = None

    expected: Any = None
    match: Literal["exact", "contains", "judge"] | None = None
    """How the output is compared with `expected`."""
    contains: Texts = []
    not_contains: Texts = []
    pattern: re.Pattern[str] | None = None
    json_schema: dict[str, Any] | None = Field(None, alias="schema")
    tools: Annotated[list[str | dict[str, dict[str, Any]]], BeforeValidator(_names)] = []
    """Each is a name, or maps a name to arguments that the call must have had."""
    not_tools: Annotated[list[Words], BeforeValidator(_names)] = []
    max_cost: float | None = Field(None, ge=0)
    max_seconds: float | None = Field(None, gt=0)
    judge: Words | None = None
    """What a model is asked to confirm of the output."""
    check: Callable[[Result], Any] | None = None

    approve: bool = False
    answers: Annotated[list[Any], BeforeValidator(_listed)] = []
    history: list[Any] | None = None
    metadata: dict[str, Any] = {}
    user: Words | None = None
    tenant: Words | None = None

    @field_validator("expected")
    @classmethod
    def _as_json(cls, expected: Any) -> Any:
        return plain(expected, "expected output")

    @field_validator("json_schema", mode="before")
    @classmethod
    def _valid_schema(cls, schema: Any) -> Any:
        schema = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        try:
            if isinstance(schema, dict):
                jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(error.message) from None
        return schema

    @model_validator(mode="after")
    def _checks_something(self) -> Self:
        limited = self.max_cost is not None or self.max_seconds
        if self.expected is None and not limited and not any(getattr(self, name) for name in _CHECKS):
            raise ValueError("it checks nothing. Give it `expected`, or another check")
        if self.match and self.expected == "":
            raise ValueError("`expected` is empty")
        return self


_KEYS = [field.alias or name for name, field in Case.model_fields.items()]


def load_cases(path: str | os.PathLike[str]) -> list[Case]:
    """Read a YAML, JSON, JSONL, CSV or Python file. A Python file has a list named `cases`."""
    file = Path(path)
    if not (reader := _READERS.get(file.suffix.lower())):
        raise UsageError(f"{file} is not a kind of file that holds cases. Save it as one of {', '.join(_READERS)}.")
    if not file.is_file():
        raise UsageError(f"There is no file {str(file)!r}.")
    if file.stat().st_size > _FILE_BYTES:
        raise UsageError(f"{file} is larger than {_FILE_BYTES // 2**20} MiB. Split it.")
    try:
        cases = [to_case(given, f"{file}, {where}") for where, given in reader(file)]
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8; in Excel, choose 'CSV UTF-8'.") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise UsageError(f"{file} cannot be read: {error}") from None
    if not cases:
        raise UsageError(f"{file} has no cases.")
    return cases


def to_case(given: Any, where: str) -> Case:
    # A list that was taken for one phrase would forbid none of its items, and nothing would show it.
    if isinstance(given, Mapping) and isinstance(text := given.get("not_contains"), str) and _WORDS.fullmatch(text):
        either = f"{dumps([text])} or {dumps(_split(text, ',;'))}"
        raise UsageError(f"{where} has a `not_contains` that may be one phrase or several. Write {either}.")
    try:
        return Case.model_validate(given)
    except ValidationError as error:
        why = re.sub("(value: )?Value error, ", "", explain(error))
        raise UsageError(f"{where} is not a valid case: {why}.") from None


def read_text(file: str | os.PathLike[str]) -> str:
    return Path(file).read_text(encoding="utf-8-sig")


def _document(document: Any) -> Iterator[tuple[str, Any]]:
    """A list of cases, or one under `cases` with defaults for them all beside it."""
    defaults = dict(document) if isinstance(document, Mapping) else {"cases": document or []}
    if not isinstance(cases := defaults.pop("cases", None), list | tuple):
        raise ValueError("it must be a list of cases, or have one named `cases`.")
    for number, case in enumerate(cases, 1):
        yield f"case {number}", defaults | case if isinstance(case, dict) else case


def _python(file: Path) -> Iterator[tuple[str, Any]]:
    sys.path.insert(0, folder := str(file.parent.absolute()))
    try:
        names = runpy.run_path(str(file))
    except Exception as error:  # the boundary around a user's code
        raise ValueError(f"{type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    return _document({"cases": names.get("cases")})


def _jsonl(file: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip():
            yield f"line {number}", _json(line, f"line {number}")


def _json(text: str, where: str) -> Any:
    try:
        return loads(text)
    except ValueError as error:
        raise ValueError(f"{where} is not JSON ({error}).") from None


def _csv(file: Path) -> Iterator[tuple[str, Any]]:
    """The header is the first row with an `input` column, which also shows what separates the columns."""
    text = read_text(file)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text).readlines()
    headers = (
        (start, delimiter)
        for start, line in enumerate(lines)
        for delimiter in ",;\t|"
        if "input" in (cell.strip('" \t\n\xa0').lower() for cell in line.split(delimiter))
    )
    start, delimiter = next(headers, (0, ""))
    if not delimiter:
        raise ValueError("it needs a header row with a column named `input`.")
    rows = csv.reader(lines[start:], delimiter=delimiter, strict=True, skipinitialspace=True)
    columns = [_column(cell) for cell in next(rows)]
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise ValueError(f"two columns are named `{twice[0]}`. Keep one.")
    for number, row in enumerate(rows, start + 2):
        if any(cell.strip() for cell in row[len(columns) :]):
            raise ValueError(f"row {number} has more cells than the header. Put quotes around text with a separator.")
        cells = {name: cell.strip() for name, cell in zip(columns, row, strict=False) if name and cell.strip()}
        if cells:
            yield f"row {number}", {name: _cell(name, cell, number) for name, cell in cells.items()}


def _column(heading: str) -> str | None:
    """Other columns are people's notes, unless they look like a check, misspelt or in other words."""
    name = "_".join(heading.lower().replace("-", " ").split())
    if name in _KEYS:
        return name
    close = difflib.get_close_matches(name, _KEYS, 1, 0.8) or any(name.startswith(f"{key}_") for key in _KEYS)
    if name.startswith("#") or not (close or _OF_CHECKS.search(name)):
        return None
    keys = ", ".join(key for key in _KEYS if key != "check")
    raise ValueError(f"there is no column `{heading}`. Name it `# {heading}` to have it left out, or one of {keys}.")


def _cell(name: str, text: str, row: int) -> Any:
    if name in _JSON_CELLS or text.startswith(_JSON_STARTS.get(name, ())):
        return _json(text, f"`{name}` in row {row}")
    if name in ("contains", "not_contains", "answers") and "\n" in text:
        return _split(text, "\n")
    return text.lower() if name == "match" else text


_READERS: dict[str, Callable[[Path], Iterator[tuple[str, Any]]]] = {
    **dict.fromkeys((".yaml", ".yml"), lambda file: _document(load_yaml(read_text(file)))),
    ".json": lambda file: _document(_json(read_text(file), "it")),
    ".jsonl": _jsonl,
    ".csv": _csv,
    ".tsv": _csv,
    ".py": _python,
}
