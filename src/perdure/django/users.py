"""Django's users as the owners of runs. A run's user is the primary key, as a string."""

from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import router, transaction
from django.utils import timezone, translation

from perdure.core.audience import Identity
from perdure.django import conf, database
from perdure.engine.context import Context
from perdure.store import erasure
from perdure.store.transaction import Transaction

OPERATE = "perdure.operate"
LOCALE = "django"
"""The key in a run's metadata."""


def get_user(ctx: Context) -> Any:
    """The run's user as it is in the database now, or an `AnonymousUser`."""
    return find(ctx.user)


def find(pk: Any) -> Any:
    from django.contrib.auth.models import AnonymousUser

    model = get_user_model()
    try:  # in the database for writes, because a run starts before a replica has the user who was saved with it
        return model._default_manager.using(router.db_for_write(model)).filter(pk=pk).first() or AnonymousUser()
    except (ValueError, ValidationError, OverflowError):  # it cannot be a primary key, as an anonymous session's cannot
        return AnonymousUser()


def key_of(pk: Any) -> str:
    """One spelling, since a run is shown and erased by its user's text, and a UUID has several."""
    with suppress(ValidationError):
        if isinstance(key := get_user_model()._meta.pk.to_python(pk), UUID):
            return str(key)
    return str(pk)


async def aget_user(ctx: Context) -> Any:
    return await sync_to_async(get_user)(ctx)


def tenant_of(user: Any) -> str | None:
    tenant = conf.get("TENANT")(user) if conf.get("TENANT") else None
    return None if tenant is None else str(tenant)


def identity_of(user: Any) -> Identity:
    operator = hasattr(user, "has_perm") and user.has_perm(OPERATE)  # a custom user model need not have permissions
    return Identity(key_of(user.pk), tenant_of(user), operator, claims={"user": user}, owns_runs=True)


def locale() -> dict[str, Any]:
    return {LOCALE: {"language": translation.get_language(), "timezone": timezone.get_current_timezone_name()}}


def restore_locale(ctx: Context) -> None:
    """For the current task, and so for the run's tools."""
    stored = ctx.metadata.get(LOCALE)
    if isinstance(stored, dict):
        if isinstance(language := stored.get("language"), str) and translation.check_for_language(language):
            translation.activate(language)
        with suppress(ValueError, KeyError, OSError):  # a fixed offset has a name that is no zone's
            timezone.activate(stored.get("timezone"))  # type: ignore[arg-type]


def erase(instance: Any, using: str, **_: Any) -> None:
    erasing = partial(_erase_everywhere, user=key_of(instance.pk))  # now, as Django then clears the key
    if using == database.alias():
        database.perform(erasing)
    else:  # no rollback of the user's database could bring the runs back
        transaction.on_commit(lambda: database.perform(erasing), using)


def _erase_everywhere(tx: Transaction, user: str) -> None:
    for tenant in erasure.tenants_of(tx, user):  # a user may have moved
        erasure.erase_user(tx, tenant, user)
