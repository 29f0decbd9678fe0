import asyncio
import gc
import json
import os
import signal
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web
from mcp import types
from mcp.server import Server
from mcp.server.mcpserver import Context
from starlette.responses import Response

from perdure import Agent, Runtime, UsageError
from perdure.testing import ScriptedModel, call
from perdure.toolsets import MCP
from tests.serving import serve, until
from tests.toolsets.remote.mcp_server import build
from tests.toolsets.remote.using import use

COMMAND = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]

# anyio leaves a socket to the collector when it is cancelled while connecting, as the SDK's listening stream may be.
pytestmark = pytest.mark.filterwarnings(
    "ignore:unclosed <socket.socket:ResourceWarning", "ignore:unclosed transport <_SelectorSocket:ResourceWarning"
)


@pytest.fixture(scope="module", autouse=True)
def collected_here():
    yield
    gc.collect()


class Front:
    """A proxy before a server. It can deploy another, refuse, or hide the protocol that has no sessions."""

    def __init__(self, app, sessions=False):
        self.app, self.sessions, self.status, self.forgotten, self.issued = app, sessions, None, set(), set()

    async def __call__(self, scope, receive, send):
        headers = dict(scope.get("headers", ()))
        self.issued |= {session := headers.get(b"mcp-session-id")} - {None}
        status = 404 if session in self.forgotten else self.status
        if self.sessions and headers.get(b"mcp-method") == b"server/discover":
            status = 400
        await (Response(status_code=status) if status and headers else self.app)(scope, receive, send)


@pytest.fixture(scope="module", params=[False, True], ids=["stateless", "sessions"])
def running(request):
    calls = []
    with serve(front := Front(build(calls).streamable_http_app(), request.param)) as url:
        yield SimpleNamespace(url=f"{url}/mcp", calls=calls, front=front)


@pytest.fixture
def shop(running):
    running.calls.clear()
    running.front.status = None
    return running


@pytest.fixture
async def connect():
    async with AsyncExitStack() as stack:

        def make(*source, **options):
            stack.push_async_callback((toolset := MCP(*source, **options)).close)
            return toolset

        yield make


async def offered(toolset):
    model = ScriptedModel("Hello.")
    await Agent(model=model, tools=[toolset]).run("Hello.")
    return [tool.name for tool in model.requests[0].tools]


async def test_tools_are_called_and_images_stay_images(shop, connect):
    toolset = connect(shop.url)
    assert (await use(toolset, "add", {"numbers": "[1, 2]"})).text == "3"
    result = await use(toolset, "screenshot")
    assert (result.text, [media.media_type for media in result.media]) == ("The screen:", ["image/png"])
    result = await use(toolset, "refund", {"order": -1})
    assert result.outcome == "error"
    assert "No such order." in result.text


async def test_only_what_changes_something_needs_approval(shop, connect):
    async def asked(**options):
        names, model = [], ScriptedModel([call("add", numbers=[]), call("refund", order=1)], "Done.")
        agent = Agent(model=model, tools=[connect(shop.url, **options)])
        await agent.run("Go.", ask=lambda pending: names.append(pending.name) or False)
        return sorted(names)

    assert (await asked(), await asked(read_only=[]), shop.calls) == (["refund"], ["add", "refund"], [])
    assert (await asked(approval=False), shop.calls) == ([], [1])
    assert await offered(connect(shop.url, include=["*r*"], exclude=["cr*", "s*"], prefix="a_")) == [
        "a_process",
        "a_refund",
    ]


async def test_an_exclusion_that_matches_nothing_is_pointed_out(shop, connect, caplog):
    assert "refund" in await offered(connect(shop.url, exclude=["refnud", "add"]))
    assert [record.args[0] for record in caplog.records if "exclude" in record.msg] == ["refnud"]


async def test_each_user_has_their_own_credentials(shop, connect):
    toolset = connect(shop.url, headers={"Authorization": lambda ctx: f"Bearer {ctx.user}"}, max_connections=2)
    users = ["ada", "bob", "cy", "ada", "a-long-secret"]
    results = await asyncio.gather(*(use(toolset, "whoami", user=user) for user in users))
    assert [result.text.removeprefix("Bearer ") for result in results] == [*users[:-1], "***"]


