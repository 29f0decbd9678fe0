"""A run's retry policy. It is stored with the run, so it applies whichever process ends it."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.core.errors import UsageError


@dataclass(frozen=True, slots=True)
class Retry:
    """Retries a failed run, as `Run.retry` would, after a wait that doubles each time."""

    times: int = 3
    seconds: float = 10
    codes: Sequence[str] = ("error", "step_failed", "outage", "rate_limit")

    def __post_init__(self) -> None:
        if not (self.times >= 0 and 0 <= self.seconds < 1e10) or isinstance(self.codes, str):
            raise UsageError("Retry takes a count and seconds that are not negative, and a list of error codes.")

    def delay(self, code: str, retries: int) -> float | None:
        return (
            min(self.seconds * 2.0 ** min(retries, 30), 86_400) if code in self.codes and retries < self.times else None
        )
