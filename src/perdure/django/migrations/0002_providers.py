import django.core.validators
import django.db.models.deletion
from django.db import migrations, models

import perdure.django.credentials
import perdure.django.entries


class Migration(migrations.Migration):
    dependencies = [("perdure", "0001_initial")]  # noqa: RUF012

    operations = [  # noqa: RUF012
        migrations.CreateModel(
            name="Credential",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=100, unique=True)),
                ("provider", models.CharField(max_length=50)),
                (
                    "base_url",
                    models.CharField(
                        blank=True,
                        help_text="Leave empty for the provider's own.",
                        max_length=500,
                        validators=[perdure.django.credentials.check_url],
                        verbose_name="base URL",
                    ),
                ),
                ("encrypted_key", models.TextField(blank=True, editable=False)),
            ],
            options={
                "ordering": ("name",),
            },
        ),
        migrations.CreateModel(
            name="ModelEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "name",
                    models.SlugField(help_text='An agent asks for the entry "fast" with model="db:fast".', unique=True),
                ),
                (
                    "model",
                    models.CharField(
                        help_text="The provider's name for it, such as gpt-4o-mini.",
                        max_length=200,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\.\\.", "A model's name cannot hold '..'.", inverse_match=True
                            )
                        ],
                    ),
                ),
                (
                    "is_default",
                    models.BooleanField(
                        default=False, help_text="Agents that name no model use this one.", verbose_name="default"
                    ),
                ),
                (
                    "settings",
                    models.JSONField(
                        blank=True,
                        help_text='Such as {"temperature": 0.2, "max_tokens": 500}.',
                        null=True,
                        validators=[perdure.django.entries.check_settings],
                    ),
                ),
                (
                    "input_price",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars per million tokens. Leave both empty for the listed price.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(0)],
                        verbose_name="input price",
                    ),
                ),
                (
                    "output_price",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars per million tokens. Leave both empty for the listed price.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(0)],
                        verbose_name="output price",
                    ),
                ),
                (
                    "context_window",
                    models.PositiveIntegerField(
                        blank=True, help_text="In tokens. Leave empty for the listed window.", null=True
                    ),
                ),
                (
                    "credential",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="entries", to="perdure.credential"
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "model entries",
                "ordering": ("name",),
            },
        ),
    ]
