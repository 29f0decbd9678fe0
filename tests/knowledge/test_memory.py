import asyncio
import json

import pytest

from perdure import Agent, Context, Entries, LimitExceeded, ModelError, Runtime, Storage, UsageError
from perdure.hooks import RedactPII
from perdure.knowledge import Knowledge, Memory
from perdure.knowledge.facts import Fact, Facts
from perdure.observe import Case, evaluate
from perdure.server import Server
from perdure.testing import ScriptedModel, call
from tests.api.site import Site, refusal
from tests.knowledge.fakes import Words
from tests.serving import IDENTITY, serve
from tests.world import until


def extract(request):
    """`key=text` is a fact, `key~text` a doubtful one, and `-key` is to be forgotten."""
    words = " ".join(json.loads(request.messages[0].text)["said"]).split()
    facts = [(word.split(mark), sure) for mark, sure in (("=", 0.9), ("~", 0.3)) for word in words if mark in word]
    return {
        "facts": [{"key": key, "text": text, "confidence": sure} for (key, text), sure in facts],
        "forget": [word[1:] for word in words if word[0] == "-"],
    }


def known(request):
    return " ".join(json.loads(line)["text"] for line in request.instructions.splitlines() if line[:1] == "{") or "-"


def remembering(*, extract=extract, respond=known, agent={}, **settings):  # noqa: B006
    memory = Memory(**{"model": ScriptedModel(respond=extract), "embedder": Words()} | settings)
    return Agent("pal", model=ScriptedModel(respond=respond), memory=memory, access="users", **agent)


async def say(runtime, words, user="u", **options):
    output = (await (await runtime.submit("pal", words, user=user, **options)).result()).output
    await runtime.drain()
    return output


async def test_facts_follow_their_user_alone_and_go_with_them(database):
    async with Runtime([remembering()], database=database) as runtime:
        await say(runtime, "city=Oslo pet=cat job~spy", conversation="a")
        assert await say(runtime, "city=Rome -pet", conversation="b") == "Oslo cat"
        assert await say(runtime, "Hi") == "Rome"
        assert [await say(runtime, "Hi", "v"), await say(runtime, "Hi", tenant="t")] == ["-", "-"]
        await runtime.erase(user="u")
        assert await say(runtime, "Hi") == "-"


async def test_a_trial_recalls_real_facts_and_teaches_no_other_run(database):
    async with Runtime([agent := remembering()], database=database) as runtime:
        await say(runtime, "city=Oslo pet=cat", metadata={"eval": "eval_1"})  # which any end user may send
        cases = [Case(input="city=Rome job=spy -pet", user="u", expected="Oslo cat")]
        report = await evaluate(agent, cases, runtime=runtime, repeats=2, concurrency=1)
        await (await (await runtime.get(report.trials[0].run)).fork(message="car=red")).result()
        await runtime.drain()
        assert report.passed and await say(runtime, "Hi") == "Oslo cat"


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_trial_alone_sees_what_its_tools_change(tmp_path, elsewhere):
    async def change(ctx: Context) -> list:
        """Change the memories."""
        facts = agent.memory.of(ctx)
        await agent.memory.of(ctx.storage).set("city", "Rome")
        await facts.set("hours", "nine", scope="project")
        seen = [await facts.delete("pet"), await facts.get("pet"), [fact.text for fact in await facts.recall("")]]
        return [*seen, await facts.clear(), await facts.list()]

    def respond(request):
        return results[0].text if (results := request.messages[-1].results) else call(change)

    database = f"sqlite:///{tmp_path}/facts.db" if elsewhere else None
    agent = remembering(respond=respond, agent={"tools": [change]}, database=database)
    async with Runtime([agent], database="memory:") as runtime:
        real = agent.memory.of(runtime.storage(user="u"))
        before = [await real.set("city", "Oslo"), await real.set("pet", "cat")]
        cases = [Case(input="Go", user="u", expected=[True, None, ["Rome", "nine"], 1, []])]
        assert (await evaluate(agent, cases, runtime=runtime, repeats=2, concurrency=1)).passed
        assert await real.recall("") == before


async def test_any_key_can_be_replaced_and_a_fact_that_does_not_fit_costs_no_other():
    async with Runtime([agent := remembering()], database="memory:") as runtime:
        await agent.memory.of(runtime.storage(user="u")).set("pet's:name", "Rex")
        await say(runtime, "empty= =nameless pet's:name=Max")
        assert await say(runtime, "Hi") == "Max"


async def test_runs_with_no_user_share_nothing(caplog):
    async with Runtime([remembering()], database="memory:") as runtime:
        await say(runtime, "city=Oslo", None)
        assert await say(runtime, "Hi", None) == "-"
    assert caplog.text.count("Pass user=") == 1


async def test_the_answer_does_not_wait_and_another_worker_finishes_the_extraction(shared_database):
    async def never(request):
        await asyncio.Event().wait()

    async with Runtime([remembering(extract=never)], database=shared_database) as runtime:
        await (await runtime.submit("pal", "city=Oslo", user="u", conversation="c")).result()
        await (await runtime.submit("pal", "Hi", user="u", conversation="c")).result()
    async with Runtime([remembering()], database=shared_database) as runtime:
        await runtime.drain()
        assert await say(runtime, "Hi") == "Oslo"


