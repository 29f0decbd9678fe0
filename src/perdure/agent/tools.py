"""Tools, and the sets of them that an agent offers. Misuse raises here, when the agent is defined."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, ValuesView
from contextlib import suppress
from functools import cached_property, partial, partialmethod
from importlib import import_module
from types import FunctionType, MethodType
from typing import Any, Literal, TypedDict, Unpack, overload

from pydantic import ValidationError

from perdure.agent.arguments import aliases_of, has_excluded
from perdure.agent.hooks import methods_of
from perdure.agent.schemas import Schema, checked_schema, describe_function, read_docstring, unstring
from perdure.core.errors import ToolError, UsageError
from perdure.core.ids import check_name
from perdure.core.jsontext import plain
from perdure.core.messages import wire_name
from perdure.core.model import ToolSpec
from perdure.engine.context import Context
from perdure.engine.program import Program, Workflow, as_program
from perdure.engine.signature import Signature, explain, signature_of, validate
from perdure.engine.threads import invoke

Needs = bool | Literal["user"]
"""Whose approval a call needs: an operator's (True), its own user's, or nobody's."""
Approval = Needs | Callable[[Context, dict[str, Any]], Needs | Awaitable[Needs]]


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    parameters: Schema
    approval: Approval
    idempotent: bool
    sequential: bool
    timeout: float
    retries: int
    on_unknown: Literal["tell", "ask"]
    hooks: Iterable[object]


def check_approval(approval: object) -> None:
    if not (isinstance(approval, bool) or approval == "user" or callable(approval)):
        raise UsageError(f"approval must be True, False, 'user' or a function of (ctx, arguments), not {approval!r}.")


def _delegate(input: str) -> None:
    """
    Args:
        input: The whole task. The agent sees nothing else of this conversation.
    """


