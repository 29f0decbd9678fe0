"""Runs, conversations and approvals in Django's admin. Wagtail's shows the same `pages`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.contrib import admin
from django.http import HttpRequest
from django.urls import URLPattern

from perdure.django.admin import pages
from perdure.django.models import Approval, Conversation, Run

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin


class StoredAdmin(_ModelAdmin):
    """It has none of the usual views, which would count the table's rows and save them."""

    def get_urls(self) -> list[URLPattern]:
        site = pages.Site("perdure/admin/django.html", "admin:", self._context, self.admin_site.admin_view)
        return pages.urls(str(self.opts.model_name), site)

    def _context(self, request: HttpRequest) -> dict[str, Any]:
        request.current_app = self.admin_site.name
        return self.admin_site.each_context(request) | {"opts": self.opts, "subtitle": None}

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False


if apps.is_installed("django.contrib.admin"):  # a Wagtail site may do without it
    admin.site.register([Approval, Conversation, Run], StoredAdmin)
    import_module("perdure.django.admin.providers")
