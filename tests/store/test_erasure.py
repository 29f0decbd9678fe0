"""Erasing and pruning take all that they should and nothing that a live run rests on."""

import asyncio
from datetime import timedelta

import pytest

from perdure import Agent, Conflict, Context, Media, NotFound, Runtime, UsageError, workflow
from perdure.testing import ScriptedModel, call
from tests.world import Gate, children, collect, output, reaches, rounds, said

parrot = Agent("parrot", model=ScriptedModel(respond=lambda request: "|".join(said(request))))


@workflow
async def waits(ctx: Context) -> str:
    return await ctx.receive(timeout=timedelta(days=365))


@workflow
async def spawns(ctx: Context) -> str:
    return (await ctx.spawn(waits)).id


@workflow
async def delegates(ctx: Context, text: str) -> str:
    return await ctx.call(parrot, text)


@pytest.fixture
async def runtime(database, clock):
    async with Runtime([parrot, waits, spawns, delegates], database=database) as runtime:
        yield runtime


async def finished(runtime, program, input=None, **options):
    run = await runtime.submit(program, input, **options)
    await output(run)
    return run


async def exist(runtime, *runs):
    found = await asyncio.gather(*(runtime.get(run.id) for run in runs), return_exceptions=True)
    return [not isinstance(run, NotFound) for run in found]


async def test_erasing_a_conversation_takes_its_children_and_keys_and_leaves_the_bill(runtime):
    mine = await finished(runtime, delegates, "secret", user="a", conversation="c", idempotency_key="k")
    (child,) = await children(runtime, mine)
    other_conversation = await finished(runtime, parrot, "hi", user="a", conversation="d")
    other_user = await finished(runtime, parrot, "hi", user="b", conversation="c")
    bill = await runtime.usage(user="a")

    assert await runtime.erase(user="a", conversation="c") == 2
    assert await exist(runtime, mine, child, other_conversation, other_user) == [False, False, True, True]
    assert await runtime.usage(user="a") == bill
    assert await output(await runtime.submit(parrot, "new", user="a", conversation="c", idempotency_key="k")) == "new"


async def test_erasing_a_conversation_takes_the_uploads_that_it_was_given(runtime, clock):
    async def upload(user, content):
        return user, await runtime.storage(user=user).add_file(content, name="a.txt", media_type="text/plain")

    def attached(content):
        return ["Read this.", Media.from_bytes(content, "text/plain", "a.txt")]

    files = [await upload(*each) for each in (("a", b"first"), ("a", b"sent"), ("a", b"unused"), ("b", b"first"))]
    await finished(runtime, parrot, attached(b"first"), user="a", conversation="c")
    await (await runtime.submit(waits, user="a", conversation="c", delay=60)).send(attached(b"sent"))
    clock.advance(1)
    files.append(await upload("a", b"first"))  # again, for a message that is yet to come

    await runtime.erase(user="a", conversation="c")
    found = await asyncio.gather(*(runtime.storage(user=user).file(id) for user, id in files), return_exceptions=True)
    assert [isinstance(file, NotFound) for file in found] == [True, True, False, False, False]


@pytest.mark.parametrize("sharer", ["conversation", "fork", "origin"])
async def test_an_upload_goes_with_the_last_conversation_that_has_it(runtime, sharer):
    id = await (storage := runtime.storage(user="a")).add_file(b"shared", name="a.txt", media_type="text/plain")
    attached = ["Read this.", Media.from_bytes(b"shared", "text/plain", "a.txt")]
    first = await finished(runtime, parrot, attached, user="a", conversation="c")
    if sharer == "conversation":
        second = await finished(runtime, parrot, attached, user="a", conversation="d")
    else:
        await output(second := await first.fork(message="again"))
    renamed = [Media.from_bytes(b"shared", "text/plain", "b.txt")]
    await finished(runtime, parrot, renamed, user="a", conversation="another file")
    await finished(runtime, parrot, attached, user="b", conversation="another user")

    gone, last = (second, first) if sharer == "origin" else (first, second)
    await runtime.erase(user="a", conversation=gone.conversation)
    assert await storage.file(id)
    await runtime.erase(user="a", conversation=last.conversation)
    with pytest.raises(NotFound):
        await storage.file(id)


async def test_an_upload_is_not_kept_by_a_conversation_that_had_the_same_file_before_it(runtime, clock):
    attached = [Media.from_bytes(b"twice", "text/plain", "a.txt")]
    await finished(runtime, parrot, attached, user="a", conversation="c")
    clock.advance(1)
    id = await (storage := runtime.storage(user="a")).add_file(b"twice", name="a.txt", media_type="text/plain")
    await finished(runtime, parrot, attached, user="a", conversation="d")
    await runtime.erase(user="a", conversation="d")
    with pytest.raises(NotFound):
        await storage.file(id)


async def test_an_upload_goes_with_a_conversation_whose_content_was_dropped(runtime, clock):
    await reaches(await runtime.submit(waits, user="a"), "waiting")  # it may have stored the file, so that stays
    id = await (storage := runtime.storage(user="a")).add_file(b"private")
    await finished(runtime, parrot, "A masked copy", user="a", conversation="c", uploads=[id])
    clock.advance(days=2)
    assert await runtime.drop_content() == 1
    await runtime.erase(user="a", conversation="c")
    with pytest.raises(NotFound):
        await storage.file(id)


