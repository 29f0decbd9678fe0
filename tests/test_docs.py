"""The Python blocks of each page run in order, in a process of their own. A stand-in answers for named models."""

import ast
import asyncio
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]


def blocks(page):
    """Each block, with blank lines before it so that a traceback gives the line in the page."""
    text = page.read_text()
    found = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    done = subprocess.run([sys.executable, __file__, page], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def instance_of(schema, root):
    if "$ref" in schema:
        return instance_of(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return instance_of(options[0], root)
    if "enum" in schema or "const" in schema:
        return schema.get("enum", [schema.get("const")])[0]
    if schema["type"] == "object":
        return {name: instance_of(field, root) for name, field in schema.get("properties", {}).items()}
    return {"string": "text", "integer": 1, "number": 1, "boolean": True, "array": [], "null": None}[schema["type"]]


async def run_page(page):
    from perdure import models
    from perdure.testing import ScriptedModel, forbid_real_models

    def answer(request):
        return instance_of(request.output.schema, request.output.schema) if request.output else "An answer."

    def stand_in(name, real=models._named):
        model = ScriptedModel(respond=answer, name=real(name).name)
        model.price = real(name).price
        return model

    models._named, names = stand_in, {"__name__": "__main__"}
    with forbid_real_models():
        for block in blocks(page):
            code = compile(block, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if code.co_flags & inspect.CO_COROUTINE:
                await eval(code, names)
            else:
                await asyncio.to_thread(exec, code, names)  # it may call asyncio.run


if __name__ == "__main__":
    asyncio.run(run_page(Path(sys.argv[1])))
