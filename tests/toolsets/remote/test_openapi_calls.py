"""The requests that generated tools make."""

import asyncio
import base64
import json
from typing import Annotated
from urllib.parse import parse_qsl, unquote

import pytest
from aiohttp import web
from fastapi import Body, Cookie, Depends, FastAPI, Form, Header, HTTPException, Query, UploadFile
from fastapi.security import APIKeyHeader
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from perdure import Agent, RunWaiting, ToolError, UsageError
from perdure.testing import ScriptedModel, call
from perdure.toolsets import OpenAPI
from perdure.toolsets.openapi import OAuth2
from perdure.toolsets.openapi.encoding import encode
from tests.serving import serve
from tests.toolsets.remote.using import json_body, redirect, spec_of, use

KEY = "the+key/of-this=test"
app = FastAPI(generate_unique_id_function=lambda route: route.name)


class Order(BaseModel):
    id: int
    note: str | None = "none"
    parts: list["Order"] = []


class Note(BaseModel):
    text: str
    ctx: str | None = "unset"
    self: bool = False


@app.get("/orders/{name}", dependencies=[Depends(APIKeyHeader(name="X-Key"))])
def find(
    name: str,
    tag: Annotated[list[str], Query()],
    x_trace: Annotated[str, Header()],
    theme: Annotated[str, Cookie()],
    size: Annotated[int, Query(alias="page[size]")] = 10,
    paid: bool | None = None,
):
    return [name, tag, x_trace, theme, size, paid]


@app.put("/orders/{id}")
def replace(id: int, order: Order):
    return [id, order]


@app.post("/notes")
def note(note: Note):
    return note


@app.post("/sum")
def total(numbers: Annotated[list[int], Body()]):
    return sum(numbers)


@app.post("/form")
def form(name: Annotated[str, Form()], tags: Annotated[list[str], Form()]):
    return [name, tags]


@app.post("/upload")
async def upload(title: Annotated[str, Form()], files: list[UploadFile], cover: UploadFile | None = None):
    return [title, *[[f.filename, f.content_type, list(await f.read())] for f in [*files, cover] if f]]


@app.delete("/orders/{id}", status_code=204)
def delete(id: int):
    if id != 1:
        raise HTTPException(404, "No such order.")


@pytest.fixture(scope="module")
def shop():
    with serve(app) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        yield OpenAPI(f"{url}/openapi.json", auth=KEY)


FILES = [{"filename": "a.txt", "text": "A"}, {"filename": 'b"\r\n.png', "base64": "AP8="}]


@pytest.mark.parametrize(
    ("name", "arguments", "answer"),
    [
        (
            "find",
            {"name": "a b?#%é", "tag": ["x&y=1", "+"], "x-trace": "t", "theme": "dark", "page_size": 3, "paid": False},
            ["a b?#%é", ["x&y=1", "+"], "t", "dark", 3, False],
        ),
        (
            "replace",
            {"id": 1, "body": '{"id": 2, "note": null, "parts": [{"id": 3}]}'},
            [1, {"id": 2, "note": None, "parts": [{"id": 3, "note": "none", "parts": []}]}],
        ),
        ("note", {"text": "[1]", "ctx": None, "self": True}, {"text": "[1]", "ctx": None, "self": True}),
        ("total", {"body": [1, 2]}, 3),
        ("form", {"name": "a&b c", "tags": ["x", "é"]}, ["a&b c", ["x", "é"]]),
        (
            "upload",
            {"title": "Tü", "files": FILES, "cover": {"text": ""}},
            [
                "Tü",
                ["a.txt", "text/plain", [65]],
                ["b%22%0D%0A.png", "image/png", [0, 255]],
                ["cover", "application/octet-stream", []],
            ],
        ),
    ],
)
async def test_a_fastapi_application_gets_each_value_in_its_place(shop, name, arguments, answer):
    result = await use(shop, name, arguments)
    assert (result.outcome, result.text) == ("ok", json.dumps(answer, separators=(",", ":"), ensure_ascii=False))


async def test_the_model_learns_what_went_wrong(shop):
    assert (await use(shop, "delete", {"id": 1})).text == "HTTP 204"
    assert "No such order." in (await use(shop, "delete", {"id": 2})).text
    assert "body.id: 'x' is not of type" in (await use(shop, "replace", {"id": 1, "body": {"id": "x"}})).text
    assert "'X-Key' was unexpected" in (await use(shop, "delete", {"id": 1, "X-Key": "mine"})).text
    assert "not valid" in (await use(shop, "upload", {"title": "", "files": [{"base64": "!"}]})).text


