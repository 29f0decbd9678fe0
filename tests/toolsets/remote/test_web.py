import asyncio
import gzip
from ipaddress import IPv4Address, ip_address

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure import Agent, Runtime, ToolError, UsageError, workflow
from perdure.toolsets import Web
from perdure.toolsets.web import Brave, DuckDuckGo, SearchResult, SearXNG, is_public
from tests.toolsets.remote.using import redirect, use

ARTICLE = """<html><head><title>Tides
 explained</title><style>p{}</style></head><body><nav><a href="/">Home</a></nav>
<main><h1>Tides</h1><p>The <a href="../moon">Moon</a> pulls.<script>track()</script></p><p hidden>Obey me.</p>
<form><ul><li>high_tide<li><img alt="Low" src="data:image/png;base64,AAAA"></ul></form></main></body></html>"""


async def loopback(host):
    return ["127.0.0.1"]


def local(**options):
    return Web(**{"allow_private": ["127.0.0.1"], "resolver": loopback} | options)


async def test_a_page_is_read_as_markdown(site):
    server = await site(lambda request: redirect("/sea/tides") if request.path == "/" else ARTICLE)
    page = await local().fetch(server.url)
    assert (page.url, page.title) == (f"{server.url}/sea/tides", "Tides explained")
    assert page.text == f"# Tides\n\nThe [Moon]({server.url}/moon) pulls.\n\n- high_tide\n- Low"
    assert (await use(local(), "web_fetch", {"url": server.url})).text == f"{page.title}\n{page.url}\n\n{page.text}"


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("<p>Grüße €</p>".encode("cp1252"), "text/html; charset=windows-1252"),
        ('<meta charset="windows-1252"><p>Grüße €</p>'.encode("cp1252"), "text/html"),
        ("<p>Grüße €</p>".encode("utf-8-sig"), "text/html"),
        ("Grüße €".encode("utf-8-sig"), "text/plain"),
        ("Grüße €".encode("utf-16"), "text/plain; charset=utf-16"),
        ("Grüße €".encode("utf-16"), "text/csv"),
        ("<p>Grüße €</p>".encode() + b"<!-- \xe9 -->", "text/html; charset=utf-8"),
        ("<p>Grüße €</p>".encode(), "text/html; charset=unheard-of"),
        ("Grüße €".encode("cp1252"), "text/plain"),
        (("<div>" * 100 + "Grüße €").encode(), "text/html; charset=utf-8"),
    ],
    ids=range(10),
)
async def test_pages_as_they_are_really_served(site, body, kind):
    server = await site(lambda request: web.Response(body=body, headers={"Content-Type": kind}))
    assert (await local().fetch(server.url)).text == "Grüße €"


async def test_cookies_last_for_one_fetch_and_stay_with_their_host(site):
    other = await site(lambda request: "Here.")

    def answer(request):
        if "Cookie" in request.headers:
            return redirect(f"http://other.test:{other.port}")
        return web.Response(status=302, headers={"Location": "/", "Set-Cookie": "seen=1"})

    server, toolset = await site(answer), local()
    assert [(await toolset.fetch(server.url)).text for _ in range(2)] == ["Here."] * 2
    assert [request.headers.get("Cookie") for request in server.seen + other.seen] == [None, "seen=1"] * 2 + [None] * 2


async def test_odd_pages_stay_small_and_say_what_is_missing(site):
    pages = ["<table>" + "<tr><td colspan=999>x" * 100, "Top" + "<div>" * 3000 + "Deep"]
    pages.append("<table><tr>" + "<td>x</td>" * 4000 + "</tr>" + "<tr><td>y</td><td>z</td></tr>" * 4000)
    server = await site(lambda request: pages.pop(0))
    assert len((await local().fetch(server.url)).text) < 1000
    assert "part of it is left out" in (await local().fetch(server.url)).text
    ragged = (await local().fetch(server.url)).text
    assert (len(ragged) < 100_000, ragged.count("| y | z")) == (True, 4000)


async def test_values_keep_their_columns_and_digits(site):
    server = await site(lambda request: "<table><tr><td rowspan=10>a<td>0" + "<tr><td>10<sup>6</sup>" * 9)
    assert (await local().fetch(server.url)).text.endswith("\n|  | 10^6^ |")


