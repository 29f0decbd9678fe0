"""Models that admins describe. An entry says what to ask for; only its credential says where, and with which key."""

from inspect import signature
from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import MinValueValidator, RegexValidator
from django.db import models, router, transaction

from perdure.django.credentials import Credential
from perdure.models.wire import Wire

_OPTIONS = {*signature(Wire).parameters, "profile"} - {"name", "settings"}


def check_settings(settings: Any) -> None:
    if not isinstance(settings, dict):
        raise ValidationError('Enter a JSON object, such as {"temperature": 0.2}.')
    if wrong := _OPTIONS & set(settings):
        raise ValidationError(
            f"Remove {min(wrong)!r}: settings are fields of the request's body. A key and a URL go in a credential."
        )


def _price(name: str) -> "models.FloatField[float | None, float | None]":
    hint = "US dollars per million tokens. Leave both empty for the listed price."
    return models.FloatField(name, null=True, blank=True, validators=[MinValueValidator(0)], help_text=hint)


class ModelEntry(models.Model):
    name = models.SlugField(unique=True, help_text='An agent asks for the entry "fast" with model="db:fast".')
    credential = models.ForeignKey(Credential, models.PROTECT, related_name="entries")
    model = models.CharField(
        max_length=200,
        # Gemini's is part of a URL's path.
        validators=[RegexValidator(r"\.\.", "A model's name cannot hold '..'.", inverse_match=True)],
        help_text="The provider's name for it, such as gpt-4o-mini.",
    )
    is_default = models.BooleanField("default", default=False, help_text="Agents that name no model use this one.")
    settings = models.JSONField(
        null=True, blank=True, validators=[check_settings], help_text='Such as {"temperature": 0.2, "max_tokens": 500}.'
    )
    input_price = _price("input price")
    output_price = _price("output price")
    context_window = models.PositiveIntegerField(
        null=True, blank=True, help_text="In tokens. Leave empty for the listed window."
    )

    class Meta:
        ordering = ("name",)
        verbose_name_plural = "model entries"

    def __str__(self) -> str:
        return self.name

    def save(self, *args: Any, **kwargs: Any) -> None:
        alias = kwargs.get("using") or router.db_for_write(ModelEntry, instance=self)
        with transaction.atomic(alias):
            if self.is_default:
                # Every row, so that two admins who each pick a default wait for one another.
                ModelEntry.objects.using(alias).update(is_default=False)
            super().save(*args, **kwargs)

    def clean(self) -> None:
        if (self.input_price is None) != (self.output_price is None):
            raise ValidationError("Give both prices, or neither.")
