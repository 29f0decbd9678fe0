"""The official MCP client, against `/mcp` and `perdure mcp`."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager

import httpx
import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import ElicitResult

from perdure import Runtime
from perdure.api import Quota
from perdure.api.protocols import mcp_tools
from perdure.server import Server
from tests.protocols import test_mcp_app
from tests.protocols.test_mcp_app import MARKER, PROGRAMS
from tests.serving import IDENTITY, KEY, bearer, serve, token, until

MODERN = "2026-07-28"
META = {"io.modelcontextprotocol/protocolVersion": MODERN, "io.modelcontextprotocol/clientCapabilities": {}}
NAP_HEADERS = {"mcp-protocol-version": MODERN, "mcp-method": "tools/call", "mcp-name": "nap"}
COMMAND = [sys.executable, "-m", "perdure", "mcp", test_mcp_app.__file__]
both_eras = pytest.mark.parametrize("mode", ["auto", "legacy"])


def server(database="memory:", **quota):
    limits = {"messages_per_minute": None, "executing_runs": None} | quota
    return Server(Runtime(PROGRAMS, database=database), quota=Quota(**limits), **IDENTITY)


@pytest.fixture(scope="module")
def url():
    with serve(server()) as url:
        yield url


@pytest.fixture(scope="module")
def operator(url):
    with httpx.Client(base_url=url, headers=bearer(), timeout=30) as client:
        yield client


@asynccontextmanager
async def connect(url, mode="auto", secret=None, **options):
    async with httpx2.AsyncClient(headers=bearer(secret or token("ada")), timeout=60) as http:
        transport = streamable_http_client(f"{url}/mcp", http_client=http)
        async with Client(transport, mode=mode, **options) as client:
            yield client


class Person:
    def __init__(self, action, **content):
        self.reply, self.asked = ElicitResult(action=action, content=content or None), []

    async def __call__(self, context, params):
        self.asked.append(params)
        return self.reply


def text(result):
    return "\n".join(block.text for block in result.content)


def rpc(method, id=1, **params):
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


async def interrupt(client):
    """Give up on a call once its run has begun, and return the run's id."""
    begun = asyncio.Queue()
    task = asyncio.create_task(
        client.call_tool("nap", {"seconds": 3600}, progress_callback=lambda _, __, message: begun.put(message))
    )
    run = await begun.get()
    task.cancel()
    await asyncio.wait([task])
    return run


async def ending(client, run):
    return (await client.call_tool("perdure_wait", {"run": run})).structured_content


@both_eras
async def test_tools_are_listed_by_access_with_their_schemas(url, mode):
    async with connect(url, mode) as client, connect(url, mode, KEY) as admin:
        assert client.protocol_version == {"auto": MODERN, "legacy": "2025-11-25"}[mode]
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert {tool.name for tool in (await admin.list_tools()).tools} - tools.keys() == {"postman"}
        for name in "postman", "missing":
            with pytest.raises(MCPError, match=f"There is no tool '{name}' that you may call"):
                await client.call_tool(name, {"input": "Hi"})
    assert tools["add"].description == "Add two numbers."
    assert tools["add"].input_schema["properties"]["a"] == {"type": "integer", "description": "The first."}
    assert tools["add"].output_schema["properties"]["output"] == {"type": "integer"}
    assert tools["chat"].input_schema["required"] == ["input"]
    assert "children" in tools["botanist"].output_schema["$defs"]["Tree"]["properties"]


def test_no_two_tools_share_a_name():
    names = [mcp_tools.tool_name(name) for name in ("a_b", "a.b", "a b", "perdure_wait", "é" * 200)]
    assert len({*names, "perdure_wait"}) == 6
    assert all(name.isascii() and name.isidentifier() and len(name) <= 64 for name in names)


@both_eras
async def test_outputs_are_structured_and_progress_is_reported(url, mode):
    notes = asyncio.Queue()
    async with connect(url, mode) as client:  # it checks each result against the tool's schema
        added = await client.call_tool("add", {"a": 2}, progress_callback=lambda *note: notes.put(note))
        assert await notes.get() == (1, None, "Carrying")
        tree = await client.call_tool("botanist", {"input": "Grow"})
        loose = await client.call_tool("loose")
        drawn = await client.call_tool("draw")
    assert (added.structured_content["output"], text(added), added.is_error) == (3, "3", False)
    assert tree.structured_content["output"]["children"][0]["name"] == "twig"
    assert (text(loose), "output" in loose.structured_content) == ("5", False)
    assert (drawn.content[0].text, drawn.content[1].type, drawn.content[1].data) == ("Here", "image", "cG5n")