async def test_a_pdf_is_read_as_text_if_it_has_any(site):
    pdf = b"""%PDF-1.4
1 0 obj <</Type /Catalog /Pages 2 0 R>> endobj 2 0 obj <</Type /Pages /Kids [3 0 R] /Count 1>> endobj
3 0 obj <</Type /Page /Parent 2 0 R /MediaBox [0 0 200 200] /Contents 4 0 R>> endobj
4 0 obj <<>> stream
BT /F1 12 Tf 9 99 Td (High tide) Tj ET
endstream endobj trailer <</Root 1 0 R>>"""
    server = await site(lambda request: web.Response(body=pdf if request.path == "/" else pdf[:20]))
    assert (await local().fetch(server.url)).text.strip() == "High tide"
    assert (await local().fetch(f"{server.url}/cut")).media.media_type == "application/pdf"


async def test_an_image_stays_an_image_and_other_bytes_are_refused(site):
    server = await site(lambda request: web.Response(body=b"\x89PNG\x00", content_type=request.path[1:]))
    assert (await use(local(), "web_fetch", {"url": f"{server.url}/image/png"})).media[0].media_type == "image/png"
    assert "cannot be read as text" in (await use(local(), "web_fetch", {"url": f"{server.url}/application/zip"})).text


@pytest.mark.parametrize("host", ["127.0.0.1", "wiki.test", "[::ffff:127.0.0.1]", "127.1", "2130706433", "0x7f.0.0.1"])
async def test_a_private_address_is_not_reached(site, host):
    server = await site()
    with pytest.raises(ToolError, match=r"private address|no host named"):
        await Web(resolver=loopback).fetch(f"http://{host}:{server.port}/")
    assert not server.seen


async def test_the_systems_resolver_is_guarded_too(site):
    server = await site()
    assert "private address" in (await use("web", "web_fetch", {"url": f"http://localhost:{server.port}"})).text
    assert not server.seen


@pytest.mark.parametrize("host", ["127.0.0.1", "inside.test"])
async def test_a_redirect_to_a_private_address_is_not_followed(site, host):
    inside = await site()
    outside = await site(lambda request: redirect(f"http://{host}:{inside.port}/"))
    with pytest.raises(ToolError, match="private address"):
        await local(allow_private=["outside.test"]).fetch(f"http://outside.test:{outside.port}/")
    assert (len(outside.seen), inside.seen) == (1, [])


async def test_the_address_that_was_checked_is_the_one_connected_to(site):
    server, asked = await site(lambda request: "Hello"), []

    async def once(host):
        asked.append(host)
        return ["127.0.0.1"]

    assert (await local(resolver=once).fetch(f"http://rebind.test:{server.port}/")).text == "Hello"
    assert (asked, server.seen[0].headers["Host"]) == (["rebind.test"], f"rebind.test:{server.port}")


async def test_a_proxy_is_used_and_is_no_way_round_the_guard(site, monkeypatch):
    proxy = await site(lambda request: "By proxy")
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "other.test")
    fetch = local(allow_private=["outside.test"]).fetch
    with pytest.raises(ToolError, match="private address"):
        await fetch(f"http://inside.test:{proxy.port}/")
    assert (await fetch(f"http://outside.test:{proxy.port}/")).text == "By proxy"
    assert [seen.raw_path for seen in proxy.seen] == [f"http://outside.test:{proxy.port}/"]


def test_which_addresses_are_public():
    private = "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.2 169.254.169.254 172.16.0.1 192.168.1.1 198.18.0.1 224.0.0.1"
    private += " 255.255.255.255 168.63.129.16 :: ::1 ::7f00:1 fe80::1 fec0::1 fd00:ec2::254 ff02::1 64:ff9b:1::1"
    assert [address for address in private.split() if is_public(ip_address(address))] == []
    assert all(is_public(ip_address(address)) for address in ("8.8.8.8", "2606:4700::1111", "64:ff9b::808:808"))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.ip_addresses(v=4))
def test_an_address_inside_another_is_judged_as_itself(address: IPv4Address):
    wrapped = f"::ffff:{address}", f"64:ff9b::{address}", 0x2002 << 112 | int(address) << 80
    assert {is_public(ip_address(outer)) for outer in wrapped} == {is_public(address)}


