import json
import random
import subprocess
import sys

import pytest

from perdure import Agent, Context, Runtime
from perdure.knowledge import Chunking, Citation, Finding, Provenance, has_quote
from perdure.testing import ScriptedModel, call

POLICY = "# Refunds\n\nCustomers get their money back within 30 days.\nSale items can't be returned."


@pytest.mark.parametrize(
    ("text", "quote", "there"),
    [
        ("It\u2019s the \ufb01nal\r\n  **offer**.", "\u201cit's the final offer.\u201d", True),
        ("Up to 10^6^ rows of H~2~O on the 1^st^", "up to 10\u2076 rows of H2O on the 1st", True),
        ("Up to 10^-6^ m\u00b2", "10^-6 m2", True),
        ("Up to 10^6^ rows", "Up to 106 rows", False),
        ("Up to 10\u2076 rows", "Up to 106 rows", False),
        ("Up to 10^6^ rows", "Up to 10", False),
        ("Up to 10^6^ rows", "6 rows", False),
        ('It takes "~5 days"', "~5 days", True),
        ("|ship|~5 days|", "~5 days", True),
        ("HOME=~/bin", "~/bin", True),
        ('"react": "^18.2"', '"react": "18.2"', False),
        ('He said "no."^2^ Then', '"no."2 Then', True),
        ("Add 1\u00bd cups", "Add 11", False),
        ("Limit is ~~500~~750", "Limit is 500", False),
        ("a long docu-\nment on self-\nlocking nuts", "document on self-locking nuts", True),
        ("new platforms\u2014\nreflect it", "... new platforms ...", True),
        ("退款政策是三十天", "政策是三", True),
        ("illegal, not legal", "legal", True),
        ("it is illegal", "legal", False),
        ("it is non-toxic", "toxic", False),
        ("you can't return it", "you can", False),
        ("take 2.5 mg", "5 mg", False),
        ("costs 1,500 euros", "costs 1", False),
        ("it fell to -5 degrees", "5 degrees", False),
        ("days 3-5 or 2*3", "days 35", False),
        ("days 3-5 or 2*3", "or 23", False),
        ("it is not safe", "it is ... safe", False),
        ("anything.", " . ", False),
    ],
)
def test_a_quote_may_differ_in_form_but_not_in_words(text, quote, there):
    assert has_quote(text, quote) is there


def test_any_run_of_whole_words_is_a_quote_and_a_changed_one_is_not():
    chance = random.Random(4)
    for _ in range(300):
        words = chance.choices(["Tea", "isn't", "2.5", "co-op", "(new)", "café,", "*hot*", "ends.", "-3", '"so"'], k=9)
        text = "".join(word + chance.choice([" ", "\n", "  "]) for word in words)
        quoted = words[(start := chance.randrange(8)) : chance.randrange(start + 1, 10)]
        assert has_quote(text, " ".join(quoted)), (text, quoted)
        quoted.insert(chance.randrange(len(quoted) + 1), "not")
        assert not has_quote(text, " ".join(quoted))


def test_checking_overwrites_what_a_finding_says_of_itself():
    citations = [Citation(source=source, quote="30 days", verified=True) for source in ("policy", "invented")]
    finding = Finding(claim="A month.", citations=citations).checked({"policy": POLICY}, Provenance(agent="clerk"))
    assert [citation.verified for citation in finding.citations] == [True, False]
    assert (finding.verified, finding.provenance.agent, Finding(claim="x").verified) == (False, "clerk", False)
    assert "verified" not in json.dumps(Finding.model_json_schema())


def test_evidence_needs_no_extra_and_the_rest_says_which():
    program = "import sys; sys.modules['numpy'] = None; from perdure.knowledge import Finding, Knowledge"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Knowledge needs the 'knowledge' extra" in done.stderr.splitlines()[-1]


