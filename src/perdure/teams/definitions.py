"""An agent written as YAML or JSON. A definition holds only names and text, so reading one runs no code."""

import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from perdure.core.errors import LimitExceeded, UsageError
from perdure.core.jsontext import dumps, loads, plain
from perdure.core.limits import NAME_CHARS
from perdure.core.yamltext import load_yaml
from perdure.engine.signature import explain

Written = Mapping[str, Any] | str | PathLike[str]
"""A definition's fields, its YAML or JSON text, or the path of its file."""
Word = Annotated[str, Field(max_length=NAME_CHARS, pattern=r"^[^\p{C}]+$")]
MOST_CHARS = 256_000
_SHAPES = {"type", "properties", "items", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
"""A schema with none of these, such as a bare list of fields, would let any answer pass."""
_VARIABLE = re.compile(r"\$\{(\w+)\}")


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class ModelSettings(_Strict):
    """Not any setting, since those go into the provider's request and could name another model or its own tools."""

    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)


class Definition(_Strict):
    name: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")
    description: str = ""
    instructions: str = ""
    model: Word | None = None
    tools: list[Word] = Field([], max_length=200)
    output: dict[str, Any] | None = None
    """A JSON Schema."""
    capabilities: list[Word] = Field([], max_length=100)
    members: list[Word] = Field([], max_length=100)
    background: bool = False
    wake: bool = False
    max_specialists: int = Field(0, ge=0, le=20)
    settings: ModelSettings = ModelSettings()
    max_rounds: int = Field(50, ge=1, le=1_000)
    approval: bool | Literal["user"] = False
    access: Literal["operators", "users", "anyone"] = "operators"

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


def resolve(written: Written, templates: Mapping[str, Mapping[str, Any]]) -> Definition:
    """Validate a definition, after laying it over its `template` and filling in the `variables`."""
    fields = read(written)
    name, variables = fields.pop("template", None), fields.pop("variables", {})
    if name is not None:
        if not isinstance(name, str) or name not in templates:
            raise invalid(f"there is no template {name!r:.80}. The templates are: {', '.join(templates) or 'none'}")
        template = dict(templates[name])
        defaults = template.pop("variables", {})
        if fields.get("approval") is None:  # only `false` lifts a template's
            fields.pop("approval", None)
        fields = _filled(template, defaults, variables) | fields
    elif variables:
        raise invalid("`variables` fill in a template. Name one with `template`")
    delegates = fields.get("members") or fields.get("max_specialists")
    if (fields.get("background") or fields.get("wake")) and not delegates:
        raise invalid("`background` needs `members` to give tasks to")
    if isinstance(output := fields.get("output"), dict) and output and not output.keys() & _SHAPES:
        raise invalid("`output` must be a JSON Schema, as in {properties: {done: {type: boolean}}, required: [done]}")
    with suppress(AttributeError, TypeError):  # it is no schema, which is said when the agent is built
        _check_keywords(output)
    if (approval := fields.get("approval")) not in (None, True, False, "user"):
        raise invalid(f"`approval` cannot be {approval!r:.80}. Write true, false or user, without quotes")
    try:
        return Definition.model_validate({key: value for key, value in fields.items() if value is not None})
    except ValidationError as error:
        raise invalid(explain(error)) from None


def _check_keywords(schema: Any) -> None:
    """JSON Schema ignores a key that it does not know, so a misspelt keyword would check nothing."""
    if isinstance(schema, dict):
        from jsonschema import Draft202012Validator
        from referencing.jsonschema import DRAFT202012

        keywords = Draft202012Validator.VALIDATORS.keys()
        for key in schema.keys() - keywords - {"dependencies"}:
            absent = [word for word in keywords - schema.keys() if word[0] == key[:1].lower()]
            if close := get_close_matches(key[:40], absent, 1, 0.8):
                raise invalid(f"`output` has {key!r:.80}, which checks nothing. Write {close[0]!r}")
        for inner in DRAFT202012.subresources_of(schema):
            _check_keywords(inner)


def invalid(why: str) -> UsageError:
    return UsageError(f"The definition is not valid: {why.rstrip('.')}.", code="bad_definition")


def _filled(template: dict[str, Any], defaults: Any, given: Any) -> dict[str, Any]:
    if not all(isinstance(some, dict) and all(isinstance(v, str) for v in some.values()) for some in (defaults, given)):
        raise invalid("`variables` must give text for each name. Put numbers in quotes")
    texts = {key: template[key] for key in ("description", "instructions") if isinstance(template.get(key), str)}
    wanted, values = {name for text in texts.values() for name in _VARIABLE.findall(text)}, defaults | given
    if wrong := (wanted - values.keys()) or (given.keys() - wanted):
        raise invalid(
            f"variable {min(wrong)!r} is missing or unknown. The template has: {', '.join(sorted(wanted)) or 'none'}"
        )
    return template | {key: _VARIABLE.sub(lambda found: values[found[1]], text) for key, text in texts.items()}


def read(written: Written) -> dict[str, Any]:
    """The fields of a definition or a template, not yet validated."""
    if isinstance(written, PathLike):
        try:
            with Path(written).open(encoding="utf-8-sig") as file:
                return read(file.read(MOST_CHARS + 1))
        except UnicodeDecodeError:
            raise invalid(f"{written} is not UTF-8 text. Save it as UTF-8") from None
        except OSError as error:
            raise UsageError(f"{written} cannot be read: {error.strerror}.") from None
    fields = written if isinstance(written, str) else plain(written, "definition")
    if len(fields if isinstance(fields, str) else dumps(fields)) > MOST_CHARS:
        raise LimitExceeded(f"A definition may have {MOST_CHARS:,} characters. Move long text into a knowledge base.")
    if isinstance(fields, str):
        fields = plain(_parse(fields.removeprefix("\ufeff")), "definition")
    if not isinstance(fields, dict):
        raise invalid("it must have fields, such as `name: helper`. To read a file, give a pathlib.Path")
    return fields


def _parse(text: str) -> Any:
    like_json = text.lstrip().startswith("{")  # YAML would refuse JSON's tabs
    try:
        return loads(text) if like_json else load_yaml(text, aliases=False)
    except ValueError as error:
        raise invalid(f"it begins like JSON, but {error}" if like_json else str(error)) from None