async def test_a_session_that_died_with_a_deploy_is_opened_again(shop, connect):
    toolset = connect(shop.url, approval=False)
    await use(toolset, "refund", {"order": 0})
    assert bool(shop.front.issued) == shop.front.sessions
    shop.front.forgotten |= shop.front.issued
    results = await asyncio.gather(*(use(toolset, "refund", {"order": order}) for order in (1, 2, 3)))
    assert ([result.outcome for result in results], sorted(shop.calls)) == (["ok"] * 3, [0, 1, 2, 3])


async def test_a_refusal_names_its_status_and_the_tools_come_back(shop, connect):
    toolset = connect({"mcpServers": {"shop": {"url": shop.url}}})
    shop.front.status = 401
    assert await offered(toolset) == ["shop_reconnect"]
    assert "HTTP 401" in (await use(toolset, "shop_reconnect")).text
    shop.front.status = None
    assert (await use(toolset, "shop_reconnect")).outcome == "ok"
    assert "shop_refund" in await offered(toolset)
    for shop.front.status, outcome in (403, "error"), (504, "unknown"), (None, "ok"):
        assert (await use(toolset, "shop_refund", {"order": 1})).outcome == outcome


async def test_a_dead_server_is_a_tool_error_and_cancels_nobody(connect):
    bystander = asyncio.create_task(asyncio.Event().wait())
    with serve(build([]).streamable_http_app()) as url:
        toolset = connect(f"{url}/mcp?key=a-long-secret")
        assert "refund" in await offered(toolset)
    await asyncio.sleep(0.01)  # for the end of the kept connection to arrive
    result = await use(toolset, "refund", {"order": 1})
    assert (result.outcome, "cannot be reached" in result.text, "secret" in result.text) == ("error", True, False)
    assert not bystander.done()
    bystander.cancel()


async def test_closing_or_cancelling_under_a_call_harms_nothing_else(shop, connect):
    toolset = connect(shop.url, approval=False)
    agent = Agent(model=ScriptedModel(call("hang")), tools=[toolset])

    async def hanging(count):
        while len(shop.calls) < count:  # noqa: ASYNC110 (it is set from another thread)
            await asyncio.sleep(0.005)

    async with Runtime([agent], database="memory:") as runtime:
        run = await runtime.submit("agent", "Go.")
        await hanging(1)
        await run.cancel()
        assert (await use(toolset, "add", {"numbers": [1]})).text == "1"
    calling = asyncio.create_task(use(toolset, "hang"))
    await hanging(2)
    await toolset.close()
    assert (await calling).outcome == "unknown"
    assert (await use(toolset, "add", {"numbers": [2]})).text == "2"