async def test_a_conversation_goes_on_and_belongs_to_its_user(url):
    async with connect(url) as ada, connect(url, secret=token("bob")) as bob:
        first = await ada.call_tool("chat", {"input": "Hi"})
        again = {"input": "Hi", "conversation": first.structured_content["conversation"]}
        assert again["conversation"] in text(first)
        assert (await ada.call_tool("chat", again)).structured_content["output"] == "Message 3"
        assert (await bob.call_tool("chat", again)).structured_content["output"] == "Message 1"
        for control in "perdure_wait", "perdure_cancel":
            assert "There is no run" in text(await bob.call_tool(control, {"run": first.structured_content["run"]}))


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("add", {"a": "many"}, "a: Input should be a valid integer"),
        ("nap", {"seconds": 0, "user": "bob"}, "user: Extra inputs"),
        ("chat", {"input": " "}, "empty message"),
        ("chat", {"input": "Hi", "conversation": "a\x00"}, "printable"),
        ("perdure_wait", {"run": "run_1", "seconds": 1e9}, "seconds: Input should be less"),
        ("crash", {}, "failed (error): Something went wrong."),
    ],
)
async def test_what_the_model_can_act_on_is_a_tool_error(url, name, arguments, told):
    async with connect(url) as client:
        result = await client.call_tool(name, arguments)
    assert result.is_error
    assert told in text(result)


async def test_a_users_limit_holds():
    with serve(server(messages_per_day=1)) as url:
        async with connect(url) as client:
            first, second = [await client.call_tool("add", {"a": 1}) for _ in range(2)]
    assert (first.is_error, second.is_error) == (False, True)
    assert "limit on messages" in text(second)


@both_eras
@pytest.mark.parametrize("secret", ["user", "operator"])
async def test_an_operators_approval_is_never_given_through_mcp(url, operator, mode, secret):
    person = Person("accept", approve=True)
    async with connect(url, mode, KEY if secret == "operator" else None, elicitation_callback=person) as client:
        waiting = await client.call_tool("cashier", {"input": "Refund"})
        run, (pending,) = waiting.structured_content["run"], waiting.structured_content["pending"]
        assert not waiting.is_error
        assert "It waits for an operator to approve refund" in text(waiting)
        state, replies = f"0:{run}", {pending["id"]: person.reply}
        forged = await client.call_tool("cashier", {"input": "Refund"}, request_state=state, input_responses=replies)
        assert forged.structured_content["pending"] == [pending]
        as_form = {"jsonrpc": "2.0", "id": f"{run}:{pending['id']}:x", "result": person.reply.model_dump()}
        assert operator.post("/mcp", json=as_form).status_code == 202
        assert len(operator.get(f"/runs/{run}").json()["pending"]) == 1
        operator.post(f"/runs/{run}/approvals/{pending['id']}", json={"approve": True}).raise_for_status()
        assert "refunded" in (await ending(client, run))["output"]
    assert not person.asked


@both_eras
@pytest.mark.parametrize(
    ("action", "content", "outcome"),
    [("accept", {"approve": True}, "mailed"), ("accept", {"approve": False}, "denied"), ("decline", {}, "denied")],
)
async def test_consent_is_asked_of_the_person_even_for_a_child(url, mode, action, content, outcome):
    person = Person(action, **content)
    async with connect(url, mode, elicitation_callback=person) as client:
        result = await client.call_tool("boss", {"input": "Go"})
    assert [asked.message for asked in person.asked] == ['Allow mail with {"to":"bob"}?']
    assert outcome in result.structured_content["output"]


@both_eras
async def test_a_question_that_is_put_away_is_asked_again_by_the_next_wait(url, mode):
    person = Person("cancel")
    async with connect(url, mode, elicitation_callback=person) as client:
        waiting = await client.call_tool(mcp_tools.tool_name("pick.size"))
        assert "It waits for the user to answer a question" in text(waiting)
        person.reply = ElicitResult(action="accept", content={"answer": "2"})
        assert (await ending(client, waiting.structured_content["run"]))["output"] == 12
    assert [asked.requested_schema["properties"]["answer"]["enum"] for asked in person.asked] == [["1", "2"]] * 2


@both_eras
async def test_without_forms_the_user_answers_elsewhere(url, operator, mode):
    async with connect(url, mode) as client:
        waiting = (await client.call_tool(mcp_tools.tool_name("pick.size"))).structured_content
        path = f"/runs/{waiting['run']}/answers/{waiting['pending'][0]['id']}"
        operator.post(path, json={"answer": 1}, headers=bearer(token("ada"))).raise_for_status()
        assert (await ending(client, waiting["run"]))["output"] == 11