class Tool:
    """A function, an agent or a workflow that a model may call.

    Args:
        parameters: A JSON Schema, in place of the one made from the function's annotations.
        approval: True for an operator's, "user" for the user's own consent, or a function that returns either.
        idempotent: Safe to run twice. If it is cut off it runs again, with the same `ctx.idempotency_key`.
        sequential: Runs after the calls before it in its round, and before those after it.
        timeout: Seconds for one call. The default is `Limits.tool_seconds`.
        retries: How often an idempotent tool is tried again after an unexpected exception or a timeout.
        on_unknown: After a call was cut off, "tell" the model, or "ask" an operator whether to run it again.
        hooks: They join any agent that is offered this tool, outside its own.
    """

    def __init__(
        self,
        function: Any,
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: Schema | None = None,
        approval: Approval = False,
        idempotent: bool = False,
        sequential: bool = False,
        timeout: float | None = None,
        retries: int = 0,
        on_unknown: Literal["tell", "ask"] = "tell",
        hooks: Iterable[object] = (),
    ) -> None:
        if isinstance(function, Tool):  # or its approval would be lost without a word
            raise UsageError(f"{function!r} is a tool already. For a copy with other options, use tool(...).")
        _check_wrapped(function, name, approval, hooks)
        is_function = callable(function) or isinstance(function, classmethod)
        self.program: Program | None = None if is_function else as_program(function)
        """Set if a call is a child run."""
        self.function: Callable[..., Any] = function
        if self.program:
            self.function = function.function if isinstance(function, Workflow) else _delegate
            name = name or self.program.name
            if not isinstance(function, Workflow):
                description = description or getattr(function, "description", "") or f"Give a task to {name}."
        elif inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError(f"Tool {function!r} is a generator. Return its result, and use ctx.emit for progress.")
        self.name = check_name("tool's name", name or getattr(function, "__name__", None) or self.signature.name)
        if not isinstance(hooks, Iterable):
            raise UsageError("`hooks` must be a list, as in hooks=[my_hook].")
        self.approval, self.idempotent, self.sequential = approval, idempotent, sequential
        self.timeout, self.retries, self.on_unknown, self.hooks = timeout, retries, on_unknown, tuple(hooks)
        self._description, self._problems, self._parameters = description, None, None
        if parameters is not None:
            self._parameters, self._problems = checked_schema(parameters, self.name)
        check_approval(approval)
        for hook in self.hooks:
            if early := methods_of(hook).keys() - {"around_model", "around_tool", "after_run"}:
                raise UsageError(f"A tool's hooks come too late for {min(early)}. Give that hook to the agent.")
        if self.name == "<lambda>":
            raise UsageError("A lambda has no name for the model to call. Use Tool(function, name=...).")
        if retries and not idempotent:
            raise UsageError(
                f"Tool {self.name!r} has retries but may not be safe to repeat. Set idempotent=True or drop retries."
            )
        if on_unknown not in ("tell", "ask") or retries < 0 or (timeout is not None and timeout <= 0):
            raise UsageError(f"Tool {self.name!r} needs on_unknown 'tell' or 'ask', retries >= 0 and a timeout > 0.")
        if self.program and (retries or timeout):
            raise UsageError(f"Tool {self.name!r} is a child run, which may wait for days. Drop timeout and retries.")

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        if instance is None or self.program:
            return self
        bound = copy.copy(self)
        if isinstance(self.function, staticmethod | classmethod):
            bound.function = self.function.__get__(instance, type(instance))
        else:
            bound.function = MethodType(self.function, instance)
        for cached in "signature", "spec":
            vars(bound).pop(cached, None)
        return bound

    @cached_property
    def signature(self) -> Signature:
        return signature_of(self.function)

    @cached_property
    def spec(self) -> ToolSpec:
        signature = self.signature
        if self._parameters is not None:
            return ToolSpec(self.name, self._description or read_docstring(signature.doc)[0], self._parameters)
        key = self.name, self._description
        if key not in signature.derived:
            description, parameters = describe_function(signature)
            signature.derived[key] = ToolSpec(self.name, self._description or description, parameters)
        spec: ToolSpec = signature.derived[key]
        return spec

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The function's names for the parameters that the model knows by other names."""
        return {} if self._problems else aliases_of(self.signature)

    @cached_property
    def excludes(self) -> bool:
        """Whether an argument may have a field that its JSON leaves out."""
        return not self._problems and has_excluded(self.signature)

    def aliased(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Hooks and approvers are shown the function's names, and so they give those back."""
        names = {name: alias for alias, name in self.aliases.items() if name not in self.aliases}
        return {names.get(name, name): value for name, value in arguments.items()}

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Validate a call's arguments and return them as the function takes them. Raises `ToolError`."""
        try:
            return self._bind(arguments)
        except ToolError:
            return self._bind(unstring(self.aliased(arguments), self.spec.parameters, self.spec.parameters))

    def _bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if fixed := self.signature.fixed.intersection(arguments):  # **kwargs would let them through
            raise ToolError(f"There is no argument {min(fixed)!r}. Leave it out and call again.")
        try:
            if not self._problems:
                return validate(self.signature.arguments, arguments)  # type: ignore[no-any-return]
            if not (problems := self._problems(arguments)):
                return plain(arguments)  # type: ignore[no-any-return]
        except ValidationError as error:
            problems = explain(error)
        raise ToolError(f"The arguments are not valid: {problems}. Correct them and call again.")


def _tool_within(wrapper: Any) -> Tool | None:
    """The tool under decorators and partials, which pass on neither its options nor its schema."""
    if callable(wrapper) or isinstance(wrapper, classmethod):
        with suppress(ValueError):  # a client that makes up any attribute seems to be wrapped without end
            wrapper = inspect.unwrap(wrapper)
    if isinstance(wrapper, partial | partialmethod):
        return _tool_within(wrapper.func)
    return wrapper if isinstance(wrapper, Tool) else None


def _check_wrapped(function: Any, name: str | None, approval: Approval, hooks: Iterable[object]) -> None:
    inner = _tool_within(function)
    if inner and (not name or (inner.approval and not approval) or (inner.hooks and not hooks)):
        raise _wrapped(inner)


def _wrapped(inner: Tool) -> UsageError:
    return UsageError(
        f"Tool {inner.name!r} is inside a decorator or a partial, which loses its name, schema and approval. "
        "Put @tool outermost, above the other decorators, or use tool(partial(function, ...), ...)."
    )


@overload
def tool(function: Any, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Any], Tool]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a `Tool`, or a copy of one, with these options. A function that needs none is a tool as it stands."""
    if not function:
        return lambda function: tool(function, **options)
    if not isinstance(function, Tool):
        return Tool(function, **options)
    kept = {name: getattr(function, name) for name in ToolOptions.__optional_keys__ - {"description", "parameters"}}
    kept |= {"description": function.spec.description, "parameters": function._parameters}
    changed = copy.copy(function)
    kept.update(options)
    Tool.__init__(changed, function.program or function.function, **kept)
    parameters = options.get("parameters", function.spec.parameters)
    changed.spec = ToolSpec(changed.name, options.get("description", function.spec.description), parameters)
    return changed


Source = Callable[[Context], Any]
"""A function of the context that gives the tools for the next round."""


def check_source(source: Source) -> Source:
    """Tell a function that gives tools from a tool that was not put in a list."""
    first = next(iter(inspect.signature(source).parameters.values()), None)
    if not first or (first.annotation not in (first.empty, Any) and not signature_of(source).context):
        name = getattr(source, "__name__", "function")
        raise UsageError(f"`tools` must be a list, as in tools=[{name}], or a function of the context that gives one.")
    return source


def expand(things: Iterable[Any]) -> Iterator[Tool | Source]:
    """The tools among what was given to `tools=`, and the toolsets whose tools depend on the run."""
    for thing in things:
        if isinstance(thing, Tool):
            yield thing
        elif isinstance(thing, str):  # the toolsets are a layer above, and are loaded only when asked for
            yield from expand([import_module("perdure.toolsets").named(thing)])
        elif isinstance(thing, FunctionType | MethodType | Workflow) or hasattr(thing, "program"):
            yield Tool(thing)
        elif isinstance(thing, list | tuple | Iterator | ValuesView):
            yield from expand(thing)
        elif isinstance(thing, type):
            raise UsageError(f"{thing.__name__} is a class. Give `tools=` an instance of it.")
        elif (members := getattr(thing, "tools", None)) is not None and not isinstance(members, Tool):
            yield from [members] if callable(members) else expand(members)
        elif methods := _tool_methods(thing):
            yield from methods
        elif callable(thing) or hasattr(thing, "run"):
            yield Tool(thing)
        else:
            raise UsageError(f"{thing!r} is not a tool. Give a function, an agent, or an object with @tool methods.")


async def tools_from(sources: Iterable[Source], ctx: Context) -> list[Tool]:
    tools, left = [], list(sources)
    while left:
        for found in expand([await invoke(left.pop(0), ctx) or ()]):
            tools.append(found) if isinstance(found, Tool) else left.append(found)
    return tools


def _tool_methods(thing: object) -> list[Tool]:
    members = {name: value for owner in reversed(type(thing).__mro__) for name, value in vars(owner).items()}
    for name, value in members.items():
        inner = None if isinstance(value, Tool) else _tool_within(value)
        # One that was defined elsewhere is only kept here for the methods to call.
        if inner and getattr(inner.function, "__qualname__", "").rpartition("<locals>.")[2].endswith(f".{name}"):
            raise _wrapped(inner)
    return [value.__get__(thing) for value in members.values() if isinstance(value, Tool)]


class Toolbox:
    """The tools of one round, found by their own names or by the aliases that a provider was given."""

    def __init__(self, tools: Iterable[Tool], held: "Toolbox | None" = None) -> None:
        """Those `held` back are not offered, and can be called all the same."""
        self.tools, self._held = list(tools), held
        self.specs = [tool.spec for tool in self.tools]
        self.hooks: dict[str, tuple[object, ...]] = dict(held.hooks) if held else {}
        self._by_alias: dict[str, Tool] = {}
        for tool in self.tools:
            alias = wire_name(tool.name)
            if alias in self._by_alias:
                raise UsageError(
                    f"Tools {self._by_alias[alias].name!r} and {tool.name!r} would both be {alias!r} to the model. "
                    "Rename one with tool(function, name=...)."
                )
            self._by_alias[alias] = tool
            if tool.hooks:
                self.hooks[tool.name] = tool.hooks

    def find(self, name: str) -> Tool | None:
        return self._by_alias.get(wire_name(name)) or (self._held.find(name) if self._held else None)

    @cached_property
    def described(self) -> list[dict[str, Any]]:
        return [{"name": s.name, "description": s.description, "parameters": s.parameters} for s in self.specs]

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(tool.name for tool in self.tools).union(self._held.names if self._held else ())
