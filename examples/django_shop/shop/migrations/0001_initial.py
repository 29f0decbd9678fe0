from django.conf import settings
from django.db import migrations, models

FIELDS = [
    ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
    ("customer", models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE)),
    ("item", models.CharField(max_length=100)),
    ("price", models.DecimalField(max_digits=8, decimal_places=2)),
    ("refunded", models.BooleanField(default=False)),
]


class Migration(migrations.Migration):
    initial = True
    dependencies = (migrations.swappable_dependency(settings.AUTH_USER_MODEL),)
    operations = (migrations.CreateModel("Order", FIELDS),)
