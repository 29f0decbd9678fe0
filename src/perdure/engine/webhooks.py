"""Tells an operator's services when a run ends or needs a person, signed as Standard Webhooks specifies."""

import asyncio
import base64
import hmac
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import urlsplit

from perdure.core import clock
from perdure.core.errors import UsageError
from perdure.core.jsontext import digest
from perdure.engine.journal import log, persist
from perdure.store import outbox
from perdure.store.database import Database

_POLL_SECONDS, _TIMEOUT_SECONDS, _AT_ONCE = 0.5, 15, 32


@dataclass(frozen=True, slots=True)
class Webhook:
    """`secret` is `whsec_` and base64, as the receiver's Standard Webhooks library takes it."""

    url: str = field(repr=False)
    secret: str = field(repr=False)

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0
        except (ValueError, AttributeError):
            valid = False
        if not valid:
            raise UsageError("A webhook's URL must look like https://host/path.")
        try:
            long_enough = isinstance(self.secret, str) and len(self._key()) >= 24
        except ValueError:
            long_enough = False
        if not long_enough:
            raise UsageError("A webhook's secret is 24 or more bytes in base64. Make one: openssl rand -base64 32")

    def _key(self) -> bytes:
        return base64.b64decode(self.secret.removeprefix("whsec_"), validate=True)

    @property
    def id(self) -> str:
        """What the database knows it by. A URL may hold a token."""
        return digest(self.url)

    def headers(self, id: str, body: str) -> dict[str, str]:
        sent_at = str(int(time.time()))
        signature = hmac.digest(self._key(), f"{id}.{sent_at}.{body}".encode(), "sha256")
        return {
            "content-type": "application/json",
            "webhook-id": id,
            "webhook-timestamp": sent_at,
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


async def deliver(db: Database, webhook: Webhook) -> None:
    """Send what is owed to one receiver, for ever. A slow receiver delays only its own."""
    import aiohttp

    async def send(delivery: outbox.Delivery) -> None:
        body, headers = delivery.body.encode(), webhook.headers(delivery.id, delivery.body)
        try:
            async with http.post(webhook.url, data=body, headers=headers, allow_redirects=False) as reply:
                problem = None if 200 <= reply.status < 300 else f"status {reply.status}"
        except (aiohttp.ClientError, OSError, ValueError) as error:
            problem = type(error).__name__
        again_in = min(2.0 ** min(delivery.tries, 12), 3_600) if problem else None
        if problem:
            log.warning("A webhook to %s failed (%s). Next try in %g s.", host, problem, again_in)
        await persist(partial(db.write, outbox.settle, delivery, again_in))

    host = urlsplit(webhook.url).hostname
    timeout, subscribed_at = aiohttp.ClientTimeout(_TIMEOUT_SECONDS), clock.now()
    async with aiohttp.ClientSession(timeout=timeout, trust_env=True, cookie_jar=aiohttp.DummyCookieJar()) as http:
        while True:
            if clock.now() - subscribed_at > 3_600:
                await persist(partial(db.write, outbox.subscribe, [webhook.id]))
                subscribed_at = clock.now()
            due: Sequence[outbox.Delivery] = ()
            if await persist(partial(db.read, outbox.any_due, [webhook.id])):
                due = await persist(partial(db.write, outbox.take, webhook.id, _AT_ONCE, 2 * _TIMEOUT_SECONDS))
            await asyncio.gather(*map(send, due))
            if len(due) < _AT_ONCE:
                await asyncio.sleep(_POLL_SECONDS)
