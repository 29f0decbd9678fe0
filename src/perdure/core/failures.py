"""Exceptions as the journal keeps them: enough for an operator to find the cause, with secrets masked."""

import os
import re
import traceback
from typing import Any

from perdure.core.errors import PerdureError
from perdure.core.jsontext import clean

_SECRET_NAME = r"key|secret|token|passw(?:or)?d|pwd|credential"
_SECRETS = (
    r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)",
    r"(\b(?:bearer|basic) )[\w.~+/=-]{8,}",
    rf"""((?:api[_-]?key|{_SECRET_NAME.removeprefix("key|")})["']?\s?[=:]\s?["']?|[?&]key=)[^\s"'&,;)]+""",
    r"(\b)(?:sk|pk|rk|gsk|ghp|xox[a-z])[-_][\w-]{12,}",
)
_MESSAGE_CHARS, _TRACEBACK_CHARS = 2_000, 20_000


def mask_secrets(text: str) -> str:
    """Mask passwords in URLs, tokens, `password=` pairs, and the values of secret environment variables."""
    for name, value in os.environ.items():
        if len(value) >= 8 and value in text and re.search(_SECRET_NAME, name, re.IGNORECASE):
            text = text.replace(value, "***")
    for pattern in _SECRETS:
        text = re.sub(pattern, r"\1***", text, flags=re.IGNORECASE)
    return clean(text)


def describe(error: BaseException) -> dict[str, Any]:
    message = mask_secrets(str(error))[:_MESSAGE_CHARS]
    name = type(error).__name__
    if isinstance(error, PerdureError):
        return {"code": error.code, "type": name, "message": message}
    trace = mask_secrets("".join(traceback.format_exception(error)))[-_TRACEBACK_CHARS:]
    return {"code": "error", "type": name, "message": f"{name}: {message}", "traceback": trace}
