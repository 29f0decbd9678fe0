from django.conf import settings
from django.db import migrations, models

_FIELDS = [
    ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
    ("customer", models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)),
    ("refunded", models.BooleanField(default=False)),
]


class Migration(migrations.Migration):
    dependencies = (migrations.swappable_dependency(settings.AUTH_USER_MODEL),)
    operations = (migrations.CreateModel("Order", _FIELDS),)