async def test_a_write_waits_for_approval(site):
    server = await site()
    api = OpenAPI(spec_of("delete", "/all", {}), base_url=server.url)
    with pytest.raises(RunWaiting) as waiting:
        await Agent(model=ScriptedModel(call("act"), "Done."), tools=[api]).run("Go.")
    assert not server.seen
    await waiting.value.run.approve(waiting.value.pending[0].call_id)
    await waiting.value.run.result()
    assert [seen.method for seen in server.seen] == ["DELETE"]


def request_for(spec, arguments):
    [tool] = OpenAPI(spec, base_url="http://api.invalid/v1/").tools
    values = [(tool.operation.arguments[name], value) for name, value in tool.bind(arguments).items()]
    return encode(tool.operation, values, writes=False, secrets=[])


LIST, OBJECT = ["a", "b"], {"R": 1, "G": 2}


@pytest.mark.parametrize(
    ("place", "style", "explode", "value", "sent"),
    [
        ("path", None, None, LIST, "a,b"),
        ("path", None, None, OBJECT, "R,1,G,2"),
        ("path", None, True, OBJECT, "R=1,G=2"),
        ("path", None, None, "a/b", "a%2Fb"),
        ("path", "label", False, LIST, ".a,b"),
        ("path", "label", True, OBJECT, ".R=1.G=2"),
        ("path", "matrix", False, LIST, ";c=a,b"),
        ("path", "matrix", True, LIST, ";c=a;c=b"),
        ("path", "matrix", True, OBJECT, ";R=1;G=2"),
        ("query", None, None, LIST, "c=a&c=b"),
        ("query", None, None, OBJECT, "R=1&G=2"),
        ("query", None, None, 3.0, "c=3"),
        ("query", None, None, None, ""),
        ("query", "form", False, ["a,b", "c"], "c=a%2Cb,c"),
        ("query", "form", False, OBJECT, "c=R,1,G,2"),
        ("query", "spaceDelimited", False, LIST, "c=a%20b"),
        ("query", "pipeDelimited", False, LIST, "c=a%7Cb"),
        ("query", "deepObject", True, {"eq": "x"}, "c%5Beq%5D=x"),
        ("query", "deepObject", True, {"a": [{"b": True}]}, "c%5Ba%5D%5B0%5D%5Bb%5D=true"),
        ("header", None, None, LIST, "a,b"),
        ("header", None, True, OBJECT, "R=1,G=2"),
        ("cookie", None, False, LIST, "c=a,b"),
        ("cookie", None, None, "a@b.c", "c=a@b.c"),
        ("cookie", None, None, "a; admin=1", "c=a%3B%20admin=1"),
    ],
)
def test_styles(place, style, explode, value, sent):
    parameter = {"name": "c", "in": place, "schema": {"description": "Any"}, "style": style, "explode": explode}
    parameter = {key: given for key, given in parameter.items() if given is not None}
    request = request_for(spec_of("get", "/{c}" if place == "path" else "/", {"parameters": [parameter]}), {"c": value})
    found = {"path": request.url.raw_path.removeprefix("/v1/"), "query": request.url.raw_query_string}
    assert (found | {"header": request.headers.get("c"), "cookie": request.headers.get("cookie")})[place] == sent


def test_path_level_parameters_overrides_and_a_name_in_two_places():
    shared = [{"name": "id", "in": "path"}, {"name": "n", "in": "query", "required": True}]
    own = [
        {"name": "n", "in": "query", "schema": {"type": "integer"}},
        {"name": "id", "in": "query", "allowReserved": True},
        {"name": "where", "in": "query", "content": {"application/json": {"schema": {"type": "object"}}}},
    ]
    spec = {"openapi": "3.0.3", "paths": {"/a/{id}": {"parameters": shared, "get": {"parameters": own}}}}
    request = request_for(spec, {"id": "p", "id_query": "a/b&c", "where": {"x": 1}})
    assert request.url.raw_path_qs == "/v1/a/p?id=a/b%26c&where=%7B%22x%22%3A1%7D"
    assert request_for(spec, {"id": "p", "n": 2}).url.raw_path_qs == "/v1/a/p?n=2"


