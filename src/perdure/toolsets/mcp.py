"""The tools of MCP servers. Each user has connections of their own, and a call is resent only if it was not run."""

import asyncio
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from os import PathLike, fspath
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

from perdure import Context, Tool, ToolError, UsageError, invoke
from perdure.agent.tool_search import ImportedTool
from perdure.agent.tools import Approval, check_approval
from perdure.core.errors import missing_extra
from perdure.core.jsontext import digest, plain
from perdure.core.model import ToolSpec
from perdure.toolsets.mcp_servers import Server, servers_in
from perdure.toolsets.selection import Selection, matches
from perdure.toolsets.service import PerRun, base_of, for_run, paged

if TYPE_CHECKING:
    from mcp import types

    from perdure.toolsets.mcp_link import Connection, Link

_FRESH_SECONDS, _RETRY_SECONDS, _MOST_TOOLS = 60, 10, 10_000
_log = logging.getLogger("perdure")


class MCP:
    """The tools of a server (a URL, or a command as a list) or of an `mcpServers` configuration (a path or a dict).

    Args:
        servers: The names to take from a configuration. The default is all that are not disabled.
        headers, env: For a URL and for a command. A value may be a function of the context.
        include, exclude: Patterns for tools' names.
        read_only: Patterns for the tools that change nothing. The default is those that say so themselves.
        approval: What the other tools need.
        prefix: Put before each tool's name. In a configuration, the default is the server's name and `_`.
        shared: Whether users with the same credentials share a connection, and so whatever the server keeps for it.
        max_connections: Past this, the one that was used longest ago is closed.
        timeout: Seconds for connecting, and for listing the tools.
    """

    def __init__(
        self,
        source: str | PathLike[str] | Sequence[str | PathLike[str]] | Mapping[str, Any],
        *,
        servers: Sequence[str] | None = None,
        headers: Mapping[str, PerRun[str | None]] | None = None,
        env: Mapping[str, PerRun[str | None]] | None = None,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        read_only: Iterable[str] | None = None,
        approval: Approval = True,
        prefix: str | None = None,
        shared: bool = False,
        max_connections: int = 64,
        timeout: float = 30,
    ) -> None:
        check_approval(approval)
        if not find_spec("mcp"):
            raise missing_extra("MCP", "toolsets")
        if isinstance(source, str) and re.match(r"https?://", source):
            found, prefix = [Server(str(base_of(source, "the MCP server").host), source)], prefix or ""
        elif isinstance(source, str | PathLike | Mapping):
            found = servers_in(source, servers)
        elif command := [fspath(word) for word in source]:
            found, prefix = [Server(re.split(r"[/\\]", command[0])[-1], command=command)], prefix or ""
        else:
            raise UsageError("The command is empty. Give one such as ['python', 'server.py'].")
        own = headers or env or {}
        if own and (len(found) != 1 or callable(own) or (env if found[0].url else headers)):
            raise UsageError(
                "`headers` is a dict for one server with a URL, and `env` for one with a command. "
                "Choose one from a configuration with servers=['name']."
            )
        self._servers = [replace(server, settings={**server.settings, **own}) for server in found]
        self._selection = Selection(include, exclude)
        self._reading = None if read_only is None else Selection(read_only, ())
        self._approval, self._prefix, self._shared = approval, prefix, shared
        self._most, self._seconds = max_connections, timeout
        self._links: dict[tuple[asyncio.AbstractEventLoop, str], Link] = {}
        self._connections: set[Connection] = set()
        self._new_link: type[Link] | None = None

    async def tools(self, ctx: Context) -> list[Tool]:
        """What the servers offer this run's user."""
        links = [await self._link(server, ctx) for server in self._servers]
        if stale := [link for link in links if link.fresh_until < monotonic() or link.tools_changed]:
            await asyncio.gather(*map(self._refresh, stale))
        return [tool for link in links for tool in link.tools]

    async def close(self) -> None:
        """End this event loop's connections and processes. They also end when idle, and with the loop."""
        loop = asyncio.get_running_loop()
        self._links = {key: link for key, link in self._links.items() if key[0] is not loop}
        if own := [connection for connection in list(self._connections) if connection.task.get_loop() is loop]:
            for connection in own:
                connection.close()
            await asyncio.wait([connection.task for connection in own])

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    async def _link(self, server: Server, ctx: Context) -> "Link":
        if not self._new_link:  # the SDK takes most of a second to load, which an application's start should not
            self._new_link = (await invoke(import_module, "perdure.toolsets.mcp_link")).Link
        given = {name: await for_run(value, ctx) for name, value in server.settings.items()}
        server = replace(server, settings={name: str(value) for name, value in given.items() if value is not None})
        loop = asyncio.get_running_loop()
        key = loop, digest([server.name, server.settings, None if self._shared else [ctx.tenant, ctx.user]])
        link = self._links.pop(key) if key in self._links else self._new_link(server, self._seconds, self._connections)
        self._links[key] = link
        if len(self._links) > max(self._most, len(self._servers)):
            owner, _ = oldest = next(iter(self._links))
            connection = self._links.pop(oldest).connection
            if connection and not owner.is_closed():
                owner.call_soon_threadsafe(connection.retire)
        return link

    async def _refresh(self, link: "Link") -> str:
        link.tools_changed = False
        server = next(server for server in self._servers if server.name == link.server.name)
        prefix = f"{server.name}_" if self._prefix is None else self._prefix
        try:
            async with asyncio.timeout(2 * self._seconds):
                listed, _ = await paged(link.list_tools, _MOST_TOOLS)
        except (ToolError, TimeoutError) as error:
            problem = str(error) or f"The MCP server {server.name!r} did not list its tools in time."
            _log.warning("%s", problem)
            # The run goes on. Tools that it knows fail one by one; with none, the model must learn why.
            link.tools = link.tools or [self._stand_in(server, prefix)]
            link.fresh_until = monotonic() + _RETRY_SECONDS
            return problem
        names = [name for tool in listed for name in (tool.name, prefix + tool.name)]
        for pattern in self._selection.exclude if len(self._servers) == 1 and not link.tools else ():
            if not matches([pattern], names):
                _log.warning("`exclude` names %r, which matches no tool of the MCP server %r.", pattern, server.name)
        by_name = {tool.name: tool for tool in listed if self._selection.takes(tool.name, prefix + tool.name)}
        link.tools = [self._tool(server, prefix, tool) for tool in by_name.values()]
        link.fresh_until = monotonic() + _FRESH_SECONDS
        return ""

    def _stand_in(self, server: Server, prefix: str) -> Tool:
        async def reconnect(ctx: Context) -> str:
            if problem := await self._refresh(await self._link(server, ctx)):
                raise ToolError(problem)
            return "It is back, and its tools are listed."

        description = f"The tools of the server {server.name!r} are missing, as it cannot be reached. Try it again."
        # Two servers without a prefix may both be down.
        name = f"{prefix}reconnect" if prefix else f"reconnect_{digest([server.url, server.command])[:6]}"
        return Tool(reconnect, name=name, description=description, idempotent=True)

    def _tool(self, server: Server, prefix: str, listed: "types.Tool") -> Tool:
        hints, name = listed.annotations, prefix + listed.name
        reads = self._reading.takes(listed.name, name) if self._reading else bool(hints and hints.read_only_hint)
        idempotent = reads or bool(not self._reading and hints and hints.idempotent_hint)

        async def call(_context: Context, **arguments: Any) -> Any:
            return await (await self._link(server, _context)).call(listed.name, arguments, writes=not idempotent)

        parameters = {"type": "object", "properties": {}} | plain(listed.input_schema)
        spec = ToolSpec(name, plain(listed.description or listed.title or ""), parameters)
        return ImportedTool(call, spec, approval=not reads and self._approval, idempotent=idempotent)
