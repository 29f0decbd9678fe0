"""What the engine runs, and how it finds everything that a program may start."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import Context as Variables
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol, overload

from pydantic import ValidationError

from perdure.core.audience import CLOSED, Access, Approvers, Audience, Secret
from perdure.core.errors import LimitExceeded, UsageError
from perdure.core.ids import check_name
from perdure.core.jsontext import dumps, faithful, plain
from perdure.core.limits import Limits
from perdure.core.messages import content_to_json
from perdure.engine.signature import check_result, explain, has_decimal, signature_of, validate
from perdure.engine.survival import alteration, altered

if TYPE_CHECKING:
    from perdure.engine.context import Context


class Program(Protocol):
    """Anything with a name and a body that is safe to run again from the top.

    It may also have:

    - `related()`: the programs that it starts, which are registered with it
    - `check_input(input)`: refuses a bad input at submit
    - `takes_decimals`: whether an input that comes as JSON text is read with `loads_exactly`
    - `redact(content)`: what to store in place of an input or a message
    - `read_output(data)`: the typed output, from the data of `run.completed`
    - `observers`: functions of the context and each committed event
    - `supply(programs)`: gives an async function of a `Storage`, which adds to that dict the programs that are
      defined at run time, and keeps them up to date. Each of those has this one's name as its `supplied_by`.
    - `audience`, `description`, `capabilities` and `converses` (whether it is an agent): for the HTTP API
    - `internal`: whether it only serves other programs, and so is left out of lists
    """

    @property
    def name(self) -> str: ...
    async def run(self, ctx: "Context", input: Any) -> Any: ...


class HasProgram(Protocol):
    """An `Agent`, whose own `run` is for people to call."""

    @property
    def program(self) -> Program: ...


def as_program(thing: Program | HasProgram) -> Program:
    program: Any = getattr(thing, "program", thing)
    if not isinstance(getattr(program, "name", None), str) or not callable(getattr(program, "run", None)):
        raise UsageError(f"{thing!r} is not an agent or a workflow. Decorate an async function with @workflow.")
    return program  # type: ignore[no-any-return]


def register(programs: dict[str, Program], things: Iterable[Program | HasProgram]) -> None:
    for program in map(as_program, things):
        known = programs.get(check_name("program's name", program.name))
        if known is None:
            programs[program.name] = program
            register(programs, getattr(program, "related", tuple)())
        elif known is not program:
            raise UsageError(f"Two agents or workflows are named {program.name!r}. Rename one.")


def read_output(program: Program | None, completed: dict[str, Any]) -> Any:
    reader = getattr(program, "read_output", None)
    return reader(completed) if reader else plain(completed["output"])


@dataclass(slots=True)
class Scope:
    """The live objects that a family of runs needs, none of which is stored."""

    programs: dict[str, Program]
    deps: Callable[["Context"], Any] | None
    limits: Limits
    variables: Variables
    """The context variables that its runs start from, so that no request's leak into another's run."""
    before_attempt: Callable[["Context"], Awaitable[None]] | None = None
    """For a framework to set the context variables that the run's code will see."""
    open: bool = False
    """Whether programs may join as they are called. Only a family that dies with its process can allow it."""

    def accept(self, name: str, input: Any, what: str = "input") -> Any:
        """An input or a message for the program `name`, as it will be stored."""
        input = faithful(content_to_json(input), what)
        if (size := len((input if isinstance(input, str) else dumps(input)).encode())) > self.limits.input_bytes:
            raise LimitExceeded(
                f"The {what} has {size:,} bytes, and the limit is {self.limits.input_bytes:,}. "
                "Send less, or raise Limits.input_bytes."
            )
        redact = getattr(self.programs.get(name), "redact", None)
        return redact(input) if redact else input

    def first_input(self, name: str, input: Any) -> Any:
        stored, program = self.accept(name, input), self.programs.get(name)
        if check := getattr(program, "check_input", None):
            check(stored)
        if isinstance(program, Workflow) and not hasattr(program, "redact"):
            program.check_unaltered(input, stored)
        return stored


