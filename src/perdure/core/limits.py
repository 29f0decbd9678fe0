"""The limits of a runtime. Each is set above real use, and past it comes a quick, clear refusal."""

from dataclasses import dataclass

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
    shutdown_seconds: float = 25
    """How long running tools get to finish when a worker stops."""
