"""The store's own SQL makes the tables. Django is only told that they exist."""

from typing import Any

from django.db import migrations, models

from perdure.django import database
from perdure.store import schema

_OTHER_TABLES = {
    "counters": "key",
    "drafts": "run",
    "events": "run",
    "feedback": "run",
    "files": "id",
    "keys": "key",
    "outbox": "id",
    "programs": "name",
    "receivers": "id",
    "schedules": "name",
    "secrets": "name",
    "signals": "run",
    "spent": "program",
    "workers": "id",
}


def create(apps: Any, editor: Any) -> None:
    if editor.connection.vendor in database.VENDORS:
        with editor.connection.cursor() as cursor:
            schema.migrate(database.transaction_on(cursor))


def drop(apps: Any, editor: Any) -> None:
    for table in *_OTHER_TABLES, "runs", "conversations", "requests", "format":
        editor.execute(f"DROP TABLE IF EXISTS perdure_{table}")


def _model(name: str, table: str, fields: dict[str, Any], *permissions: str, **options: Any) -> migrations.CreateModel:
    options |= {"db_table": f"perdure_{table}", "default_permissions": permissions}
    return migrations.CreateModel(name, list(fields.items()), options, managers=[("_undumped", models.Manager())])


def _key(**options: Any) -> Any:
    return models.TextField(primary_key=True, serialize=False, **options)


def _texts(*names: str, null: bool = False) -> dict[str, Any]:
    return {name: models.TextField(null=null) for name in names}


_STATE = [
    _model(
        "Run",
        "runs",
        {
            "id": _key(),
            **_texts("program", "root", "status", "tenant", "user_id", "queue"),
            **_texts("parent", "conversation", "error_code", null=True),
            "created_at": models.FloatField(),
            "ended_at": models.FloatField(null=True),
            "input_tokens": models.BigIntegerField(),
            "output_tokens": models.BigIntegerField(),
            "cost": models.FloatField(null=True),
        },
        "view",
        "change",
        permissions=(("operate", "Can act as an operator of the agents' API"),),
    ),
    _model(
        "Conversation",
        "conversations",
        {
            "uid": _key(),
            "name": models.TextField(db_column="id"),
            **_texts("tenant", "user_id"),
            **_texts("title", "active_run", null=True),
            "turns": models.IntegerField(),
            "created_at": models.FloatField(),
            "updated_at": models.FloatField(),
        },
        "view",
        "delete",
    ),
    _model(
        "Approval",
        "requests",
        {
            "id": _key(),
            **_texts("run", "root"),
            "seq": models.IntegerField(),
            "expires_at": models.FloatField(null=True),
        },
        "view",
        "change",
    ),
    *(_model(f"{table.title()}Table", table, {"id": _key(db_column=key)}) for table, key in _OTHER_TABLES.items()),
]


class Migration(migrations.Migration):
    initial = True
    operations = (migrations.SeparateDatabaseAndState([migrations.RunPython(create, drop)], _STATE),)