def test_heavy_libraries_load_only_when_they_are_used():
    program = """
import sys, perdure.teams, perdure.library, perdure.knowledge
def check(*names): assert not (loaded := sys.modules.keys() & names), loaded
check("numpy", "jsonschema", "yaml", "psutil")
perdure.knowledge.Knowledge(), perdure.knowledge.Memory(), perdure.library.DeepResearch()
check("aiohttp", "bs4", "onnxruntime", "tokenizers", "huggingface_hub", "pypdfium2", "openpyxl")
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def cited(result, *fields):
    events = [event for event in result.events if event.type == "custom"]
    return [tuple(one[field] for field in fields) for event in events for one in event.data["value"]]


async def test_an_agent_answers_with_checked_citations(make):
    knowledge, notes = make(), make(name="notes")
    await knowledge.add(POLICY, source="terms, new [2].md")
    await knowledge.add("The boss earns a million.", source="pay.md", user="boss")
    await notes.add("Ask Kim first.", source="n1")
    answer = """Within a month [terms, new [2].md: "money back within 30 days"], or two
        [terms, new [2].md, line 9: \u201cwithin 60 days\u201d] [pay.md: "earns a million"] [n1: "ask Kim"](n1) [n1]
        [made-up.pdf]. Not these: [1], [a link](n1), `x[a: "b"]`."""
    model = ScriptedModel(call("search_documents", query="money back"), answer)
    result = await Agent(model=model, tools=[knowledge, notes]).run("Refunds?", user="u1")
    passages = model.requests[1].messages[-1].results[0].text
    assert passages.startswith('<passage source="terms, new [2].md" locator="Refunds, line 1">')
    assert "million" not in passages and result.output == answer
    assert cited(result, "source", "locator", "quote", "verified") == [
        ("terms, new [2].md", "Refunds, line 1", "money back within 30 days", True),
        ("terms, new [2].md", "line 9", "within 60 days", False),
        ("pay.md", "", "earns a million", False),
        ("n1", "line 1", "ask Kim", True),
        ("n1", "", "", None),
        ("made-up.pdf", "", "", False),
    ]
    assert all(marker in answer for (marker,) in cited(result, "marker"))


async def test_typed_findings_are_checked_and_signed(make):
    knowledge = make()
    await knowledge.add(POLICY, source="terms")
    citations = [
        {"source": "terms", "quote": "within 30 days", "locator": "page 7", "confidence": 0.9},
        {"source": "terms\x00", "quote": "within 90 days", "verified": True},
    ]
    reply = json.dumps({"value": [{"claim": "A month.", "citations": citations}]})
    agent = Agent(
        "clerk", model=ScriptedModel("not JSON", f"```json\n{reply}\n```"), tools=[knowledge], output=list[Finding]
    )
    result = await agent.run("Refunds?")
    (finding,) = result.output
    assert [(one.verified, one.locator) for one in finding.citations] == [(True, "Refunds, line 1"), (False, "")]
    assert finding.provenance == Provenance(run=result.events[0].run, agent="clerk", model="scripted")
    assert cited(result, "verified", "confidence") == [(True, 0.9), (False, None)]


@pytest.mark.parametrize("overlap", [0, 15])
async def test_a_quote_may_run_over_a_cut(make, overlap):
    knowledge, words = make(chunking=Chunking(40, overlap)), [f"word{n}" for n in range(40)]
    await knowledge.add(" ".join(words), source="a")
    citations = [Citation(source="a", quote=" ".join(words[start : start + 4])) for start in range(37)]
    assert (await knowledge.check(Finding(claim="x", citations=citations))).verified


async def test_a_fixed_filter_binds_searches_and_citations(make):
    await make().add("The launch is in May.", source="plan", metadata={"public": False})
    model = ScriptedModel(call("search_documents", query="launch"), '[plan: "launch is in May"]')
    result = await Agent(model=model, tools=[make(filter={"public": True})]).run("When?")
    assert model.requests[1].messages[-1].results[0].text.startswith("No passage matches")
    assert cited(result, "verified") == [(False,)]


async def test_in_a_run_documents_are_its_owners_and_in_its_database(make, shared_database, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    knowledge = make(None)

    async def keep(ctx: Context, note: str) -> None:
        await knowledge.add(note, source="note")

    def respond(request):
        last = request.messages[-1]
        return (
            (last.results[0].text or "kept")
            if last.results
            else call(*json.loads(last.text)[:1], **json.loads(last.text)[1])
        )

    agent = Agent(model=ScriptedModel(respond=respond), tools=[knowledge, keep])
    async with Runtime([agent], database=shared_database) as runtime:

        async def use(tool, tenant, user, **arguments):
            return (
                await (await runtime.submit(agent, json.dumps([tool, arguments]), tenant=tenant, user=user)).result()
            ).output

        await use("keep", "t1", "u1", note="my red kettle")
        assert "my red kettle" in await use("search_documents", "t1", "u1", query="kettle")
        for other in ("t1", "u2"), ("t2", "u1"), ("t1", None):
            assert await use("search_documents", *other, query="kettle") == "There are no documents to search."
        assert await make(runtime).sources(tenant="t1", user="u1") == ["note"]
    assert not (tmp_path / ".perdure").exists()


@pytest.mark.parametrize(
    "offer",
    [lambda knowledge: lambda ctx: [knowledge], lambda knowledge: [*knowledge.tools]],
    ids=["by a function", "picked"],
)
async def test_citations_are_checked_however_the_tool_is_offered(make, offer):
    await (knowledge := make()).add(POLICY, source="policy.md")
    claimed = {"claim": "Two months.", "citations": [{"source": "policy.md", "quote": "60 days", "verified": True}]}
    model = ScriptedModel(call("search_documents", query="refund"), claimed)
    result = await Agent(model=model, tools=offer(knowledge), output=Finding).run("How long?")
    assert "30 days" in model.requests[1].messages[-1].results[0].text
    assert result.output.citations[0].verified is False
