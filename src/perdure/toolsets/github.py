"""GitHub's REST API: search, read, create and comment. What a model names can never become another route."""

import os
import re
import time
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field
from yarl import URL

from perdure import Context, Tool, ToolError
from perdure.agent.tools import Approval
from perdure.toolsets.selection import Selection
from perdure.toolsets.service import PerRun, Response, Service, base_of, for_run, paged

Repository = Annotated[str, Field(description="As owner/name.")]
Limit = Annotated[int, Field(ge=1, le=1_000)]  # a search gives no more than that
_FIELDS = ("full_name", "number", "title", "state", "description", "path", "type", "size", "stargazers_count")
_FIELDS_OF_CHANGES = ("filename", "status", "patch")


def _asked_to_wait(response: Response) -> float | None:
    """In the order that GitHub gives: `retry-after`, the primary limit's reset, and a minute for a secondary one."""
    headers = response.headers
    if response.status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdigit():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0" and headers.get("x-ratelimit-reset", "").isdigit():
        return max(int(headers["x-ratelimit-reset"]) - time.time(), 0) + 1
    return 60 if response.status == 429 or "rate limit" in response.text else None


class GitHub:
    """Tools whose names start with `github_`.

    Args:
        token: Or a function of the context that gives each user's. The default is `GITHUB_TOKEN`.
        repositories: If given, patterns such as "acme/*" for the only ones that the agent may use.
        approval: What creating and commenting need.
        read_only: Leaves those tools out.
        base_url: For GitHub Enterprise Server, https://HOST/api/v3.
    """

    def __init__(
        self,
        token: PerRun[str | None] = None,
        *,
        repositories: Iterable[str] | None = None,
        approval: Approval = True,
        read_only: bool = False,
        base_url: str = "https://api.github.com",
    ) -> None:
        self._token = os.environ.get("GITHUB_TOKEN") if token is None else token
        self._base, self._service = base_of(base_url, "GitHub"), Service(wait=_asked_to_wait)
        self._repositories = Selection(repositories, ())
        reading = self.search, self.list_issues, self.read_issue, self.read_changes, self.read_file
        writing = () if read_only else (self.create_issue, self.create_pull_request, self.comment)
        self.tools = [Tool(method, name=f"github_{method.__name__}", idempotent=True) for method in reading]
        # GitHub asks that writes are not sent side by side.
        self.tools += [Tool(m, name=f"github_{m.__name__}", approval=approval, sequential=True) for m in writing]

    async def search(
        self,
        ctx: Context,
        query: str,
        kind: Literal["issues", "pull_requests", "repositories", "code"] = "issues",
        limit: Limit = 20,
    ) -> dict[str, Any]:
        """Search GitHub.

        Args:
            query: Words and qualifiers, as in `crash repo:acme/shop is:open label:bug`.
        """
        route = {"pull_requests": "issues"}.get(kind, kind)
        if route == "issues" and not re.search(r"\b(is|type):(issue|pr|pull-request)\b", query):
            query += " is:issue" if kind == "issues" else " is:pull-request"  # some tokens are refused without
        only, *others = self._repositories.include or ["*"]
        if not (others or only.startswith("*") or re.search(r"\b(repo|org|user):", query)):
            query += f" user:{only.partition('/')[0]}" if "*" in only else f" repo:{only}"
        found, more = await self._list(ctx, (self._base / "search" / route).with_query(q=query), limit)
        allowed = [item for item in found if self._repositories.takes(_repository_of(item))]
        return {"results": [_brief(item) | {"repository": _repository_of(item)} for item in allowed], "more": more}

    async def list_issues(
        self, ctx: Context, repository: Repository, state: Literal["open", "closed", "all"] = "open", limit: Limit = 30
    ) -> dict[str, Any]:
        """List a repository's issues and pull requests, newest first."""
        found, more = await self._list(ctx, self._url(repository, "issues").with_query(state=state), limit)
        return {"results": [*map(_brief, found)], "more": more}

    async def read_issue(self, ctx: Context, repository: Repository, number: int, comments: Limit = 100) -> Any:
        """Read an issue or a pull request, with up to this many of its comments."""
        url = self._url(repository, f"issues/{number}")
        issue = (await self._send(ctx, url)).json()
        found, more = await self._list(ctx, url / "comments", comments) if issue.get("comments") else ([], False)
        said = [_brief(comment) | {"body": comment.get("body")} for comment in found]
        return _brief(issue) | {"body": issue.get("body"), "comments": said, "more": more}

    async def read_changes(self, ctx: Context, repository: Repository, number: int, limit: Limit = 100) -> Any:
        """Read the diff of a pull request, file by file."""
        found, more = await self._list(ctx, self._url(repository, f"pulls/{number}/files"), limit)
        return {"files": [{key: file.get(key) for key in _FIELDS_OF_CHANGES} for file in found], "more": more}

    async def read_file(self, ctx: Context, repository: Repository, path: str = "", ref: str | None = None) -> Any:
        """Read a file, or list a directory.

        Args:
            ref: A branch, a tag or a commit. The default is the default branch.
        """
        url = self._url(repository, f"contents/{path.strip('/')}").with_query({"ref": ref} if ref else None)
        response = await self._send(ctx, url, accept="application/vnd.github.raw+json")
        text = response.text
        if response.media_type == "application/json" and text.startswith("[") and '"git_url"' in text:
            return [*map(_brief, response.json())]
        if "\x00" in text:
            raise ToolError(f"{path} is not text.")
        return text

    async def create_issue(
        self, ctx: Context, repository: Repository, title: str, body: str = "", labels: tuple[str, ...] = ()
    ) -> dict[str, Any]:
        """Open an issue. The body is Markdown."""
        return await self._create(ctx, self._url(repository, "issues"), title=title, body=body, labels=list(labels))

    async def create_pull_request(
        self, ctx: Context, repository: Repository, title: str, head: str, base: str, body: str = ""
    ) -> dict[str, Any]:
        """Open a pull request to merge the branch `head` into the branch `base`."""
        return await self._create(ctx, self._url(repository, "pulls"), title=title, head=head, base=base, body=body)

    async def comment(self, ctx: Context, repository: Repository, number: int, body: str) -> dict[str, Any]:
        """Comment on an issue or a pull request, in Markdown."""
        return await self._create(ctx, self._url(repository, f"issues/{number}/comments"), body=body)

    def _url(self, repository: str, path: str) -> URL:
        route = f"repos/{repository}/{path}".rstrip("/")
        if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository, re.ASCII) or {".", ".."} & set(route.split("/")):
            raise ToolError("Give the repository as owner/name, and a path without '.' or '..'.")
        if not self._repositories.takes(repository):
            raise ToolError(f"Only these repositories may be used: {', '.join(self._repositories.include)}.")
        return self._base / route

    async def _create(self, ctx: Context, url: URL, **fields: Any) -> dict[str, Any]:
        return _brief((await self._send(ctx, url, fields)).json())

    async def _list(self, ctx: Context, url: URL, limit: int) -> tuple[list[Any], bool]:
        async def page(link: URL | None) -> tuple[list[Any], URL | None]:
            if link and link.origin() != url.origin():
                raise ToolError("The next page is on another host, where the token may not go. Check base_url.")
            response = await self._send(ctx, link or url.update_query(per_page=min(limit, 100)))
            found = response.json()
            return found["items"] if isinstance(found, dict) else found, response.next

        return await paged(page, limit)

    async def _send(
        self, ctx: Context, url: URL, body: Any = None, accept: str = "application/vnd.github+json"
    ) -> Response:
        headers = {"Accept": accept, "X-GitHub-Api-Version": "2022-11-28", "User-Agent": "Perdure"}
        if token := await for_run(self._token, ctx):
            headers["Authorization"] = f"Bearer {token.strip()}"
        route = url.path.removeprefix(self._base.path.rstrip("/"))
        allowance = "code" if route == "/search/code" else "search" if route.startswith("/search/") else "core"
        method = "GET" if body is None else "POST"
        return await self._service.call(method, url, headers, body, writes=body is not None, allowance=allowance)


def _repository_of(item: dict[str, Any]) -> str:
    name = item.get("repository", item).get("full_name")
    return str(name or item["repository_url"].partition("/repos/")[2])


def _brief(item: dict[str, Any]) -> dict[str, Any]:
    """What a model needs of an object, most of which is links to other routes."""
    brief = {key: item.get(key) for key in _FIELDS} | {
        "author": (item.get("user") or {}).get("login"),
        "labels": [label["name"] for label in item.get("labels", ())],
        "pull_request": "pull_request" in item,
        "updated": item.get("updated_at"),
        "url": item.get("html_url"),
    }
    return {key: value for key, value in brief.items() if value}
