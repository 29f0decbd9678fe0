"""Other people's protocols. Each only translates: it starts, reads and decides runs through `Call`."""

from perdure.api.protocols import ag_ui, mcp, openai  # noqa: F401 - they add their routes