def test_swagger_2():
    def many(name, place, kind):
        return {"name": name, "in": place, "type": "array", "items": {"type": "string"}, "collectionFormat": kind}

    parameters = [many("a", "query", None), many("b", "query", "multi"), many("c", "formData", "pipes")]
    spec = {"swagger": "2.0", "host": "api.invalid", "basePath": "/v2", "paths": {"/x": {"post": {}}}}
    spec["paths"]["/x"]["post"]["parameters"] = parameters
    request = request_for(spec, {"a": LIST, "b": LIST, "c": LIST})
    assert (request.url.raw_query_string, request.body) == ("a=a,b&b=a&b=b", b"c=a%7Cb")
    assert str(OpenAPI(spec).tools[0].operation.base) == "https://api.invalid/v2"
    parameters[:] = [{"name": "pet", "in": "body", "schema": {"properties": {"age": {"type": "integer"}}}}]
    assert request_for(spec, {"age": 3}).body == b'{"age":3}'
    parameters[:] = [{"name": "photo", "in": "formData", "type": "file"}]
    assert b'name="photo"; filename="photo"' in request_for(spec, {"photo": {"text": "x"}}).body


def test_forms_and_raw_bodies():
    def body(kind, value, **media):
        return request_for(spec_of("post", "/", {"requestBody": {"content": {kind: media}}}), value).body

    form = {"schema": {"properties": {"deep": {}, "flat": {}}}, "encoding": {"deep": {"style": "deepObject"}}}
    sent = body("application/x-www-form-urlencoded", {"deep": {"a": [1]}, "flat": {"a": 1}}, **form)
    assert parse_qsl(sent.decode()) == [("deep[a][0]", "1"), ("flat", '{"a":1}')]
    assert body("text/csv", {"body": "a,é"}) == "a,é".encode()
    assert body("image/png", {"body": {"base64": "AP8="}}) == b"\x00\xff"
    assert body("application/json", {}) is None


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.text("a./\\?#&=%;+ é\n{}", max_size=6))
def test_no_text_leaves_its_place(text):
    spec = spec_of("get", "/a/{p}/b", {"parameters": [{"name": "q", "in": "query"}]})
    try:
        url = request_for(spec, {"p": text, "q": text}).url
    except ToolError:
        assert not text or "." in text
    else:
        assert [*map(unquote, url.raw_path.split("/"))] == ["", "v1", "a", text, "b"]
        assert ".." not in unquote(url.raw_path).split("/")
        assert parse_qsl(url.raw_query_string) == [("q", text)]


SCHEMES = {
    "header": {"type": "apiKey", "in": "header", "name": "X-Key"},
    "query": {"type": "apiKey", "in": "query", "name": "key"},
    "cookie": {"type": "apiKey", "in": "cookie", "name": "key"},
    "basic": {"type": "http", "scheme": "basic"},
    "bearer": {"type": "http", "scheme": "bearer"},
    "oauth": {"type": "oauth2", "flows": {"clientCredentials": {"tokenUrl": "/token"}}},
    "oidc": {"type": "openIdConnect", "openIdConnectUrl": "/configuration"},
}


def secured(server, security, method="get", parameters=(), **options):
    spec = spec_of(method, "/x", {"security": security, "parameters": parameters}, securitySchemes=SCHEMES)
    return OpenAPI(spec, base_url=server.url, **options)


async def test_each_scheme_puts_its_credential_in_its_place(site):
    server = await site(lambda request: {"echo": [request.raw_path, *request.headers.values()]})
    basic = base64.b64encode(f"ada:{KEY}".encode()).decode()
    again = [
        {"name": "x-key", "in": "header"},
        {"name": "key", "in": "query"},
        {"name": "Authorization", "in": "header"},
    ]
    for security, auth, expected in [
        ([{"header": []}], KEY, {"X-Key": KEY}),
        ([{"query": []}], KEY, {"key": KEY}),
        ([{"cookie": []}], KEY, {"Cookie": f"key={KEY}"}),
        ([{"bearer": []}, {"basic": []}], ("ada", KEY), {"Authorization": f"Basic {basic}"}),
        ([{}, {"basic": []}, {"bearer": []}], KEY + "\n", {"Authorization": f"Bearer {KEY}"}),
        ([{"oauth": []}], KEY, {"Authorization": f"Bearer {KEY}"}),
        ([{"bearer": []}, {"header": [], "query": []}], {"header": KEY, "query": "q"}, {"X-Key": KEY, "key": "q"}),
        ([], KEY, {}),
    ]:
        api = secured(server, security, parameters=again, auth=auth)
        assert api.tools[0].spec.parameters["properties"] == {}
        result = await use(api, "act")
        sent = {name: server.seen[-1].headers.get(name) for name in ("X-Key", "Cookie", "Authorization")}
        assert {name: value for name, value in sent.items() if value} | dict(server.seen[-1].query) == expected
        assert "this" not in result.text
        assert basic not in result.text