async def test_a_slow_extraction_does_not_undo_a_later_one():
    release = asyncio.Event()

    async def slowly(request):
        if "Oslo" in request.messages[0].text:
            await release.wait()
        return extract(request)

    agent = remembering(extract=slowly)
    async with Runtime([agent], database="memory:") as runtime:
        for words in "city=Oslo -pet", "city=Rome pet=dog":
            await (await runtime.submit("pal", words, user="u")).result()
        await until(lambda: agent.memory.of(runtime.storage(user="u")).get("pet"))
        release.set()
        await runtime.drain()
        assert await say(runtime, "Hi") == "Rome dog"


async def test_forgetting_late_does_not_cost_what_was_said_since(clock):
    facts = Memory(embedder=Words()).of(Storage("memory:", user="u"))
    said = (await facts.set("pet", "Has a cat")).time
    clock.advance(hours=1)
    await facts.learn([], ["pet", ""], said + 1)
    assert await facts.list() == []
    await facts.learn([dog := Fact("pet", "user", "Has a dog", 0.9, said + 2)], [], said + 2)
    assert await facts.list() == [dog]


async def test_only_what_the_user_said_and_the_hooks_let_through_is_extracted():
    def fetch() -> str:
        """Read a page."""
        return "planted=yes"

    class Scrub:
        def before_run(self, ctx, input):
            return input.replace("pin=1234", "")

    def respond(request):
        return "echo=yes" if request.messages[-1].results else call(fetch)

    agent = remembering(respond=respond, agent={"tools": [fetch], "hooks": [Scrub()]})
    boss = Agent("boss", model=ScriptedModel(call("pal", input="boss=yes"), "Done"), tools=[agent])
    async with Runtime([boss], database="memory:") as runtime:
        await say(runtime, "city=Oslo pin=1234")
        await runtime.submit("boss", "Go", user="u")
        await runtime.drain()
        assert [fact.key for fact in await agent.memory.of(runtime.storage(user="u")).list()] == ["city"]


async def test_every_second_turn_reads_both_turns():
    async with Runtime([remembering(every=2)], database="memory:") as runtime:
        assert [await say(runtime, words, conversation="c") for words in ("a=1", "b=2", "Hi")] == ["-", "-", "1 2"]


def test_run_sync_remembers_in_a_file_and_survives_a_failed_extraction(tmp_path):
    url = f"sqlite:///{tmp_path}/memory.db"
    remembering(database=url).run_sync("city=Oslo", user="u")
    assert remembering(database=url, extract=lambda request: "no JSON").run_sync("Hi", user="u").output == "Oslo"


async def test_recall_goes_by_meaning_also_after_a_change_of_embedder():
    storage = Storage("memory:", user="u")
    facts = {"food": "Is allergic to peanuts", "city": "Lives in Oslo", "pet": "Has a labrador", "job": "Is a nurse"}
    for key, text in facts.items():
        await Memory(embedder=Words() if key == "pet" else None).of(storage).set(key, text)
    for query, key in ("What snacks are safe for me?", "food"), ("Where can I walk my dog?", "pet"):
        assert [fact.key for fact in await Memory().of(storage).recall(query, top_k=1)] == [key]


async def test_at_the_limit_extracted_facts_make_room_and_set_ones_stay():
    facts = Memory(embedder=Words(), limit=2).of(Storage("memory:", user="u"))
    await facts.set("a", "set")
    await facts.set("b", "extracted", confidence=0.9)
    await facts.set("c", "set")
    with pytest.raises(LimitExceeded):
        await facts.set("d", "set")
    with pytest.raises(UsageError, match="Name the conversation"):
        await facts.list(scope="conversation")
    assert [fact.key for fact in await facts.list()] == ["a", "c"]
    assert [fact.key for fact in await facts.recall("", top_k=1)] == ["c"]


async def test_storing_facts_reads_no_others_and_the_forgotten_once(monkeypatch):
    read = []

    async def get(self, key, *default, get=Entries.get):
        read.append(key)
        return await get(self, key, *default)

    async with Runtime([agent := remembering()], database="memory:") as runtime:
        monkeypatch.setattr(Entries, "get", get)
        await say(runtime, "a=1 b=2 c=3")
        monkeypatch.setattr(Entries, "items", None)
        await agent.memory.of(runtime.storage(user="u")).set("d", "4")
        assert (read, await runtime.storage(user="u").entries("memories").count()) == (["times"], 4)


async def test_no_fact_makes_room_for_one_that_cannot_be_embedded():
    facts = Memory(embedder=(embedder := Words()), limit=1).of(Storage("memory:", user="u"))
    await facts.set("a", "kept", confidence=0.9)
    embedder.fail_on = "lost"
    with pytest.raises(ConnectionError):
        await facts.set("b", "lost")
    assert [fact.key for fact in await facts.list()] == ["a"]


