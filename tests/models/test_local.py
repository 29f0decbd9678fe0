"""The default local model, for real. The first run downloads it."""

import json
import socket
import subprocess
import sys
import time
from urllib.parse import urlsplit

import aiohttp
import pytest

from perdure.core.errors import UsageError
from perdure.core.messages import Message, ToolCall, ToolResult
from perdure.core.model import ModelRequest, OutputSpec, ToolSpec
from perdure.models import local, resolve
from perdure.models.local import LocalModel

pytestmark = pytest.mark.timeout(600)


def schema(**types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


FORECAST = ToolSpec("forecast", "Return the forecast for a city.", schema(city="string"))
REFUND = ToolSpec("refund", "Refund an order.", schema(order="integer"))
EMAIL = ToolSpec("send_email", "Send an email.", schema(to="string"))


def ask(model, *messages, **options):
    return model.respond(ModelRequest(model, messages, **options))


def results(message, *texts):
    pairs = zip(message.calls, texts, strict=True)
    return Message("tool", tuple(ToolResult(c.call_id, c.name, t, provider_id=c.provider_id) for c, t in pairs))


def asked(reply):
    return [(call.name, call.arguments) for call in reply.message.calls]


async def test_it_calls_two_tools_then_streams_a_free_answer(capfd):
    model, shown = resolve("local:"), []
    model.prepare()
    capfd.readouterr()
    question = Message.user("Refund order 4417 and send an email to ada@example.com.")
    first = await ask(model, question, tools=[REFUND, EMAIL])
    assert asked(first) == [("refund", {"order": 4417}), ("send_email", {"to": "ada@example.com"})]

    history = question, first.message, results(first.message, "Refunded.", "Email sent.")
    answer = await ask(model, *history, tools=[REFUND, EMAIL], on_delta=lambda _, text: shown.append(text))
    assert not answer.message.calls
    assert "4417" in answer.message.text
    assert len(shown) > 1 and "".join(shown) == answer.message.text
    assert answer.message.model == model.name == "local:HuggingFaceTB/SmolLM2-360M-Instruct"
    assert answer.usage.cost == 0 and answer.usage.output_tokens > 0
    assert capfd.readouterr() == ("", "")


async def test_typed_output_follows_a_tool_call():
    model, question = LocalModel(), Message.user("Weather in Oslo?")
    options = {"tools": [FORECAST], "output": OutputSpec("Weather", schema(city="string", celsius="integer"))}
    first = await ask(model, question, **options)
    assert asked(first) == [("forecast", {"city": "Oslo"})]
    answer = await ask(model, question, first.message, results(first.message, "Sunny, 21 C"), **options)
    assert json.loads(answer.message.text) == {"city": "Oslo", "celsius": 21}


async def test_a_model_that_repeats_a_call_is_made_to_answer():
    model, deltas = LocalModel(), []
    model._tiny = False  # keep the tools in sight, as for a larger model
    called = Message("assistant", (ToolCall("forecast", {"city": "Oslo"}),))
    history = Message.user("Weather in Oslo?"), called, results(called, "Call forecast for Oslo again.")
    reply = await ask(model, *history, tools=[FORECAST], on_delta=lambda type, _: deltas.append(type))
    assert reply.message.text and not reply.message.calls
    assert "text.reset" in deltas and reply.usage.calls == 2


async def test_a_greeting_calls_no_tool():
    reply = await ask(LocalModel(), Message.user("Hello!"), tools=[FORECAST])
    assert reply.message.text and not reply.message.calls


@pytest.mark.parametrize(("texts", "spent"), [("aaa", True), ("baaa", True), ("aa", False), ("aab", False)])
def test_polling_is_not_taken_for_a_loop(texts, spent):
    history = [Message.user("Wait for the job.")]
    for text in texts:
        called = Message("assistant", (ToolCall("status"),))
        history += [called, results(called, text)]
    assert bool(local._spent_calls(history, after=3)) == spent
    assert not local._spent_calls([*history, Message.user("Again.")], after=3)


async def test_one_keyed_server_is_shared_and_replaced_if_it_dies():
    model = LocalModel(max_tokens=1)
    await ask(model, Message.user("Hi"))
    server = LocalModel()._start()
    assert server is model._start()
    async with aiohttp.ClientSession() as http, http.post(f"{server.address}/v1/chat/completions") as reply:
        assert reply.status == 401
    server.stop()
    assert (await ask(model, Message.user("Hi"))).usage.output_tokens == 1


async def test_a_file_that_is_no_model_is_named(tmp_path):
    (path := tmp_path / "broken.gguf").write_text("not a model")
    with pytest.raises(UsageError, match=r"could not load .*broken\.gguf"):
        await ask(LocalModel(str(path)), Message.user("Hi"))


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_the_server_ends_quietly_with_its_process(ending):
    LocalModel().prepare()
    script = (
        "import os; from perdure.models.local import LocalModel\n"
        f"print(LocalModel(context_window=512)._start().address, flush=True); {ending}"
    )
    done = subprocess.run([sys.executable, "-Werror", "-c", script], capture_output=True, text=True)
    assert done.stderr == ""
    address, deadline = urlsplit(done.stdout.strip()), time.monotonic() + 10
    with pytest.raises(ConnectionError):
        while time.monotonic() < deadline:
            socket.create_connection((address.hostname, address.port)).close()
            time.sleep(0.02)