@pytest.mark.parametrize("last", [None, "2"], ids=["ends", "repeats"])
async def test_every_page_of_tools_is_read_and_many_are_searched(connect, last):
    async def list_tools(ctx, params):
        page = int(params.cursor or 0) if params else 0
        tools = [types.Tool(name=f"part.{page}.{n}", input_schema={"type": "object"}) for n in range(100)]
        return types.ListToolsResult(tools=tools, next_cursor=str(page + 1) if page < 2 else last)

    async def call_tool(ctx, params):
        return types.CallToolResult(content=[], structured_content={"called": params.name})

    with serve(Server("many", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()) as url:
        toolset = connect(f"{url}/mcp")
        assert await offered(toolset) == ["search_tools"]
        assert (await use(toolset, "part_2_99")).text == '{"called":"part.2.99"}'
        await toolset.close()


async def test_a_change_of_tools_is_heard(connect):
    server = build([])

    @server.tool()
    async def unlock(ctx: Context) -> None:
        server.add_tool(lambda: "Open.", name="vault")
        await ctx.session.send_notification(types.ToolListChangedNotification(), ctx.request_context.request_id)

    with serve(Front(server.streamable_http_app(), sessions=True)) as url:
        toolset = connect(f"{url}/mcp")
        await use(toolset, "unlock")
        assert "vault" in await offered(toolset)
        await toolset.close()


async def test_the_older_sse_transport(connect):
    with serve(build([]).sse_app()) as url:
        toolset = connect({"mcpServers": {"old": {"type": "sse", "url": f"{url}/sse"}}})
        assert (await use(toolset, "old_add", {"numbers": [1, 2]})).text == "3"
        await toolset.close()


async def test_a_server_that_never_answers_is_given_up(site, connect):
    server = await site(lambda request: asyncio.Event().wait() if request.path == "/slow" else web.Response(text="Hi"))
    for source in f"{server.url}/slow", f"{server.url}/page", ["no-such-command-is-installed"]:
        [name] = await offered(connect(source, timeout=0.1))
        assert name.startswith("reconnect")


async def test_a_stdio_server_from_a_file_is_restarted(connect, tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "not-for-servers")
    monkeypatch.setenv("PYTHON", COMMAND[0])
    entry = {"command": "${PYTHON}", "args": COMMAND[1:], "env": {"SHOP": "${UNSET_HERE:-oslo}"}}
    config = {"mcpServers": {"shop": entry, "off": {"disabled": True}}}
    (tmp_path / "mcp.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    toolset = connect(tmp_path / "mcp.json")
    first, *environment = (await use(toolset, "shop_process")).text.split()
    assert environment == ["oslo", "None"]
    os.kill(int(first), signal.SIGKILL)
    await asyncio.wait([connection.task for connection in toolset._connections])
    assert (await use(toolset, "shop_refund", {"order": 1})).text == "Refunded."
    assert (await use(toolset, "shop_crash")).outcome == "unknown"


async def test_closing_while_a_server_is_being_ended_still_ends_it(connect, tmp_path, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.2)
    # It is no MCP server, and outlives the end of its input.
    script = f"cd {tmp_path}; echo $$ > draft; mv draft pid; cat > /dev/null; touch ending; exec sleep 60"
    toolset = connect(["sh", "-c", script])
    calling = asyncio.create_task(offered(toolset))
    await asyncio.to_thread(until, (tmp_path / "pid").exists)
    (first := asyncio.create_task(toolset.close())).add_done_callback(lambda _: (tmp_path / "ending").touch())
    await asyncio.to_thread(until, (tmp_path / "ending").exists)
    await asyncio.gather(toolset.close(), first, calling)
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


async def test_an_idle_connection_ends_and_is_opened_again(shop, connect, monkeypatch):
    monkeypatch.setattr("perdure.toolsets.mcp_link._IDLE_SECONDS", 0.01)
    toolset = connect(shop.url)
    for _ in range(2):
        assert (await use(toolset, "add", {"numbers": [1]})).text == "1"
        await asyncio.to_thread(until, lambda: not toolset._connections)


@pytest.mark.parametrize("running", [True], indirect=True)
@pytest.mark.parametrize(("shared", "sessions"), [(False, 3), (True, 1)])
async def test_users_share_a_session_only_if_told_to(shop, connect, shared, sessions):
    toolset, before = connect(shop.url, shared=shared), len(shop.front.issued)
    for tenant, user in ("a", "ada"), ("a", "bob"), ("b", "ada"), ("a", "ada"):
        await use(toolset, "add", {"numbers": []}, tenant=tenant, user=user)
    assert len(shop.front.issued) - before == sessions


@pytest.mark.parametrize(
    ("source", "options", "said"),
    [
        ("npx -y server", {}, "a command as a list"),
        ([], {}, "empty"),
        ({"shop": {"command": "a"}}, {}, "looks like"),
        ({"mcpServers": {"shop": {"args": []}}}, {}, "needs a `url`"),
        ({"mcpServers": {"shop": {"command": "${UNSET_HERE}"}}}, {}, "UNSET_HERE"),
        ({"mcpServers": {"shop": {"command": "a"}}}, {"servers": ["shoe"]}, "list of these: shop"),
        ({"servers": {"a": {"command": "a"}, "b": {"command": "b"}}}, {"env": {"KEY": "k"}}, "one server"),
    ],
)
def test_misuse_raises_at_definition(source, options, said):
    with pytest.raises(UsageError, match=said):
        MCP(source, **options)
