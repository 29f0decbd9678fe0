"""Runs, conversations and approvals in Wagtail's admin, which imports this by itself."""

from typing import Any

from django.contrib.auth.models import Permission
from django.http import HttpRequest
from django.urls import include, path, reverse
from wagtail import hooks
from wagtail.admin.menu import Menu, MenuItem, SubmenuMenuItem

from perdure.django import wagtail_providers  # noqa: F401 - it registers its own hooks
from perdure.django.admin import pages

_ICONS = {"approval": "check", "conversation": "comment", "run": "history"}


class _Item(MenuItem):  # type: ignore[misc]
    def __init__(self, model: str) -> None:
        self.model = model
        super().__init__(f"{model.title()}s", reverse(f"perdure_{model}_changelist"), icon_name=_ICONS[model], order=0)

    def is_shown(self, request: HttpRequest) -> bool:
        return pages.may_view(request.user, self.model)


def _urls() -> list[Any]:
    site = pages.Site("perdure/admin/wagtail.html")
    return [path(f"perdure/{model}/", include(pages.urls(model, site))) for model in pages.MODELS]


def _menu() -> Any:
    return SubmenuMenuItem("Agents", Menu(items=[_Item(model) for model in pages.MODELS]), icon_name="cogs", order=800)


def _permissions() -> Any:
    return Permission.objects.filter(content_type__app_label="perdure", content_type__model__in=list(pages.MODELS))


hooks.register("register_admin_urls", _urls)
hooks.register("register_admin_menu_item", _menu)
hooks.register("register_permissions", _permissions)
