"""The pages that Django's admin and Wagtail's share. They change things only on a POST, through the operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple, get_args

from asgiref.sync import async_to_sync
from django.contrib import messages
from django.core.exceptions import BadRequest, PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.views.decorators.csrf import csrf_protect
from django.views.decorators.http import require_http_methods

from perdure.api import queries, timeline, turns
from perdure.api.calls import may_decide
from perdure.api.visibility import chat_messages
from perdure.core import content
from perdure.core.audience import CLOSED, Identity
from perdure.core.errors import Conflict, NotFound, UsageError
from perdure.core.events import Event, Status
from perdure.core.jsontext import digest, loads_exactly
from perdure.django import calling, conf, get_run, users
from perdure.django.admin import lists
from perdure.django.database import perform, read
from perdure.django.models import Conversation, Run
from perdure.engine.run import Pending, RunInfo
from perdure.store import erasure, owned, reads, requests, rows

PAGE_EVENTS = 200
PAGE_TURNS = 50
_OPEN = ("queued", "running", "waiting")
_ACTIONS = {
    "pause": (_OPEN, "The run pauses once its calls in flight have finished."),
    "resume": (("paused",), "The run was resumed."),
    "cancel": ((*_OPEN, "paused"), "The run was told to stop."),
    "retry": (("failed", "cancelled"), "This is the retry."),
}
"""The statuses in which each is offered, and what is said once it is done."""


def may_view(user: Any, model: str) -> bool:
    return any(user.has_perm(f"perdure.{verb}_{model}") for verb in ("view", "change"))


class Page(NamedTuple):
    title: str
    body: str
    context: dict[str, Any]


class Site(NamedTuple):
    """What differs between the two admins."""

    template: str
    namespace: str = ""
    context: Callable[[HttpRequest], dict[str, Any]] = lambda request: {}
    guard: Callable[[Any], Any] = lambda view: view


@dataclass
class Visit:
    request: HttpRequest
    site: Site

    @cached_property
    def identity(self) -> Identity:
        return users.identity_of(self.request.user)

    @property
    def reach(self) -> owned.Owner:
        """As in the API, staff who have a tenant reach only that one."""
        return owned.Owner(self.identity.tenant, None)

    def may(self, permission: str) -> bool:
        return bool(self.request.user.has_perm(f"perdure.{permission}"))  # type: ignore[union-attr]

    def require(self, permission: str) -> None:
        if not self.may(permission):
            raise PermissionDenied(f"This needs the permission perdure.{permission}.")

    def query(self, name: str) -> str:
        if not (value := self.request.GET.get(name, "").strip()).isprintable():
            raise BadRequest(f"?{name}= must be printable text.")
        return value

    def number(self, name: str) -> int:
        if (value := self.query(name)) and not (value.isdecimal() and len(value) < 10):
            raise BadRequest(f"?{name}= must be a whole number.")
        return int(value or 0)

    def link(self, name: str, cursor: object) -> str | None:
        """This page at another position, with its filters."""
        query = self.request.GET.copy()
        query[name] = str(cursor)
        return f"?{query.urlencode()}" if cursor else None

    def url(self, name: str, *args: str) -> str:
        site = self.request.resolver_match and self.request.resolver_match.namespace
        return reverse(f"{self.site.namespace}perdure_{name}", args=args, current_app=site or None)

    def done(self, message: str, url: str | None = None) -> HttpResponse:
        messages.success(self.request, message)
        return HttpResponseRedirect(url or self.request.get_full_path())


def _metadata_only() -> bool:
    return content.metadata_only(conf.get("METADATA_ONLY"))


def _seen(events: list[Event]) -> list[Event]:
    return [content.without_content(event) for event in events] if _metadata_only() else events


def _for_tables(found: Sequence[Any]) -> list[dict[str, Any]]:
    names = lists.usernames(item.user_id for item in found)
    return [
        vars(item)
        | ({"title": None} if _metadata_only() else {})
        | {
            "user": names.get(item.user_id, item.user_id),
            "created": datetime.fromtimestamp(item.created_at, UTC),
            "cost": timeline.dollars(getattr(item, "cost", None)),
        }
        for item in found
    ]


# Runs


def runs(visit: Visit) -> Page:
    search, status, program, before = map(visit.query, ("q", "status", "program", "before"))
    found, older = lists.runs(visit.identity.tenant, search, status, program, before)
    lists.add_descendants_usage(found)
    choices = {"statuses": get_args(Status), "programs": sorted({*conf.programs(), program} - {""})}
    return Page("Runs", "runs", {"runs": _for_tables(found), "older": visit.link("before", older), **choices})


def run(visit: Visit, run_id: str) -> Page | HttpResponse:
    row = read(owned.run, visit.reach, run_id)
    if visit.request.method == "POST":
        visit.require("change_run")
        if (action := visit.request.POST.get("action")) not in _ACTIONS:
            raise BadRequest(f"The action must be one of {', '.join(_ACTIONS)}.")
        handle = get_run(run_id)
        current = handle.sync(getattr(handle, action)()) or handle
        return visit.done(_ACTIONS[action][1], visit.url("run_change", current.id))

    after = visit.number("after")
    info, events, ending, pending, (retry, retry_due) = read(
        lambda tx: (
            RunInfo.read(tx, row),
            _seen(rows.journal(tx, run_id, after, PAGE_EVENTS)),
            _seen(rows.journal(tx, run_id, row.seq - 1)) if row.error_code else [],
            requests.pending(tx, run_id),
            reads.retry_of(tx, run_id),
        )
    )
    actions = [action for action, (statuses, _) in _ACTIONS.items() if row.status in statuses]
    if row.ended and (retry or row.parent):
        actions = []
    elif row.ended and retry_due:
        actions.append("cancel")
    names = lists.usernames([row.user_id, *(event.data["by"] for event in events if "by" in event.data)])
    conversation = Conversation.objects.filter(tenant=row.tenant, user_id=row.user_id, name=row.conversation or "")
    children = Run.objects.filter(id__in=[event.data["run"] for event in events if event.type == "child.started"])
    context = {
        "run": info,
        "owner": names.get(row.user_id, row.user_id),
        "cost": timeline.dollars(info.usage.cost),
        "error": timeline.shown(ending[-1].data["error"]["message"]) if ending else None,
        "related": {"Parent": row.parent, "Retry of": row.retry_of, "Retried as": retry and retry.id},
        "conversation": conversation.first(),
        "runs": _for_tables(list(children.order_by("created_at", "id"))),
        "pending": len(pending),
        "actions": actions if visit.may("change_run") else [],
        "entries": list(timeline.entries(events, names)),
        "later": visit.link("after", after + PAGE_EVENTS if row.seq > after + PAGE_EVENTS else None),
    }
    return Page(f"Run of {row.program}", "run", context)


# Conversations


def conversations(visit: Visit) -> Page:
    found, older = lists.conversations(visit.identity.tenant, visit.query("q"), visit.query("before"))
    context = {"conversations": _for_tables(found), "older": visit.link("before", older)}
    return Page("Conversations", "conversations", context)


def conversation(visit: Visit, uid: str) -> Page | HttpResponse:
    if not (found := Conversation.objects.filter(uid=uid, **visit.reach.columns()).first()):
        raise NotFound(f"There is no conversation {uid!r}.")
    key = found.tenant, found.user_id, found.name
    if visit.request.method == "POST":
        visit.require("delete_conversation")
        perform(erasure.erase_conversation, *key)
        return visit.done("The conversation and its runs were erased.", visit.url("conversation_changelist"))
    before = read(owned.run, owned.Owner(*key[:2]), cursor) if (cursor := visit.query("before")) else None
    latest = [row.id for row in read(turns.latest, key, before, PAGE_TURNS + 1)]
    shown = latest[:PAGE_TURNS][::-1]
    said = chat_messages(_seen([event for own in read(turns.events, shown).values() for event in own]))
    context = {
        "conversation": _for_tables([found])[0],
        "said": [message | {"content": timeline.shown(message["content"])} for message in said],
        "earlier": visit.link("before", shown[0] if len(latest) > PAGE_TURNS else None),
        "may_erase": visit.may("delete_conversation"),
    }
    return Page((not _metadata_only() and found.title) or "Conversation", "conversation", context)


# Approvals and questions


class Asked(NamedTuple):
    request: Event
    root: str
    program: str
    """The root's."""
    user: str