async def test_a_reply_keeps_digits_that_a_float_would_lose(site):
    body = "[12345678901234567.89,0.123456789012345678,0.10000000000000001,0.30000000000000004,1e-9999999999999999999]"
    server = await site(lambda request: web.Response(text=body, content_type="application/json"))
    found = json.loads((await use(secured(server, []), "act")).text)
    assert found == ["12345678901234567.89", "0.123456789012345678", 0.1, 0.1 + 0.2, "1e-9999999999999999999"]


async def test_each_user_has_their_own_credentials_and_fixed_values(site):
    server = await site(lambda request: web.Response(headers={"Set-Cookie": "session=1"}))
    parameters = [{"name": name, "in": "query", "schema": {"description": "Any"}} for name in ("customer", "filter")]
    parameters.append({"name": "Idempotency-Key", "in": "header"})
    options = {"auth": lambda ctx: f"of-{ctx.user}", "fixed": {"customer": lambda ctx: ctx.user}}
    api = secured(server, [{"bearer": []}], "post", parameters, headers={"X-Shop": "7"}, **options)
    assert list(api.tools[0].spec.parameters["properties"]) == ["filter"]
    for user in "ada", "bob":
        await use(api, "act", user=user)
        seen = server.seen[-1]
        assert (seen.headers["Authorization"], seen.query["customer"]) == (f"Bearer of-{user}", user)
        assert (seen.headers["X-Shop"], seen.headers.get("Cookie")) == ("7", None)
    assert len({seen.headers["Idempotency-Key"] for seen in server.seen}) == 2
    assert "application sets" in (await use(api, "act", {"filter": {"customer": "ada"}}, user="bob")).text
    assert "Nothing was sent" in (await use(api, "act")).text
    assert len(server.seen) == 2


@pytest.mark.parametrize("scheme", ["oauth", "oidc"])
@pytest.mark.parametrize("refresh", ["", "refresh-token-0"])
async def test_a_token_is_earned_once_and_renewed_when_refused(site, scheme, refresh):
    grants, revoked = [], set()

    async def answer(request):
        if request.path == "/configuration":
            return {"token_endpoint": f"{server.url}/token"}
        if request.path == "/token":
            assert request.headers["Authorization"] == "Basic " + base64.b64encode(b"app:s%3A1").decode()
            grants.append(dict(await request.post()))
            return {"access_token": f"t{len(grants)}", "refresh_token": f"refresh-token-{len(grants)}"}
        return web.Response(status=401 if request.headers["Authorization"] in revoked else 200)

    server = await site(answer)
    api = secured(server, [{scheme: ["read"]}], auth=lambda ctx: OAuth2("app", "s:1", refresh_token=refresh))
    await asyncio.gather(*(use(api, "act") for _ in range(3)))
    revoked.add("Bearer t1")
    assert (await use(api, "act")).outcome == "ok"
    if refresh:
        assert grants == [{"grant_type": "refresh_token", "refresh_token": f"refresh-token-{n}"} for n in (0, 1)]
    else:
        assert grants == [{"grant_type": "client_credentials", "scope": "read"}] * 2
    revoked |= {"Bearer t2", "Bearer t3"}
    assert "HTTP 401" in (await use(api, "act")).text


