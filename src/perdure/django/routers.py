"""For a project that keeps Perdure in a database of its own, as one on MySQL must."""

from typing import Any

from perdure.django.database import alias


class Router:
    def db_for_read(self, model: Any, **_: Any) -> str | None:
        return alias() if model._meta.app_label == "perdure" else None

    db_for_write = db_for_read

    def allow_migrate(self, db: str, app_label: str, **_: Any) -> bool | None:
        if app_label == "perdure":
            return db == alias()
        return False if db == alias() != "default" else None