def approvals(visit: Visit, run_id: str | None = None) -> Page | HttpResponse:
    """The inbox, or that part of it which one run waits for."""
    if visit.request.method == "POST":
        return _decide(visit)
    later = None
    if run_id:
        root = _root(visit, run_id)
        found = [Asked(request, root.id, root.program, root.user_id) for request in read(requests.pending, run_id)]
    else:
        found = [Asked(*row) for row in read(queries.open_requests, visit.reach, visit.query("after"), lists.PAGE_ROWS)]
        if len(found) == lists.PAGE_ROWS:
            later = visit.link("after", f"{found[-1].request.run}:{requests.id_of(found[-1].request)}")
    names = lists.usernames(asked.user for asked in found)
    items = [
        asked._asdict()
        | {
            "pending": Pending.of(asked.request),
            "user": names.get(asked.user, asked.user),
            "arguments": timeline.as_json(asked.request.data.get("arguments")),
            "options": [timeline.shown(option) for option in asked.request.data.get("options") or ()],
            "may_decide": allowed,
        }
        for asked, allowed in zip(found, _may_decide(visit, found), strict=True)
    ]
    return Page("Approvals and questions", "approvals", {"items": items, "later": later})


def _root(visit: Visit, run_id: str) -> rows.RunRow:
    return read(lambda tx: rows.get(tx, owned.run(tx, visit.reach, run_id).root))


