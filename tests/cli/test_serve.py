import json
import re
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from perdure import Client
from tests.provider import calls, hangs, says
from tests.services import conda_program
from tests.serving import KEY, bearer, until

ROOT = Path(__file__).parents[2]
get, post = (partial(method, timeout=60, trust_env=False, verify=False) for method in (httpx.get, httpx.post))
OWN = """
import logging

from perdure import Runtime, workflow
from perdure.server import Identity, Server

@workflow
async def hello(ctx):
    return "hello"

def identify(request):
    logging.getLogger("app").warning("fetched https://u:hunter2@example.com/a?token=hunter3")
    return Identity(request.address, operator=True)

server = Server(Runtime([hello], database="sqlite:///own.db", concurrency=0), identify=identify, body_bytes=1000)
"""


def start(perdure, *words, port=0, **options):
    process = perdure.start("serve", *words, "--port", str(port), **options)
    line = process.stdout.readline().decode()
    assert line, process.stderr.read().decode()
    return process, line.split()[-1]


def stop(process):
    process.terminate()
    log = process.communicate(timeout=60)[1].decode()
    assert process.returncode == 0, log
    return log


def test_with_no_identity_it_prints_a_key_that_the_log_never_has(perdure):
    perdure.provider.add(says("Hello there."))
    process, url = start(perdure, "shop.py")
    _, link, curl = (process.stdout.readline().decode() for _ in range(3))
    link, key = link.split()[-1], link.strip().rpartition("=")[2]
    assert url.startswith("http://127.0.0.1:") and get(f"{url}/agents").status_code == 401
    assert [get(link).status_code for _ in range(2)] == [303, 401]
    words = shlex.split(curl)
    headers = dict(words[at + 1].split(": ") for at, word in enumerate(words) if word == "-H")
    assert '"output":"Hello there."' in post(words[2], headers=headers, content=words[-1]).text

    log = stop(process)
    records = [json.loads(line) for line in log.splitlines() if line != "the app was imported"]
    requests = [(record["route"], record["status"]) for record in records if record["logger"] == "perdure.api"]
    assert requests == [("GET /agents", 401), ("GET /login", 303), ("GET /login", 401), ("POST /runs", 200)]
    assert key not in log and records[0]["message"] == "Model: openai-chat:test"


def test_it_refuses_an_unsafe_or_hopeless_start(perdure):
    _, advice = perdure("serve", "flows.py", "--host", "0.0.0.0", code=1)
    assert "PERDURE_API_KEY" in advice and "openssl rand -hex 32" in advice
    assert "as in agents.py or shop.agents" in perdure("serve", "flows:app", code=1)[1]
    perdure.env["PERDURE_API_KEY"] = "short"
    assert "16 characters" in perdure("serve", "flows.py", "--host", "0.0.0.0", code=1)[1]
    assert "not an address" in perdure("serve", "flows.py", "--proxy", "*", code=1)[1]
    assert "URL must be" in perdure("serve", "flows.py", "--port", "0", "--database", "mysql://x", code=1)[1]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "another --host or --port" in perdure("serve", "flows.py", "--port", str(taken.getsockname()[1]), code=1)[1]
        )


def test_it_names_a_missing_extra():
    script = "import sys; sys.modules['uvicorn'] = None; from perdure.cli import main; main(['serve', 'app.py'])"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and "pip install 'perdure[server]'" in done.stderr


@pytest.mark.parametrize(("proxy", "address"), [((), "127.0.0.1"), (("--proxy", "127.0.0.0/8"), "192.0.2.7")])
def test_an_apps_own_server_is_served_as_it_was_set_up(perdure, proxy, address):
    (perdure.folder / "own.py").write_text(OWN)
    process, url = start(perdure, "own.py", *proxy)
    run = post(f"{url}/runs", json={"agent": "hello"}, headers={"x-forwarded-for": "192.0.2.1, 192.0.2.7"}).json()
    assert get(f"{url}/runs/{run['id']}?wait=0.2").json()["status"] == "queued"
    with connect(f"ws{url[4:]}/ws?secret=hunter4", proxy=None) as websocket, pytest.raises(ConnectionClosed) as closed:
        websocket.send("x" * 1001)
        while True:
            websocket.recv(30)
    assert closed.value.rcvd.code == 1009
    log = stop(process)
    assert "hunter" not in log and f'"user": "{address}"' in log and "example.com/a" in log
    assert perdure("runs", "resume", "last", "--app", "own.py")[0] == "hello\n"


def test_an_app_with_a_server_may_hold_another_runtime(perdure):
    (perdure.folder / "own.py").write_text(OWN + "for_scripts = Runtime([hello])\n")
    _, url = start(perdure, "own.py")
    assert get(f"{url}/health").status_code == 200


def test_a_connection_that_sends_no_whole_request_is_closed_and_others_are_not(perdure):
    (perdure.folder / "own.py").write_text(OWN.replace("body_bytes=1000", "body_seconds=1"))
    _, url = start(perdure, "own.py")
    whole = b"GET /health HTTP/1.1\r\nhost: test\r\n\r\n"
    unfinished = b"GET /health HTTP/1.1\r\nhost: test\r\ncontent-length: 9\r\n\r\n"
    cases = [(b"", b""), (b"", whole[:-2]), (whole, whole[:-2]), (whole, b"\r\n"), (unfinished, b"x"), (whole, b"")]
    with ExitStack() as stack:
        websocket, connections = stack.enter_context(connect(f"ws{url[4:]}/ws", proxy=None)), []
        for first, then in cases:
            connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60)))
            connections[-1].sendall(first)
            while first and not (piece := connections[-1].recv(1000)).endswith(b"}"):
                assert piece
            connections[-1].sendall(then)
        *stalled, idle = connections
        assert [connection.recv(100) for connection in stalled] == [b""] * 5
        idle.sendall(whole)
        websocket.send('{"id": 1, "path": "/health"}')
        assert b" 200 " in idle.recv(100) and json.loads(websocket.recv(60))["status"] == 200


