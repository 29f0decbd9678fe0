"""Credentials and model entries in Django's admin."""

from django.contrib import admin
from django.urls import URLPattern

from perdure.django import forms
from perdure.django.credentials import Credential
from perdure.django.entries import ModelEntry


@admin.register(Credential)
class CredentialAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    form, list_display = forms.CredentialForm, forms.CREDENTIAL_COLUMNS

    def get_urls(self) -> list[URLPattern]:
        return forms.concealed(super().get_urls())


@admin.register(ModelEntry)
class ModelEntryAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    form, list_display = forms.ModelEntryForm, forms.ENTRY_COLUMNS
