"""What a provider turns away fails one turn, and not every turn after it."""

import pytest

from perdure import Agent, Media, Message, Reply, RunFailed, Runtime, Text
from perdure.core.messages import Native
from perdure.testing import ScriptedModel
from tests.provider import Provider, calls, fails

BROKEN = Media("image/png", "AAAA", name="a.png")


def screenshot():
    return BROKEN


def picky(body):
    if "image_url" in str(body):
        return fails(400, "Invalid image.")
    if "evil" in str(body):
        return fails(400, code="content_filter")
    return calls(screenshot={}) if body["messages"][-1]["content"] == "Look" else "Hi"


@pytest.mark.parametrize(
    ("input", "code"), [(["What is it?", BROKEN], "bad_request"), ("Look", "bad_request"), ("evil", "refused")]
)
async def test_the_next_turn_is_accepted(database, input, code):
    async with Provider(default=picky) as provider:
        agent = Agent(model=provider.model(), tools=[screenshot])
        async with Runtime([agent], database=database) as runtime:
            with pytest.raises(RunFailed) as failure:
                await (await runtime.submit(agent, input, conversation="c")).result()
            assert (await (await runtime.submit(agent, "Hello", conversation="c")).result()).output == "Hi"
    assert failure.value.code == code
    assert ("did not accept" in str(provider.requests[-1])) == (code == "bad_request")


async def test_a_retry_has_the_file_again():
    async with (
        Provider(fails(400, "No such model."), "Hi") as provider,
        Runtime([Agent(model=provider.model())], database="memory:") as runtime,
    ):
        run = await runtime.submit("agent", BROKEN)
        with pytest.raises(RunFailed):
            await run.result()
        await (await run.retry()).result()
    assert provider.requests[0] == provider.requests[1]


async def test_a_text_file_that_is_not_base64_is_only_mentioned():
    async with Provider("Hi") as provider:
        await Agent(model=provider.model()).run(Media("text/plain", "A"))
    assert "cannot read it" in str(provider.requests[0])


async def test_a_turn_that_ended_while_paused_leaves_no_open_provider_side_call():
    searching = Message("assistant", (Text("Searching."), Native({"type": "server_tool_use"})))
    model = ScriptedModel(Reply(searching, stop="paused"), "Hi")
    async with Runtime([Agent(model=model, max_rounds=0)], database="memory:") as runtime:
        with pytest.raises(RunFailed):
            await (await runtime.submit("agent", "Search", conversation="c")).result()
        await (await runtime.submit("agent", "Hello", conversation="c")).result()
    assert model.requests[1].messages[1].parts == (Text("Searching."),)