@pytest.mark.skipif(sys.platform != "linux", reason="reads another process's limits")
def test_sigterm_ends_streams_lets_a_tool_finish_and_hands_over(perdure):
    perdure.env |= {"PERDURE_API_KEY": KEY, "PERDURE_LEASE_SECONDS": "600"}
    perdure.provider.add(calls(lookup={"order": 200}), says("Delivered."))
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        process, url = start(perdure, "shop.py")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert resource.prlimit(process.pid, resource.RLIMIT_NOFILE)[0] == min(65_536, hard)
    headers = bearer() | {"accept": "text/event-stream"}
    with httpx.stream(
        "POST", f"{url}/runs", json={"agent": "clerk", "input": "Hi"}, headers=headers, timeout=60
    ) as sse:
        until(lambda: perdure.ledger)
        stop(process)
        assert b"tool.started" in sse.read()  # it raises if the stream was cut and not ended
    assert perdure("runs", "resume", "last", "--app", "shop.py")[0] == "Delivered.\n"
    assert perdure.ledger == ["lookup 200"] and perdure.provider.requests[-1]["messages"][-1]["content"] == "delivered"


async def test_a_client_reads_through_a_killed_and_restarted_server(perdure):
    perdure.env |= {"PERDURE_API_KEY": KEY, "PERDURE_LEASE_SECONDS": "2"}
    perdure.provider.add(hangs("Half an "))
    perdure.provider.default = says("A whole answer.")
    with socket.socket() as reserved:  # so that nobody takes the port between the two servers
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        process, url = start(perdure, "shop.py", port=(port := reserved.getsockname()[1]))
        async with Client(url, KEY) as client:
            run, text, seqs = await client.submit("clerk", "Hi"), "", []
            async for event in run.events():
                seqs += [event.seq] if event.seq else []
                text = "" if event.type == "text.reset" else text + event.data.get("text", "")
                if text and process.poll() is None:
                    process.send_signal(signal.SIGKILL)
                    process.wait()
                    perdure.start("serve", "shop.py", "--port", str(port))
            assert text == "A whole answer." and seqs == [event.seq for event in await run.journal()]
    assert process.returncode == -signal.SIGKILL


def test_runs_commands_reach_a_server(perdure):
    perdure.env["PERDURE_API_KEY"] = KEY
    perdure.provider.add(calls(refund={"order": 7}), says("Refunded."))
    _, url = start(perdure, "shop.py", "--database", "memory:")
    run = post(f"{url}/runs", json={"agent": "clerk", "input": "Hi"}, headers=bearer()).json()["id"]
    advice = re.search(r"perdure (runs approve .*)", perdure("runs", "watch", "last", "--url", url, code=3)[1])[1]
    perdure(*advice.split())
    assert perdure("runs", "watch", run, "--url", url)[0] == "Refunded.\n"
    assert "refund: refunded" in perdure("runs", "show", run, "--url", url)[0]
    assert [(info["id"], info["status"]) for info in perdure.json("runs", "list", "--url", url)] == [(run, "completed")]
    assert "has no `runs prune`" in perdure("runs", "prune", "--older-than", "1d", "--url", url, code=1)[1]
    del perdure.env["PERDURE_API_KEY"]
    assert "Set PERDURE_API_KEY" in perdure("runs", "list", "--url", url, code=1)[1]
    assert not (perdure.folder / ".perdure").exists()


def test_the_compose_file_needs_its_secrets_and_publishes_only_the_server(perdure):
    command, folder = [conda_program("docker-compose", "docker-compose"), "config", "--format", "json"], perdure.folder
    shutil.copy(ROOT / "compose.yaml", folder)
    example = (ROOT / ".env.example").read_text()
    required = re.findall(r"^(\w+)=$", example, re.MULTILINE)

    def config(names):
        (folder / ".env").write_text(re.sub(rf"(?m)^({'|'.join(names)})=$", r"\1=given", example))
        return subprocess.run(command, cwd=folder, env={"HOME": str(folder)}, capture_output=True, text=True)

    assert required == ["PERDURE_API_KEY", "POSTGRES_PASSWORD", "REDIS_PASSWORD", "PERDURE_MODEL"]
    for name in required:
        refused = config(set(required) - {name})
        assert refused.returncode and name in refused.stderr
    services = json.loads(config(required).stdout)["services"]
    ports = [(name, port["host_ip"], port["target"]) for name in services for port in services[name].get("ports", ())]
    assert ports == [("server", "127.0.0.1", 8000)] and set(services) == {"server", "worker", "postgres", "redis"}
    assert not services["worker"]["environment"]["PERDURE_API_KEY"]
    assert "refund" in perdure("tools", "--app", str(ROOT / services["server"]["build"]["args"]["APP"]))[0]