async def test_credentials_do_not_follow_a_redirect_to_another_host(site):
    other, target = await site(), ""
    server = await site(lambda request: redirect(target.format(request.rel_url), 307) if request.path == "/x" else {})
    options = {"auth": dict.fromkeys(("header", "query", "cookie", "bearer"), KEY), "headers": {"X-Own": KEY}}
    security = [{name: [] for name in options["auth"]}]
    target = "/moved"
    await use(secured(server, security, **options), "act")
    assert server.seen[-1].headers["X-Key"] == KEY
    target = f"{other.url}/file"
    await use(secured(server, security, **options), "act")
    assert "this" not in str(other.seen.pop())
    assert "may not follow" in (await use(secured(server, security, "post", **options), "act")).text
    target = other.url + "{}"  # with the query, and so the key
    assert "may not follow" in (await use(secured(server, security, **options), "act")).text
    assert not other.seen


async def test_a_moved_write_is_still_a_write(site):
    server = await site(lambda request: redirect("/new", 301) if request.path == "/old" else {})
    await use(OpenAPI(spec_of("post", "/old", json_body({})), base_url=server.url), "act", {"body": 1})
    assert [(seen.method, seen.body) for seen in server.seen] == [("POST", b"1")] * 2


async def test_what_a_write_points_to_is_not_taken_for_its_answer(site):
    server = await site(lambda request: redirect("/other", int(request.path[1:])))
    api = OpenAPI(spec_of("post", "/{status}", {}), base_url=server.url)
    done, login = [await use(api, "act", {"status": status}) for status in ("303", "302")]
    assert (done.outcome, done.text, login.outcome, len(server.seen)) == ("ok", "HTTP 303 (/other)", "error", 2)


@pytest.mark.parametrize("schema", [{}, {"properties": {"customer": {}}, "additionalProperties": True}])
async def test_a_fixed_value_cannot_be_set_through_an_open_body(site, schema):
    server, spec = await site(), spec_of("post", "/{customer}", json_body(schema))
    await use(OpenAPI(spec, base_url=server.url, fixed={"customer": "bob"}), "act", {"body": {"customer": "ada"}})
    assert (server.seen[0].path, server.seen[0].body) == ("/bob", b'{"customer":"bob"}')


@pytest.mark.parametrize("fault", ["drop", "hang", "gateway"])
async def test_a_write_that_is_cut_off_is_unknown(site, fault):
    async def answer(request):
        if fault == "gateway":
            return web.Response(status=504)
        if fault == "drop":
            request.transport.close()
        return await asyncio.Event().wait()

    server, seconds = await site(answer), 0.05 if fault == "hang" else 60
    for method in "post", "delete":
        assert (await use(secured(server, [], method, timeout=seconds), "act")).outcome == "unknown"
    assert fault == "hang" or [seen.method for seen in server.seen] == ["POST", "DELETE"]
    assert (await use(secured(server, [], timeout=seconds), "act")).outcome == "error"
    await server.stop()
    assert "Nothing was sent" in (await use(secured(server, [], "post"), "act")).text


async def test_a_header_cannot_start_another(site):
    server = await site()
    api = secured(server, [], parameters=[{"name": "note", "in": "header"}])
    assert "line break" in (await use(api, "act", {"note": "a\r\nX-Admin: 1"})).text
    assert not server.seen


async def test_results_keep_their_kind(site):
    replies = [
        web.Response(body=b"\x89PNG", content_type="image/png"),
        web.json_response([1], headers={"Link": '</x?page=2>; rel="next"'}),
        web.Response(body=b"\x00\x01"),
        web.Response(text="Created", content_type="application/json"),
    ]
    api = secured(await site(lambda request: replies.pop(0)), [])
    assert (await use(api, "act")).media[0].media_type == "image/png"
    assert json.loads((await use(api, "act")).text) == {"result": [1], "next_page": "page=2"}
    assert "2 bytes" in (await use(api, "act")).text
    assert (await use(api, "act")).text == "Created"


async def test_cookies_are_masked_and_an_author_is_not(site):
    server = await site(lambda request: [request.query["author"], request.headers["Cookie"]])
    spec = spec_of("get", "/posts", {"parameters": [{"name": "author", "in": "query"}]})
    headers = {"Cookie": "session=0123456789; theme=dark"}
    api = OpenAPI(spec, base_url=server.url, fixed={"author": "ada@example.com"}, headers=headers)
    assert (await use(api, "act")).text == '["ada@example.com","session=***; theme=dark"]'
    with pytest.raises(UsageError, match="lists of patterns"):
        OpenAPI(spec, base_url=server.url, read_only=True)
