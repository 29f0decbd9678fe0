"""Ready-made hooks. They use only public names, so each is also an example of writing your own."""

from perdure import Budget, Summarize, Window
from perdure.hooks.audit import AuditLog
from perdure.hooks.compose import ForTools, Parallel, Timeout, When
from perdure.hooks.filters import Blocklist, ContentFilter, RedactPII
from perdure.hooks.guardrails import Blocked, Guardrail, findings
from perdure.hooks.policy import Policy, allow, ask, deny

__all__ = [
    "AuditLog",
    "Blocked",
    "Blocklist",
    "Budget",
    "ContentFilter",
    "ForTools",
    "Guardrail",
    "Parallel",
    "Policy",
    "RedactPII",
    "Summarize",
    "Timeout",
    "When",
    "Window",
    "allow",
    "ask",
    "deny",
    "findings",
]
