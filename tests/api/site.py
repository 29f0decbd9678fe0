"""Callers of a served API, which know nothing of what serves it."""

import json
import socket
from contextlib import ExitStack, contextmanager

import httpx
from websockets.sync.client import connect

from tests.serving import KEY, bearer, token, until


class Caller(httpx.Client):
    def start(self, input="Hi", agent="support", **fields):
        response = self.post("/runs", json={"agent": agent, "input": input, **fields})
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def read(self, path, **query):
        response = self.get(path, params=query or None, headers={"accept": "application/json"})
        assert response.status_code == 200, response.text
        return response.json()

    def finish(self, run):
        return self.read(f"/runs/{run}", wait=30)

    def ask(self, *args, **fields):
        return self.finish(self.start(*args, **fields))

    def pending(self, run):
        """What the run waits for, once it has parked."""
        return until(lambda: (found := self.read(f"/runs/{run}"))["status"] == "waiting" and found["pending"])

    def upload(self, content=b"abc", name="a.txt"):
        response = self.post("/files", files={"file": (name, content)})
        assert response.status_code == 201, response.text
        return response.json()["id"]

    @contextmanager
    def follow(self, path, last=None):
        with self.stream("GET", path, headers={"last-event-id": str(last)} if last else {}) as response:
            assert response.status_code == 200, response.read()
            yield events(response.iter_lines())

    def socket(self, **options):
        headers = {name: value for name, value in self.headers.items() if name == "authorization"}
        url = str(self.base_url.join("ws")).replace("http", "ws", 1)
        return connect(url, additional_headers=headers, proxy=None, **options)

    @contextmanager
    def raw(self, line, *headers):
        """A connection that has sent a request's head, for what an HTTP client will not do."""
        with socket.create_connection((self.base_url.host, self.base_url.port), 30) as connection:
            head = [f"{line} HTTP/1.1", "host: test", f"authorization: {self.headers['authorization']}", *headers]
            connection.sendall("\r\n".join([*head, "", ""]).encode())
            yield connection


class Site(ExitStack):
    def __init__(self, url):
        super().__init__()
        self.url = url
        self.nobody, self.operator, self.ada = self.caller(), self.caller(KEY), self.user("ada")

    def caller(self, secret=None, **headers):
        headers |= bearer(secret) if secret else {}
        return self.enter_context(Caller(base_url=self.url, headers=headers, timeout=40, verify=False, trust_env=False))

    def user(self, *args, **claims):
        return self.caller(token(*args, **claims))

    def anonymous(self):
        return self.caller(self.caller().post("/sessions").json()["token"])


def events(lines):
    """The events of a stream, each with its SSE `id` added."""
    id = None
    for line in lines:
        if line.startswith("id: "):
            id = line[4:]
        elif line.startswith("data: "):
            yield json.loads(line[6:]) | {"id": id}
            id = None


def up_to(stream, type):
    seen = []
    for event in stream:
        seen.append(event)
        if event["type"] == type:
            return seen
    raise AssertionError(f"the stream ended with no {type}: {seen}")


def shown(seen):
    """The text that a page would be showing."""
    text = ""
    for event in seen:
        text = {"text.reset": "", "text.delta": text + event["data"].get("text", "")}.get(event["type"], text)
    return text


def refusal(response):
    """The status and code of a problem document."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    assert response.json()["status"] == response.status_code
    return response.status_code, response.json()["code"]
