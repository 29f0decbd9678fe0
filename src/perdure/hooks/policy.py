"""Which tool calls run, which are refused and which need a person. The first rule that matches decides."""

from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Literal

from perdure import Abort, Context, Denied, ToolRequest, UsageError, invoke
from perdure.hooks.names import check_spelling, matches
from perdure.hooks.values import check_value, fits

Action = Literal["allow", "deny", "ask"]
Condition = Mapping[str, Any] | Callable[[Context, dict[str, Any]], Any] | None
"""Values that arguments must have, where a string is a glob; or a function of the context and the arguments."""


@dataclass(frozen=True, slots=True)
class Rule:
    action: Action
    tools: tuple[str, ...]
    when: Condition = None
    reason: str | None = None
    of: Literal["operator", "user"] = "operator"

    def __post_init__(self) -> None:
        if not self.tools or not all(isinstance(name, str) for name in self.tools):
            raise UsageError(f"A rule takes tool names or globs, as in {self.action}('refund', 'delete_*').")
        if self.action not in ("allow", "deny", "ask") or self.of not in ("operator", "user"):
            raise UsageError("A policy can 'allow', 'deny' or 'ask', and asks of the 'operator' or the 'user'.")
        if isinstance(self.when, Mapping):
            check_value(self.when)
        elif self.when is not None and not callable(self.when):
            raise UsageError(
                f"`when` takes values, as in {{'to': '*@example.com'}}, or a function, as in "
                f"lambda ctx, arguments: arguments['count'] > 100, and not {self.when!r}."
            )

    @property
    def strictness(self) -> tuple[int, bool]:
        return ("allow", "ask", "deny").index(self.action), self.of == "operator"

    async def matches(self, ctx: Context, request: ToolRequest) -> bool:
        if not matches(self.tools, request):
            return False
        if callable(self.when):
            return bool(await invoke(self.when, ctx, request.arguments))
        return all(self._holds(request, name, wanted) for name, wanted in (self.when or {}).items())

    def _holds(self, request: ToolRequest, name: str, wanted: Any) -> bool:
        arguments, parameters = request.arguments, request.tool.spec.parameters.get("properties", {})
        given = arguments[name] if name in arguments else arguments.get(request.tool.aliases.get(name, name))
        if fits(given, wanted, self.action == "allow"):
            return True
        if request.name not in self.tools:  # a glob may well cover tools that lack it, or have another type for it
            return False
        kind = schema.get("type") if isinstance(schema := parameters.get(name), dict) else None
        if name not in arguments and name not in parameters:
            problem = f"is no parameter of {request.name}"
        elif isinstance(wanted, str) and kind in ("integer", "number", "boolean"):
            problem = f"is never text in {request.name}. Give the value without quotes, or a function as `when`"
        elif isinstance(wanted, list | tuple) and kind in ("string", "integer", "number"):
            if self.action != "allow" or not fits(given, wanted, False):
                return False
            problem = f"is never a list in {request.name}. To allow any of several values, give a set"
        else:
            return False
        raise Abort(f"A policy's rule names {name!r}, which {problem}.", code="usage")


def allow(*tools: str, when: Condition = None) -> Rule:
    """Let these calls through. Any approval that the tool itself asks for is still needed."""
    return Rule("allow", tools, when)


def deny(*tools: str, when: Condition = None, reason: str | None = None) -> Rule:
    """Refuse these calls. The model is told the reason."""
    return Rule("deny", tools, when, reason)


def ask(
    *tools: str, when: Condition = None, reason: str | None = None, of: Literal["operator", "user"] = "operator"
) -> Rule:
    """Hold these calls for approval. The person is told the reason."""
    return Rule("ask", tools, when, reason, of)


class Policy:
    """A hook that applies rules to each tool call, and `otherwise` to one that no rule matches."""

    def __init__(self, *rules: Rule, otherwise: Action = "deny") -> None:
        if not all(isinstance(rule, Rule) for rule in rules):
            raise UsageError("A policy takes rules, as in Policy(allow('read_*'), ask('refund')).")
        self._rules, self._otherwise = rules, Rule(otherwise, ("*",))

    async def around_tool(
        self, ctx: Context, request: ToolRequest, proceed: Callable[[ToolRequest], Awaitable[Any]]
    ) -> Any:
        judged = deepcopy(request.arguments)

        async def recheck(ctx: Context, last: ToolRequest) -> ToolRequest:
            return last if last.arguments == judged else await self._judge(ctx, last)

        return await proceed(replace(await self._judge(ctx, request), rechecks=(*request.rechecks, recheck)))

    async def _judge(self, ctx: Context, request: ToolRequest) -> ToolRequest:
        passed: list[Rule] = []
        for rule in *self._rules, self._otherwise:
            if await rule.matches(ctx, request):
                break
            passed.append(rule)
        if request.name not in rule.tools:
            stricter = tuple(name for other in passed if other.strictness > rule.strictness for name in other.tools)
            check_spelling(stricter, request, f"add {rule.action}({request.name!r}) to the policy")
        if rule.action == "deny":
            raise Denied(f"This call is not allowed, and did not run. {rule.reason or ''}".rstrip())
        if rule.action == "ask":
            needs: Literal[True, "user"] = True if rule.of == "operator" or request.approval is True else "user"
            request = replace(request, approval=needs, reason=rule.reason or request.reason)
        return request