async def test_a_run_outlasts_its_call_and_can_be_cancelled_later(url, monkeypatch):
    async with connect(url) as client:
        with monkeypatch.context() as patch:
            patch.setattr(mcp_tools, "CALL_SECONDS", 0.05)
            going = await client.call_tool("nap", {"seconds": 3600})
        run = going.structured_content["run"]
        assert not going.is_error
        assert f'Call perdure_wait with run="{run}"' in text(going)
        assert not (await client.call_tool("perdure_wait", {"run": run, "seconds": 0})).is_error
        stopped = await client.call_tool("perdure_cancel", {"run": run})
        assert (stopped.structured_content["status"], stopped.is_error) == ("cancelled", False)
        assert (await client.call_tool("perdure_wait", {"run": run})).is_error


@both_eras
async def test_cancelling_a_call_cancels_its_run(url, mode):
    async with connect(url, mode) as client:
        assert (await ending(client, await interrupt(client)))["status"] == "cancelled"


def _napping(http, headers, **meta):
    message = rpc("tools/call", name="nap", arguments={"seconds": 3600}, _meta={"progressToken": 1, **meta})
    return http.stream("POST", "/mcp", json=message, headers={"accept": "text/event-stream", **headers})


def _messages(response):
    return (json.loads(line[5:]) for line in response.iter_lines() if line.startswith("data:"))


def test_neither_a_dropped_connection_nor_another_session_cancels_a_handshake_call(operator):
    with _napping(operator, {"mcp-session-id": "one"}) as response:
        run = next(messages := _messages(response))["params"]["message"]
        cancel = rpc("notifications/cancelled", None, requestId=1)
        assert operator.post("/mcp", json=cancel, headers={"mcp-session-id": "two"}).status_code == 202
        messages.close()
    assert operator.get(f"/runs/{run}", params={"wait": 0.3}).json()["ended_at"] is None


def test_a_server_that_shuts_down_answers_with_the_run_and_leaves_it_going():
    app = server()

    async def draining(scope, receive, send):
        if scope.get("path") == "/ready":
            app.api.streams.drain()
        await app(scope, receive, send)

    with serve(draining) as url, httpx.Client(base_url=url, headers=bearer(), timeout=30) as http:
        with _napping(http, NAP_HEADERS, **META) as response:
            run = next(messages := _messages(response))["params"]["message"]
            http.get("/ready")
            assert [m["result"]["structuredContent"] for m in messages] == [{"run": run, "status": "running"}]
        assert until(lambda: http.get(f"/runs/{run}").json()["status"] == "waiting")


async def test_a_server_that_cuts_its_calls_short_at_shutdown_cancels_no_run(tmp_path):
    database = f"sqlite:///{tmp_path}/runs.db"
    with ExitStack() as client, serve(server(database), timeout_graceful_shutdown=0.1) as url:
        http = client.enter_context(httpx.Client(base_url=url, headers=bearer(), timeout=30))
        messages = _messages(client.enter_context(_napping(http, NAP_HEADERS, **META)))
        run = next(messages)["params"]["message"]
    async with Runtime(database=database, concurrency=0) as runtime:
        assert await (await runtime.get(run)).status() in ("queued", "waiting")


def test_the_reply_to_a_form_may_reach_another_server(tmp_path):
    database, name = f"sqlite:///{tmp_path}/runs.db", mcp_tools.tool_name("pick.size")
    with serve(server(database)) as one, serve(server(database)) as other, httpx.Client(headers=bearer()) as http:
        greeted = http.post(f"{other}/mcp", json=rpc("initialize", capabilities={"elicitation": {}}), timeout=30)
        http.headers.update({"mcp-session-id": greeted.headers["mcp-session-id"], "accept": "text/event-stream"})
        with http.stream("POST", f"{one}/mcp", json=rpc("tools/call", name=name), timeout=30) as response:
            form = next(messages := _messages(response))
            reply = {"jsonrpc": "2.0", "id": form["id"], "result": {"action": "accept", "content": {"answer": "1"}}}
            http.post(f"{other}/mcp", json=reply, timeout=30)
            assert [message["result"]["structuredContent"]["output"] for message in messages] == [11]