class Workflow:
    """An async function whose steps are journalled. With several parameters, its input is an object of them."""

    internal = False

    def __init__(
        self, function: Callable[..., Awaitable[Any]], name: str | None = None, audience: Audience = CLOSED
    ) -> None:
        self.audience, self.description = audience, (inspect.getdoc(function) or "").partition("\n\n")[0]
        self.function, self.signature = function, signature_of(function)
        self.name = check_name("workflow's name", name or self.signature.name)
        self.__doc__ = function.__doc__
        if not inspect.iscoroutinefunction(function) or self.signature.context is None:
            raise UsageError(f"Workflow {self.name!r} must be an `async def` whose first parameter is `ctx: Context`.")

    def __repr__(self) -> str:
        return f"<workflow {self.name}>"

    async def run(self, ctx: "Context", input: Any = None) -> Any:
        if not hasattr(ctx, "attempt"):  # it was taken for an agent's `run`
            raise UsageError(f"{self.name!r} is a workflow. Give it to a Runtime, and use runtime.submit(it, input).")
        returns = self.signature.returns
        output = plain(returned := await self.function(ctx, **self._steady_arguments(ctx, input)), "output")
        if how := check_result(returns, returned, output, f"workflow {self.name!r}"):
            ctx.attempt.ending = {"altered": how}  # its JSON is right, so only a reader in Python is refused
        return output

    def _steady_arguments(self, ctx: "Context", input: Any) -> dict[str, Any]:
        """A default such as a new UUID differs on each validation, so the first is journalled."""
        first, second = self._arguments(input), self._arguments(input)
        known = ctx.attempt.journal.find("step.completed", "input")
        if not known and (first == second or plain(first, "input") == plain(second, "input")):
            return first
        known = known or ctx.attempt.record("step.completed", {"key": "input", "name": "input", "result": plain(first)})
        return validate(self.signature.arguments, known.data["result"])  # type: ignore[no-any-return]

    @cached_property
    def takes_decimals(self) -> bool:
        return has_decimal(self.signature.arguments)

    def check_input(self, input: Any) -> None:
        self._arguments(input)

    def check_unaltered(self, given: Any, stored: Any) -> None:
        if given == stored:  # it was JSON already
            return
        names, back = self.signature.names, self._arguments(stored)
        given = {names[0]: given} if len(names) == 1 else given if isinstance(given, dict) else {}
        for name in given.keys() & back.keys():
            if how := alteration(given[name], back[name]):
                raise altered(f"input of workflow {self.name!r}", how)

    def input_for(self, arguments: dict[str, Any]) -> Any:
        names = self.signature.names
        return arguments.get(names[0]) if len(names) == 1 else arguments

    def _arguments(self, input: Any) -> dict[str, Any]:
        names = self.signature.names
        arguments = {names[0]: input} if len(names) == 1 else input
        for candidate in (arguments, {}) if input is None else (arguments if names else {},):
            try:
                return validate(self.signature.arguments, candidate)  # type: ignore[no-any-return]
            except ValidationError as error:
                problem = explain(error)
        raise UsageError(f"The input does not fit workflow {self.name!r}: {problem}.", code="bad_input")

    def read_output(self, completed: dict[str, Any]) -> Any:
        returns = self.signature.returns
        if how := completed.get("altered"):
            raise altered(f"output of workflow {self.name!r}", how)
        return validate(returns, completed["output"]) if returns else plain(completed["output"])

    def related(self) -> Iterator[Program | HasProgram]:
        """The agents and workflows that the body names, directly or through functions of its own module."""
        pending, seen = [self.function], set()
        while pending:
            function = inspect.unwrap(pending.pop())
            if function in seen or not inspect.isfunction(function):
                continue
            seen.add(function)
            names = _names(function.__code__)
            values: list[Any] = [function.__globals__[name] for name in names & function.__globals__.keys()]
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # not assigned yet
                    values.append(cell.cell_contents)
            values += [held for holder in values for held in _attributes(holder, names)]
            for value in values:
                # type(), because isinstance would wake lazy proxies such as Django's settings.
                if issubclass(type(value), Workflow) or hasattr(type(value), "program"):
                    if isinstance(getattr(value, "name", None), str):
                        yield value
                elif type(value) is type(function) and value.__module__ == function.__module__:
                    pending.append(value)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _attributes(value: Any, names: set[str]) -> list[Any]:
    """As in `agents.writer`. No property is run."""
    try:
        held = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [held[name] for name in names if name in held]


@overload
def workflow(function: Callable[..., Awaitable[Any]], /) -> Workflow: ...
@overload
def workflow(
    *, name: str | None = None, access: Access = ..., approvers: Approvers | None = None, reveal: Iterable[Secret] = ()
) -> Callable[[Callable[..., Awaitable[Any]]], Workflow]: ...
def workflow(function: Callable[..., Awaitable[Any]] | None = None, /, *, name: str | None = None, **who: Any) -> Any:
    """Make an async function a durable program. `access`, `approvers` and `reveal` are as for an agent."""
    make = partial(Workflow, name=name, audience=Audience.of(**who))
    return make(function) if function else make