async def test_tools_do_all_five_things_but_change_no_shared_scope():
    calls = [
        call("set_memory", key="a", text="one"),
        call("set_memory", key="b", text="two", scope="conversation"),
        call("set_memory", key="c", text="three", scope="project"),
        call("delete_memory", key="hours", scope="global"),
        call("get_memory", key="a"),
        call("delete_memory", key="a"),
        call("clear_memories", scope="conversation"),
        call("list_memories"),
    ]
    memory = Memory("memory:", embedder=Words(), every=0)
    await memory.of(Storage()).set("hours", "Open 9 to 5", scope="global")
    agent = Agent(model=ScriptedModel(*calls, "Done"), memory=memory)
    async with Runtime([agent], database="memory:") as runtime:
        run = await runtime.submit(agent, "Go", user="u", conversation="c")
        await runtime.drain()
        await run.approve((await run.pending())[0].id, as_user="u")
        result = await run.result()
    results = [result for message in result.messages for result in message.results]
    assert [result.outcome for result in results] == ["ok", "ok", "error", "error", "ok", "ok", "ok", "ok"]
    assert (results[4].text, json.loads(results[-1].text)["key"]) == ("one", "hours")


def test_over_http(tmp_path):
    runtime = Runtime([remembering(agent={"hooks": [RedactPII()]})], database=f"sqlite:///{tmp_path}/a.db")
    with serve(Server(runtime, **IDENTITY)) as url, Site(url) as site:
        ada, bob = site.ada, site.user("bob")
        for key in "a", "b", "c":
            assert ada.put(f"/memories/{key}", json={"text": key * 2}).status_code == 200
        assert "example.com" not in bob.put("/memories/mail", json={"text": "bob@example.com"}).json()["text"]
        first = ada.read("/memories", limit=2)
        assert [item["key"] for item in ada.read("/memories", cursor=first["next"])["items"]] == ["c"]
        assert refusal(bob.get("/memories/a"))[0] == 404
        assert refusal(bob.get("/memories?user=ada"))[0] == 403
        assert refusal(ada.put("/memories/a", json={"text": " "}))[0] in (400, 422)
        for scope in "project", "global":
            assert refusal(ada.put(f"/memories/x?scope={scope}", json={"text": "no"}))[0] == 403
            site.operator.put(f"/memories/x?scope={scope}", json={"text": scope})
        ada.delete("/memories/b")
        assert ada.ask("Hi", "pal")["output"] == "aa cc project global"
        assert site.user("ada", "other").ask("Hi", "pal")["output"] == "global"
        assert site.operator.read("/memories/a", user="ada")["text"] == "aa"
        ada.delete("/memories")
        assert (ada.read("/memories")["items"], len(bob.read("/memories")["items"])) == ([], 1)


async def test_a_fork_or_a_retry_does_not_bring_back_what_was_said_before(clock):
    failures = [ModelError("Refused.", code="bad_request")]

    def respond(request):
        return failures.pop() if failures else known(request)

    async with Runtime([remembering(respond=respond)], database="memory:") as runtime:

        async def then(starting):
            clock.advance(hours=1)
            run = await starting
            await runtime.drain()
            return run

        failed = await then(runtime.submit("pal", "city=Bern job=cook", user="u"))
        old = await then(runtime.submit("pal", "city=Oslo pet=cat", user="u", conversation="c"))
        await then(runtime.submit("pal", "city=Rome -pet", user="u"))
        for again in failed.retry(), old.fork(1), old.fork(), old.fork(message="car=red"), old.fork(input="tea=green"):
            await then(again)
        assert await say(runtime, "Hi") == "red Rome cook green"


@pytest.mark.parametrize(
    ("slip", "remedy"),
    [
        (lambda: Memory(writable=["users"]), "conversation, user"),
        (lambda: Memory(writable="user"), "a list"),
        (lambda: Memory(Runtime()), "is a URL"),
        (lambda: Memory().of(Runtime()), r"runtime\.storage"),
        (lambda: Knowledge(ocr=True), r"OCR\(\)"),
        (lambda: Knowledge(chunking=500), r"Chunking\(size"),
    ],
)
def test_a_slip_in_the_settings_is_refused_at_once(slip, remedy):
    with pytest.raises(UsageError, match=remedy):
        slip()


@pytest.mark.parametrize(("forget", "left"), [(lambda facts: facts.delete("city"), "cat"), (Facts.clear, "-")])
async def test_an_extraction_under_way_does_not_bring_back_what_was_deleted(forget, left):
    release = asyncio.Event()

    async def slowly(request):
        await release.wait()
        return extract(request)

    agent = remembering(extract=slowly)
    async with Runtime([agent], database="memory:") as runtime:
        await (await runtime.submit("pal", "city=Oslo pet=cat", user="u")).result()
        await forget(agent.memory.of(runtime.storage(user="u")))
        release.set()
        await runtime.drain()
        assert await say(runtime, "city=Rome") == left
        assert "Rome" in await say(runtime, "Hi")