@pytest.mark.parametrize("name", ["spy", "cashier", "crash", "add"])
def test_an_end_user_is_sent_nothing_private(operator, name):
    arguments = {"crash": {}, "add": {"a": 1}}.get(name, {"input": "Go"})
    headers = bearer(token("ada")) | {"accept": "text/event-stream"}

    def post(method, **params):
        return operator.post("/mcp", json=rpc(method, _meta={"progressToken": 1}, **params), headers=headers)

    called = post("tools/call", name=name, arguments=arguments)
    run = list(_messages(called))[-1]["result"]["structuredContent"]["run"]
    waited = post("tools/call", name="perdure_wait", arguments={"run": run, "seconds": 0})
    assert run in waited.text
    assert MARKER not in called.text + waited.text + post("tools/list").text
    assert MARKER in operator.get(f"/runs/{run}/events", headers={"accept": "application/json"}).text


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "1999", ["x"]])
def test_a_version_is_agreed_and_a_client_without_streams_gets_json(operator, version):
    agreed = operator.post("/mcp", json=rpc("initialize", protocolVersion=version)).json()["result"]["protocolVersion"]
    assert agreed == (version if version[0] == "2" else "2025-11-25")
    called = rpc("tools/call", name="add", arguments={"a": 4}, _meta={"progressToken": 1})
    answer = operator.post("/mcp", json=called, headers={"mcp-protocol-version": agreed}).json()
    assert answer["result"]["structuredContent"]["output"] == 5


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        (b"{", {}, 400, -32700),
        (b"", {}, 400, -32600),
        (b"[" * 500, {}, 400, -32700),
        ([rpc("ping")], {}, 400, -32600),
        (rpc("ping", id=[]), {}, 400, -32600),
        ({"jsonrpc": "2.0", "id": 1}, {}, 400, -32600),
        (rpc("prompts/list"), {}, 200, -32601),
        (rpc("tools/call", name=7), {}, 200, -32602),
        (rpc("tools/call", name="add", requestState="\x00"), {}, 200, -32602),
        (rpc("tools/call", name="add", requestState="1:run_1"), {}, 200, -32602),
        (rpc("ping"), {"mcp-protocol-version": "1999"}, 400, -32022),
        (rpc("tools/list", _meta=META), {"mcp-protocol-version": MODERN, "mcp-method": "=?base64?!?="}, 400, -32020),
        (rpc("ping"), {"authorization": "Bearer wrong"}, 401, -32600),
        ({"jsonrpc": "2.0", "id": "\x00:b:c", "result": 1}, {}, 202, None),
        ({"jsonrpc": "2.0", "id": "a:b:c", "error": {}}, {}, 202, None),
        (rpc("notifications/cancelled", None, requestId={}), {"mcp-session-id": "s"}, 202, None),
    ],
)
def test_a_bad_message_gets_a_json_rpc_error(operator, body, headers, status, code):
    response = operator.post("/mcp", content=body if isinstance(body, bytes) else json.dumps(body), headers=headers)
    assert (response.status_code, response.json()["error"]["code"] if response.content else None) == (status, code)


@both_eras
async def test_stdio_serves_an_end_user_whose_runs_survive_the_process(tmp_path, mode):
    parameters = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], cwd=tmp_path)
    person = Person("accept", approve=True)
    with (tmp_path / "stderr").open("w") as log:
        async with Client(stdio_client(parameters, log), mode=mode, elicitation_callback=person) as client:
            assert not {"postman", "perdure"} & {tool.name for tool in (await client.list_tools()).tools}
            assert text(await client.call_tool("noisy")) == "mcp"
            assert "mailed" in text(await client.call_tool("boss", {"input": "Go"}))
            assert (await ending(client, await interrupt(client)))["status"] == "cancelled"
            assert MARKER not in (await client.call_tool("spy", {"input": "Go"})).model_dump_json()
            waiting = (await client.call_tool("cashier", {"input": "Refund"})).structured_content
        assert (len(person.asked), MARKER in json.dumps(waiting)) == (1, False)
        async with Runtime(database=f"sqlite:///{tmp_path}/.perdure/perdure.db", concurrency=0) as runtime:
            await (await runtime.get(waiting["run"])).approve(waiting["pending"][0]["id"])
        async with Client(stdio_client(parameters, log), mode=mode) as client:
            assert "refunded" in (await ending(client, waiting["run"]))["output"]
    assert "to user 'mcp'" in (tmp_path / "stderr").read_text()


def test_stdout_carries_only_the_protocol_and_the_end_of_stdin_answers_open_calls(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"PERDURE_JWT_SECRET": "meant for the server"}
    with subprocess.Popen([*COMMAND, "--operator"], cwd=tmp_path, env=environment, text=True, **pipes) as process:
        print(json.dumps(rpc("tools/call", name="noisy")), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["id"] == 1
        napping = rpc("tools/call", 2, name="nap", arguments={"seconds": 3600})
        out, err = process.communicate(f"\nnot JSON\n{'x' * 5_000_000}\n{json.dumps(napping)}\n")
    unparsed, too_long, last = map(json.loads, out.splitlines())
    assert (unparsed["error"]["code"], too_long["error"]["data"]["code"]) == (-32700, "too_large")
    assert (last["id"], last["result"]["structuredContent"]["status"]) == (2, "running")
    assert (process.returncode, err.count("noise"), "postman" in err) == (0, 2, True)


def test_stdio_says_how_to_offer_a_closed_app(tmp_path):
    (tmp_path / "app.py").write_text("from perdure import Agent\nhelper = Agent('helper')\n")
    done = subprocess.run([*COMMAND[:-1], "app.py"], cwd=tmp_path, input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert 'Set access="users", or pass --operator.' in done.stderr