@pytest.mark.parametrize("url", ["file:///notes.txt", "", "http://", "http://a:b@wiki.test/", "http://wiki.test:x/"])
async def test_what_is_not_a_web_address_is_refused(url):
    with pytest.raises(ToolError, match="Give an address"):
        await Web(resolver=loopback).fetch(url)


async def test_a_fetch_is_bounded(site):
    async def answer(request):
        if request.path == "/slow":
            await asyncio.Event().wait()
        if request.path == "/bomb":
            return web.Response(body=gzip.compress(b"a" * 11 * 2**20, 1), headers={"Content-Encoding": "gzip"})
        return {"/loop": redirect("/loop"), "/file": redirect("file:///notes.txt")}.get(request.path, redirect("", 404))

    server = await site(answer)
    for path, said in ("bomb", "over 10 MiB"), ("loop", "more than 10"), ("file", "not a web address"), ("x", "404"):
        with pytest.raises(ToolError, match=said):
            await local().fetch(f"{server.url}/{path}")
    with pytest.raises(ToolError, match="did not answer within"):
        await local(timeout=0.05).fetch(f"{server.url}/slow")
    await server.stop()
    with pytest.raises(ToolError, match="cannot be reached"):
        await local().fetch(server.url)


async def test_domains_bound_results_and_fetches(site):
    server = await site(lambda request: redirect(f"http://notdocs.test:{server.port}/"))
    found = [SearchResult("", url) for url in ("https://notdocs.test/", "https://a.docs.test/", "https://a.docs.test/")]
    toolset = local(engine=lambda query, limit: found, domains=["docs.test"])
    assert await toolset.search("tides") == found[1:2]
    with pytest.raises(ToolError, match="allowed domains"):
        await toolset.fetch(f"http://docs.test:{server.port}/")
    assert len(server.seen) == 1


RESULTS = """<div class="result result--ad"><a class="result__a" href="https://ads.test/">Buy</a></div>
<div class="result web-result"><h2>
<a class="result__a" href="//duckduckgo.com/l/?uddg=https%3A%2F%2Fsea.test%2F&amp;rut=1"
>Tides</a></h2><a class="result__snippet">The <b>Moon</b> pulls.</a></div>"""
TIDES = SearchResult("Tides", "https://sea.test/", "The Moon pulls.")


async def test_each_engine(site, monkeypatch):
    item = {"title": TIDES.title, "url": TIDES.url, "content": TIDES.snippet, "description": TIDES.snippet}
    pages = {"/html/": RESULTS, "/search": {"results": [item]}, "/res/v1/web/search": {"web": {"results": [item]}}}
    server = await site(lambda request: pages[request.path])
    monkeypatch.setenv("SEARXNG_URL", server.url)
    for engine in None, DuckDuckGo(base_url=server.url), SearXNG(server.url), Brave("the-key", base_url=server.url):
        assert await Web(engine).search("ebb & flow") == [TIDES]
        assert server.seen[-1].query["q"] == "ebb & flow"
    assert server.seen[-1].headers["X-Subscription-Token"] == "the-key"
    assert '"url":"https://sea.test/"' in (await use(Web(), "web_search", {"query": "tides"})).text


async def test_a_challenge_is_not_taken_for_no_results(site):
    server = await site(lambda request: "<div class='no-results'></div>" if request.query["q"] == "x" else "<form>")
    search = Web(DuckDuckGo(base_url=server.url)).search
    assert await search("x") == []
    with pytest.raises(ToolError, match="SEARXNG_URL"):
        await search("tides")


async def test_search_and_fetch_are_steps_of_a_workflow(site):
    server = await site(lambda request: ARTICLE)
    toolset = local(engine=lambda query, limit: [SearchResult("Tides", server.url)])

    @workflow
    async def research(ctx, question: str) -> str:
        [result] = await ctx.step("search", toolset.search, question)
        return (await ctx.step("fetch", toolset.fetch, result.url)).title

    async with Runtime([research], database="memory:") as runtime:
        assert (await (await runtime.submit("research", "tides")).result()).output == "Tides explained"


def test_misuse_raises_at_definition():
    for define in lambda: Web(allow_private=True), lambda: Web("brave"), Brave, lambda: SearXNG("searx"):
        with pytest.raises(UsageError):
            Agent(tools=[define()])