async def test_a_file_with_a_nul_does_not_keep_its_conversation_from_being_erased(runtime):
    await runtime.storage(user="a").add_file(b"any")
    files = [Media("image/png", "AA==", name="a\x00"), Media("image/png", "\x00", name="a")]
    await finished(runtime, parrot, files, user="a", conversation="c")
    assert await runtime.erase(user="a", conversation="c") == 1


async def test_a_forks_key_stands_for_what_was_asked_and_not_for_how_far_the_origin_had_got(runtime):
    origin = await runtime.submit(waits)
    await reaches(origin, "waiting")
    fork = await origin.fork(message="one", idempotency_key="k")
    await origin.send("more")
    await output(origin)
    assert (await origin.fork(message="one", idempotency_key="k")).id == fork.id
    with pytest.raises(Conflict):
        await origin.fork(message="two", idempotency_key="k")


async def test_erasing_a_user_takes_their_name_off_the_bill_and_spares_their_namesake(runtime):
    runs = [await finished(runtime, parrot, "hi", user="a", tenant="t", conversation=c) for c in ("c", None)]
    await output(fork := await runs[0].fork(message="again"))
    namesake = await finished(runtime, parrot, "hi", user="a", tenant="u")
    bill = await runtime.usage(tenant="t")

    assert await runtime.erase(user="a", tenant="t") == 3
    assert await exist(runtime, *runs, fork, namesake) == [False, False, False, True]
    assert await runtime.usage(tenant="t") == bill
    assert (await runtime.usage(tenant="t", user="a")).calls == 0
    with pytest.raises(UsageError):
        await runtime.erase(tenant="u")


async def test_a_fork_inherits_nothing_from_a_new_conversation_with_an_erased_id(runtime):
    await finished(runtime, parrot, "old", conversation="c")
    await output(fork := await (await finished(runtime, parrot, "kept", conversation="c")).fork())
    await runtime.erase(conversation="c")
    await finished(runtime, parrot, "unrelated", conversation="c")
    assert await output(await runtime.submit(parrot, "next", conversation=fork.conversation)) == "kept|next"


async def test_erasing_a_running_run_stops_it_and_its_readers_and_frees_its_slot(database):
    gate = Gate()
    agent = Agent(model=rounds(call("through")), tools=[gate.through])
    async with Runtime([agent, parrot], database=database, concurrency=1) as runtime:
        run = await runtime.submit(agent, "Go.", user="a", conversation="c")
        reader = asyncio.create_task(collect(run.events()))
        await gate.reached()
        assert await runtime.erase(user="a") == 1
        with pytest.raises(NotFound):
            await reader
        gate.open()
        assert await output(await runtime.submit(parrot, "new", user="a", conversation="c")) == "new"
        assert (await runtime.usage()).calls == 2
    assert len(agent.model.requests) == 1


async def test_pruning_takes_whole_conversations_and_families_and_leaves_the_bill(runtime, clock):
    idle = await finished(runtime, parrot, "one", conversation="idle")
    family = await finished(runtime, delegates, "one")
    alive = await finished(runtime, parrot, "one", conversation="alive")
    clock.advance(days=10)
    recent = await finished(runtime, parrot, "two", conversation="alive")
    bill = await runtime.usage()

    assert await runtime.prune(timedelta(days=7)) == 3
    assert await exist(runtime, idle, family, alive, recent) == [False, False, True, True]
    assert await runtime.usage() == bill
    assert await output(await runtime.submit(parrot, "three", conversation="alive")) == "one|two|three"


@pytest.mark.parametrize("conversation", [None, "c"])
async def test_pruning_spares_a_family_while_any_of_it_is_unfinished(runtime, clock, conversation):
    parent = await finished(runtime, spawns, conversation=conversation)
    (child,) = await children(runtime, parent)
    await reaches(child, "waiting")
    clock.advance(days=10)
    assert await runtime.prune(timedelta(days=7)) == 0
    await child.send("done")
    await output(child)
    clock.advance(days=10)
    assert await runtime.prune(timedelta(days=7)) == 2


async def test_pruning_spares_what_a_fork_rests_on(runtime, clock):
    await finished(runtime, parrot, "one", conversation="c")
    second = await finished(runtime, parrot, "two", conversation="c")
    clock.advance(days=10)
    await output(fork := await second.fork())
    assert await runtime.prune(timedelta(days=7)) == 0
    assert await output(await runtime.submit(parrot, "three", conversation=fork.conversation)) == "one|two|three"
    clock.advance(days=10)
    assert await runtime.prune(timedelta(days=7)) == 4


async def test_a_fork_can_be_read_with_its_children_after_its_origin_is_pruned(runtime, clock):
    origin = await finished(runtime, delegates, "one")
    clock.advance(days=10)
    await output(fork := await origin.fork())
    assert await runtime.prune(timedelta(days=7)) == 2
    assert (await collect(fork.events(children=True)))[-1].data["output"] == "one"


async def test_pruning_goes_on_past_one_batch(runtime, clock):
    await asyncio.gather(
        *(finished(runtime, parrot, "hi", conversation=f"c{n}" if n % 2 else None) for n in range(450))
    )
    clock.advance(days=10)
    assert await runtime.prune(timedelta(days=7)) == 450
    assert await runtime.runs() == []
