"""Providers' keys in the database.

A key is encrypted together with its provider and URL. However those columns are then changed, it goes nowhere else.
"""

import base64
import json
import re
from urllib.parse import urlsplit

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models, router, transaction
from django.utils.encoding import force_bytes
from django.views.decorators.debug import sensitive_variables

from perdure.core.errors import UsageError
from perdure.django import conf
from perdure.models.services import SERVICES

# LiteLLM is left out because it finds keys in the environment and in files by itself.
PROVIDERS = {
    name: service._replace(url_variables=(), key_variables=())
    for name, service in sorted(SERVICES.items())
    if service.wire != "LiteLLM"
}
"""The services, made blind to the environment."""
_SECRET_CHARS = 32
_RESTORE = (
    'Put the earlier secret in SECRET_KEY_FALLBACKS or at the end of PERDURE["ENCRYPTION_KEY"] and run '
    "`manage.py rotateagentkeys`, or type the key again in the admin."
)


@sensitive_variables()
def _cipher() -> MultiFernet:
    """The first secret encrypts and all decrypt, so that a project can move from SECRET_KEY to one of its own."""
    given = conf.get("ENCRYPTION_KEY") or []
    own = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(secret, str | bytes) and len(secret) >= _SECRET_CHARS for secret in own):
        raise UsageError(
            f'PERDURE["ENCRYPTION_KEY"] must be a string of {_SECRET_CHARS} characters or more, or a list of them. '
            "Make one with secrets.token_urlsafe()."
        )
    secrets = map(force_bytes, [*own, settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS])
    keys = (HKDF(SHA256(), 32, None, b"perdure.django.credentials").derive(secret) for secret in secrets)
    return MultiFernet([Fernet(base64.urlsafe_b64encode(key)) for key in keys])


def check_url(url: str) -> None:
    """Django's own validator refuses a host such as `ollama`, and allows a password, which would be shown."""
    try:
        parts = urlsplit(url)
        usable = parts.hostname and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        usable = False
    if not (usable and re.fullmatch(r"https?://[^\s?#]+(\?api-version=[\w.-]+)?", url)):
        raise ValidationError("Enter a URL such as https://host/v1, with no password and no query but api-version.")


class Credential(models.Model):
    name = models.CharField(max_length=100, unique=True)
    # The form lists the choices, so that a new provider needs no migration.
    provider = models.CharField(max_length=50)
    base_url = models.CharField(
        "base URL", max_length=500, blank=True, validators=[check_url], help_text="Leave empty for the provider's own."
    )
    encrypted_key = models.TextField(blank=True, editable=False)

    class Meta:
        ordering = ("name",)

    def __str__(self) -> str:
        return self.name

    @property
    def url(self) -> str:
        return self.base_url or (PROVIDERS[self.provider].base_url if self.provider in PROVIDERS else "")

    @sensitive_variables()
    def set_key(self, key: str) -> None:
        """Encrypt a key for the provider and URL as they are now; "" means none. It does not save."""
        sealed = json.dumps([self.provider, self.base_url, key]).encode()
        self.encrypted_key = _cipher().encrypt(sealed).decode() if key else ""

    @sensitive_variables()
    def _key(self) -> str:
        if not self.encrypted_key:
            return ""
        try:
            provider, base_url, key = json.loads(_cipher().decrypt(self.encrypted_key.encode()))
        except InvalidToken:
            raise UsageError(f"The key of {self.name!r} was encrypted with another secret. {_RESTORE}") from None
        if (provider, base_url) != (self.provider, self.base_url):
            raise UsageError(
                f"The key of {self.name!r} was entered for another provider or URL. Type the key again in the admin."
            )
        return str(key)


@sensitive_variables()
def rotate() -> int:
    """Encrypt every key with the first secret, or none if any cannot be read. Returns how many there are."""
    cipher, unreadable = _cipher(), []
    with transaction.atomic(router.db_for_write(Credential)):
        rows = list(Credential.objects.select_for_update().exclude(encrypted_key=""))
        for row in rows:
            try:
                row.encrypted_key = cipher.rotate(row.encrypted_key.encode()).decode()
            except InvalidToken:
                unreadable.append(repr(row.name))
        if unreadable:
            raise UsageError(f"Nothing was changed, as no secret decrypts {', '.join(unreadable)}. {_RESTORE}")
        Credential.objects.bulk_update(rows, ["encrypted_key"])
    return len(rows)
