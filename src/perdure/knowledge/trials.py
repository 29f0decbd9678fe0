"""Memory in an eval. A trial reads what is really remembered, and nobody but its own family sees what it changes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from perdure import Context, Entries


async def is_trial(ctx: Context) -> bool:
    """Also of a trial's children, retries and forks. End users may set metadata, so that only spares others a read."""
    if "eval" not in ctx.metadata:
        return False
    (queued,) = await ctx.events("run.queued", of=ctx.attempt.run.root)
    return queued.data.get("by") == "eval"


@dataclass(frozen=True, slots=True)
class Overlay:
    """Entries whose values are dicts, under a trial's changes. An empty one stands for one that it deleted."""

    real: Entries
    changes: Entries

    async def get(self, key: str, default: Any = None) -> Any:
        return await self.changes.get(key, await self.real.get(key)) or default

    async def update(self, key: str, change: Callable[[Any], Any]) -> Any:
        real = await self.real.get(key)
        return await self.changes.update(key, lambda own: change(real if own is None else own or None))

    async def delete(self, key: str) -> bool:
        was = await self.get(key)
        await self.changes.set(key, {})
        return bool(was)

    async def items(self) -> dict[str, Any]:
        merged = await self.real.items() | await self.changes.items()
        return {key: value for key, value in sorted(merged.items()) if value}

    async def count(self) -> int:
        return len(await self.items())

    async def clear(self) -> int:
        return sum([await self.delete(key) for key in await self.items()])
