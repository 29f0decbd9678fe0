"""Credentials and model entries in Wagtail's admin, under Settings."""

from typing import Any

from django.urls import URLPattern
from wagtail import hooks
from wagtail.admin.viewsets.model import ModelViewSet

from perdure.django import forms
from perdure.django.credentials import Credential
from perdure.django.entries import ModelEntry


class CredentialViewSet(ModelViewSet):  # type: ignore[misc]
    model, icon, menu_label, list_display = Credential, "key", "Model credentials", forms.CREDENTIAL_COLUMNS
    add_to_settings_menu, copy_view_enabled = True, False

    def get_form_class(self, for_update: bool = False) -> Any:
        return forms.CredentialForm

    def get_urlpatterns(self) -> list[URLPattern]:
        return forms.concealed(super().get_urlpatterns())


class ModelEntryViewSet(ModelViewSet):  # type: ignore[misc]
    model, icon, list_display = ModelEntry, "cogs", forms.ENTRY_COLUMNS
    add_to_settings_menu = True

    def get_form_class(self, for_update: bool = False) -> Any:
        return forms.ModelEntryForm


hooks.register(
    "register_admin_viewset",
    lambda: [
        CredentialViewSet("perdure_credentials", url_prefix="model-credentials"),
        ModelEntryViewSet("perdure_entries", url_prefix="model-entries"),
    ],
)
