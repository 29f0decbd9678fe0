"""The queries behind the lists. Each reads a bounded number of rows, however many are stored, and none counts them."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import Count, Q, QuerySet, Sum

from perdure.django import users
from perdure.django.models import Conversation, Run

PAGE_ROWS = 50
SCAN_ROWS = 100_000
"""How far one page looks for what no index finds. An index for each filter would slow every run."""
_HALTED = "waiting", "paused", "failed", "cancelled"
"""The condition of the index `perdure_runs_halted`, in its order."""


class Rows(NamedTuple):
    items: list[Any]
    older: str | None
    """The cursor of the next page."""


def runs(tenant: str | None, search: str, status: str, program: str, before: str) -> Rows:
    """Roots, newest first. A search for an id finds a child too."""
    indexed, scanned = Run.objects.order_by("-pk"), dict[str, Any]()
    if search.startswith("run_"):
        indexed = indexed.filter(id=search)
    elif search:
        indexed = indexed.filter(_owner(tenant, search), parent=None)
    else:
        scanned["parent"] = None
    if status and (search or status == "completed"):
        scanned["status"] = status
    elif status:
        halted = Q(*(("status", name) for name in _HALTED), _connector=Q.OR)
        indexed = indexed.filter(halted if status in _HALTED else Q(ended_at=None))  # each has a partial index
        # Given `status = …`, a planner may walk the primary key in the hope of early matches. Given a range, it must
        # sort by status too, which that walk cannot do.
        indexed = indexed.filter(status__range=(status, status)).order_by("-status", "-pk")
    if program:
        scanned["program"] = program
    return _page(indexed, scanned, tenant, before)


def conversations(tenant: str | None, search: str, before: str) -> Rows:
    found = Conversation.objects.order_by("-pk")
    return _page(found.filter(_owner(tenant, search)) if search else found, {}, tenant, before)


def _page(indexed: QuerySet[Any], scanned: dict[str, Any], tenant: str | None, before: str) -> Rows:
    scanned = scanned | ({"tenant": tenant} if tenant else {})
    found, last = indexed.filter(pk__lt=before) if before else indexed, None
    if scanned.keys() - {"parent"}:
        last = next(iter(found.values_list("pk", flat=True)[SCAN_ROWS - 1 : SCAN_ROWS]), None)
    items = list((found.filter(pk__gte=last) if last else found).filter(**scanned)[: PAGE_ROWS + 1])
    return Rows(items[:PAGE_ROWS], items[PAGE_ROWS - 1].pk if len(items) > PAGE_ROWS else last)


def _owner(tenant: str | None, search: str) -> Q:
    """A user's name or id. It always names a tenant, because every index of owners begins with that."""
    model: Any = get_user_model()
    named = Q(pk__in=_valid(model._meta.pk, [search]))
    named |= Q(**{f"{model.USERNAME_FIELD}__in": _valid(model._meta.get_field(model.USERNAME_FIELD), [search])})
    owner = Q(tenant=tenant or "", user_id=search)
    for user in model._default_manager.filter(named)[:2]:
        owner |= Q(tenant=tenant or users.tenant_of(user) or "", user_id=str(user.pk))
    return owner


def usernames(ids: Iterable[str]) -> dict[str, str]:
    model = get_user_model()
    found = model._default_manager.filter(pk__in=_valid(model._meta.pk, set(ids)))
    return {str(user.pk): str(user.get_username()) for user in found}


def _valid(field: Any, texts: Iterable[str]) -> list[Any]:
    """A run's user may be any text, such as an anonymous session's id, which a column of another type would refuse."""
    values = []
    for text in texts:
        with suppress(ValidationError):
            if not isinstance(value := field.to_python(text), int) or abs(value) < 2**63:
                values.append(value)
    return values


def add_descendants_usage(found: Collection[Run]) -> None:
    """Make each root's figures those of its family."""
    roots = {run.id: run for run in found}
    descendants = Run.objects.filter(root__in=roots, parent__isnull=False).values_list("root")
    totals = Sum("input_tokens"), Sum("output_tokens"), Sum("cost"), Count("id", filter=Q(cost=None))
    for root, input_tokens, output_tokens, cost, unpriced in descendants.annotate(
        **{f"total_{number}": total for number, total in enumerate(totals)}
    ):
        run = roots[root]
        run.input_tokens += input_tokens
        run.output_tokens += output_tokens
        run.cost = None if unpriced or run.cost is None else run.cost + cost
