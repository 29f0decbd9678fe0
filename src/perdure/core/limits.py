"""The limits of a runtime. Each is set above real use, and past it comes a quick, clear refusal."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Number

from perdure.core.errors import UsageError

JSON_DEPTH = 100
NAME_CHARS = 256


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    input_bytes: int = 48 * 2**20
    """One input or message as JSON. A 32 MiB file fits."""
    child_depth: int = 8
    events_per_run: int = 100_000
    parallel_calls: int = 16
    """Tool calls of one run that execute at the same moment."""
    tool_seconds: float = 600
    tool_result_chars: int = 100_000
    """What the model is shown of one result. The rest is stored, and the model can page through it."""
    person_seconds: float = 30 * 86_400
    """How long an approval or a question stays open."""
    outage_seconds: float = 3_600
    """How long a run keeps trying a provider that is down or rate-limited."""
    runs_per_user: int | None = None
    """Runs that execute at once, over all workers. Those past a cap stay queued, and waiting ones do not count."""
    runs_per_tenant: int | None = None
    runs_per_program: Mapping[str, int] = field(default_factory=dict)
    shutdown_seconds: float = 25
    """How long running tools get to finish when a worker stops."""
    content_seconds: float = 900
    """In metadata-only mode, how long after a run's end its caller can fetch the output, retry it or fork it."""
    conversation_seconds: float = 86_400
    """In metadata-only mode, how long an idle conversation keeps its history."""

    def __post_init__(self) -> None:
        if not isinstance(self.runs_per_program, Mapping):
            raise UsageError("`runs_per_program` gives a number for each name, as in {'report': 10}.")
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "runs_per_program"}
        for name, limit in *given.items(), *self.runs_per_program.items():
            if limit is not None and not isinstance(limit, Number):
                raise UsageError(f"The limit for {name} must be a number, not {limit!r}.")
        caps = self.runs_per_user, self.runs_per_tenant, *self.runs_per_program.values(), self.parallel_calls
        if any(cap is not None and cap < 1 for cap in caps):
            raise UsageError("A limit on concurrency must be at least 1.")

    @property
    def caps_runs(self) -> bool:
        return bool(self.runs_per_user or self.runs_per_tenant or self.runs_per_program)
