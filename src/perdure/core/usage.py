"""What model calls consumed. It adds up over a run, a family, a user and a tenant."""

from typing import NamedTuple


class Usage(NamedTuple):
    input_tokens: int = 0
    """All input, cached tokens included."""
    output_tokens: int = 0
    """All output, reasoning included."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    calls: int = 0
    estimated_calls: int = 0
    """Calls for which the provider reported nothing, so their tokens were estimated from their size."""
    cost: float | None = 0.0
    """US dollars, or None if the price of any call is unknown."""

    def plus(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
            self.calls + other.calls,
            self.estimated_calls + other.estimated_calls,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )
