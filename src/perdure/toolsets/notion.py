"""Notion's API: search, read, create and comment, with pages as Markdown. An id is checked before it joins a URL."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from perdure import Context, Tool, ToolError, UsageError
from perdure.agent.tools import Approval
from perdure.toolsets.service import PerRun, Service, base_of, for_run, paged

Id = Annotated[str, Field(description="Its id or its URL.")]
Limit = Annotated[int, Field(ge=1, le=1_000)]
_VERSION = "2026-03-11"
_TEXT_UNITS, _TEXT_PIECES = 2_000, 100


class Notion:
    """Tools whose names start with `notion_`.

    Args:
        token: Or a function of the context that gives each user's. The default is `NOTION_TOKEN`.
        approval: What creating and commenting need.
        read_only: Leaves those tools out.
    """

    def __init__(
        self,
        token: PerRun[str | None] = None,
        *,
        approval: Approval = True,
        read_only: bool = False,
        base_url: str = "https://api.notion.com",
    ) -> None:
        self._token = os.environ.get("NOTION_TOKEN") if token is None else token
        if not self._token:
            raise UsageError("Notion needs a token. Set NOTION_TOKEN, or pass `token`.")
        self._base, self._service = base_of(base_url, "Notion") / "v1", Service()
        reading = self.search, self.read_page, self.read_comments, self.query
        writing = () if read_only else (self.create_page, self.append, self.comment)
        self.tools = [Tool(method, name=f"notion_{method.__name__}", idempotent=True) for method in reading]
        self.tools += [Tool(m, name=f"notion_{m.__name__}", approval=approval, sequential=True) for m in writing]

    async def search(self, ctx: Context, query: str = "", limit: Limit = 20) -> dict[str, Any]:
        """Find pages and data sources (the tables of databases) by title."""
        found, more = await self._list(ctx, "POST", "search", {"query": query}, limit)
        return {"results": [*map(_brief, found)], "more": more}

    async def read_page(self, ctx: Context, page: Id) -> dict[str, Any]:
        """Read a page's properties, and its content as Markdown."""
        about = await self._send(ctx, "GET", f"pages/{_id(page)}")
        content = await self._send(ctx, "GET", f"pages/{_id(page)}/markdown")
        return _with_properties(about) | {"markdown": content["markdown"], "truncated": content.get("truncated", False)}

    async def read_comments(self, ctx: Context, page: Id, limit: Limit = 100) -> dict[str, Any]:
        """Read the open comments on a page."""
        found, more = await self._list(ctx, "GET", "comments", {"block_id": _id(page)}, limit)
        comments = [
            {"author": _plain(c.get("display_name")), "time": c["created_time"], "text": _plain(c["rich_text"])}
            for c in found
        ]
        return {"results": comments, "more": more}

    async def query(
        self, ctx: Context, data_source: Id, filter: dict[str, Any] | None = None, limit: Limit = 50
    ) -> dict[str, Any]:
        """List the rows of a data source, which notion_search finds.

        Args:
            filter: As in {"property": "Status", "status": {"equals": "Done"}}.
        """
        found, more = await self._list(ctx, "POST", f"data_sources/{_id(data_source)}/query", {"filter": filter}, limit)
        return {"results": [*map(_with_properties, found)], "more": more}

    async def create_page(
        self,
        ctx: Context,
        parent: Id,
        title: str,
        markdown: str = "",
        parent_kind: Literal["page", "data_source"] = "page",
        properties: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Create a page under another, or a row of a data source.

        Args:
            properties: A row's other values, as in {"Status": {"status": {"name": "Done"}}}.
        """
        # Whatever a data source calls its title, that property's id is "title".
        values = {**(properties or {}), "title": {"title": _rich_text(title)}}
        page = {"parent": {f"{parent_kind}_id": _id(parent)}, "properties": values, "markdown": markdown or None}
        return _brief(await self._send(ctx, "POST", "pages", page, writes=True))

    async def append(self, ctx: Context, page: Id, markdown: str) -> str:
        """Add Markdown to the end of a page."""
        change = {"type": "insert_content", "insert_content": {"content": markdown}}
        await self._send(ctx, "PATCH", f"pages/{_id(page)}/markdown", change, writes=True)
        return "Added."

    async def comment(self, ctx: Context, page: Id, text: str) -> dict[str, Any]:
        """Comment on a page."""
        comment = {"parent": {"page_id": _id(page)}, "rich_text": _rich_text(text)}
        return _brief(await self._send(ctx, "POST", "comments", comment, writes=True))

    async def _list(
        self, ctx: Context, method: str, path: str, fields: dict[str, Any], limit: int
    ) -> tuple[list[Any], bool]:
        async def page(cursor: str | None) -> tuple[list[Any], str | None]:
            found = await self._send(ctx, method, path, fields | {"page_size": min(limit, 100), "start_cursor": cursor})
            return found["results"], found["next_cursor"] if found["has_more"] else None

        return await paged(page, limit)

    async def _send(
        self, ctx: Context, method: str, path: str, fields: dict[str, Any] | None = None, *, writes: bool = False
    ) -> Any:
        if not (token := await for_run(self._token, ctx)):
            raise ToolError("This user has not connected Notion.")
        headers = {"Authorization": f"Bearer {token.strip()}", "Notion-Version": _VERSION}
        given = {name: value for name, value in (fields or {}).items() if value is not None}
        url, body = ((self._base / path).with_query(given), None) if method == "GET" else (self._base / path, given)
        return (await self._service.call(method, url, headers, body, writes=writes)).json()


def _id(text: str) -> str:
    """A URL ends in the id, unless `p` names a page that is open over a database."""
    address, _, query = text.strip().partition("#")[0].replace("-", "").lower().partition("?")
    if found := re.search(r"(?:^|&)p=([0-9a-f]{32})", query) or re.search(r"([0-9a-f]{32})/?$", address):
        return found[1]
    raise ToolError(f"{text[:100]!r} is not a Notion id or URL. Find it with notion_search.")


def _rich_text(text: str) -> list[dict[str, Any]]:
    size = _TEXT_UNITS if text.isascii() else _TEXT_UNITS // 2  # an emoji may count as two
    if len(text) > size * _TEXT_PIECES:
        raise ToolError(f"Notion takes at most {size * _TEXT_PIECES:,} characters here. Shorten the text.")
    return [{"text": {"content": text[start : start + size]}} for start in range(0, len(text), size)]


def _plain(value: Any) -> Any:
    """A value without the wrapping that names its type."""
    if isinstance(value, list):
        is_text = all(isinstance(item, dict) and "plain_text" in item for item in value)
        return "".join(item["plain_text"] for item in value) if is_text else [*map(_plain, value)]
    if not isinstance(value, dict):
        return value
    if name := value.get("name") or value.get("resolved_name"):
        return name
    return _plain(value[value["type"]]) if value.get("type") in value else value


def _brief(item: dict[str, Any]) -> dict[str, Any]:
    titles = (value["title"] for value in item.get("properties", {}).values() if value.get("type") == "title")
    title = _plain(item.get("title") or next(titles, None))
    brief = {"kind": item["object"], "id": item["id"], "title": title, "url": item.get("url")}
    if item["object"] == "data_source":  # a filter needs them
        brief["properties"] = {name: value.get("type") for name, value in item.get("properties", {}).items()}
    return {key: value for key, value in brief.items() if value}


def _with_properties(page: dict[str, Any]) -> dict[str, Any]:
    return {"properties": {name: _plain(value) for name, value in page.get("properties", {}).items()}} | _brief(page)