def _may_decide(visit: Visit, found: Sequence[Asked]) -> list[bool]:
    if not visit.may("change_approval"):
        return [False] * len(found)
    identity, programs = visit.identity, conf.programs()

    async def ask() -> list[bool]:
        with calling.using(calling.on_the_waiting_thread):  # so `approvers` has this request's connection
            return [
                await may_decide(identity, getattr(programs.get(program), "audience", CLOSED), request, user, True)
                for request, _, program, user in found
            ]

    return async_to_sync(ask)()


def _decide(visit: Visit) -> HttpResponse:
    visit.require("change_approval")
    form = visit.request.POST
    action, run_id, request_id = (form.get(name, "") for name in ("action", "run", "id"))
    if action not in ("approve", "deny", "answer") or not (run_id + request_id).isprintable():
        raise BadRequest("A decision needs a run, an id, and an action that is approve, deny or answer.")
    root = _root(visit, run_id)
    request = read(requests.find, root.id, "question.asked" if action == "answer" else "approval.requested", request_id)
    if _may_decide(visit, [Asked(request, root.id, root.program, root.user_id)]) != [True]:
        raise PermissionDenied(f"The approvers of {root.program!r} do not include you.")
    handle, by, reason = get_run(root.id), visit.identity.user, form.get("reason", "").strip() or None
    if action == "answer":
        handle.sync(handle.answer(request_id, _answer(request, form.get("answer", "")), by=by))
        return visit.done("The question was answered.")
    if action == "deny":
        handle.sync(handle.deny(request_id, reason, by=by))
        return visit.done(f"The call of {request.data['name']} was denied.")
    handle.sync(handle.approve(request_id, arguments=_edit(request, form.get("arguments", "")), reason=reason, by=by))
    return visit.done(f"The call of {request.data['name']} was approved.")


def _answer(request: Event, text: str) -> Any:
    """Options may be any JSON, so the form sends the position of one."""
    options = {str(position): option for position, option in enumerate(request.data.get("options") or ())}
    if not text.strip() or (options and text not in options):
        raise UsageError("Choose one of the options." if options else "Write an answer.")
    return options[text] if options else text.replace("\r\n", "\n")


def _edit(request: Event, text: str) -> dict[str, Any] | None:
    """None if the arguments were left as they were."""
    try:
        arguments = loads_exactly(text) if text else request.data["arguments"]
    except ValueError as error:
        raise UsageError(f"Nothing was approved, because the arguments are not JSON: {error}.") from None
    if not isinstance(arguments, dict):
        raise UsageError("Nothing was approved. The arguments must be a JSON object, with a key for each parameter.")
    return None if digest(arguments) == digest(request.data["arguments"]) else arguments


# Routes

MODELS: dict[str, tuple[Callable[..., Page | HttpResponse], ...]] = {
    "approval": (approvals, approvals),
    "conversation": (conversations, conversation),
    "run": (runs, run),
}


def urls(model: str, site: Site) -> list[URLPattern]:
    """A model's list and the page of one, under the names that Django's admin expects."""

    @csrf_protect
    @require_http_methods(["GET", "HEAD", "POST"])
    def view(request: HttpRequest, object_id: str | None = None) -> HttpResponse:
        if not may_view(request.user, model):
            raise PermissionDenied(f"This needs the permission perdure.view_{model}.")
        if object_id and not object_id.isprintable():
            raise Http404
        visit, (many, one) = Visit(request, site), MODELS[model]
        try:
            page = one(visit, object_id) if object_id else many(visit)
        except NotFound as error:
            raise Http404(str(error)) from None
        except (Conflict, UsageError) as error:
            if request.method != "POST":
                raise
            messages.error(request, str(error))
            return HttpResponseRedirect(request.get_full_path())
        if isinstance(page, HttpResponse):
            return page
        context = {
            "title": page.title,
            "body": f"perdure/admin/{page.body}.html",
            "section": object_id and {"name": f"{model.title()}s", "url": visit.url(f"{model}_changelist")},
            "views": {
                name: f"{site.namespace}perdure_{name}_change" for name in MODELS if may_view(request.user, name)
            },
        }
        return TemplateResponse(request, site.template, site.context(request) | context | page.context)

    return [
        path("", site.guard(view), name=f"perdure_{model}_changelist"),
        path("<str:object_id>/", site.guard(view), name=f"perdure_{model}_change"),
    ]
