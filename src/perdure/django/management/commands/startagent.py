import keyword
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from django.apps import apps
from django.core.management.base import BaseCommand, CommandError, CommandParser

from perdure.django import conf


class Command(BaseCommand):
    help = "Writes an agent that logged-in users can run, and its test. No file is ever overwritten."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", help="The agent's name.")
        parser.add_argument("app", nargs="?", help="The app to put it in, which is made if need be. Default: name.")

    def handle(self, *, name: str, app: str | None, **_: Any) -> None:
        app = app or name
        for word in name, app:
            if not (word.isidentifier() and word.isascii()) or keyword.iskeyword(word):
                raise CommandError(f"{word!r} cannot be a name in Python. Choose one such as order_support.")
        if name in conf.programs():
            raise CommandError(f"There is an agent or workflow named {name!r} already. Choose another name.")
        config = apps.app_configs.get(app)
        folder = Path(config.path if config else app).absolute()
        elsewhere = "site-packages" in folder.parts or (not config and not folder.is_dir() and find_spec(app))
        if elsewhere or folder.is_file():
            raise CommandError(f"The name {app!r} is taken. Name another app: manage.py startagent {name} APP")
        for taken in "agents.py", "agents", "test_agents.py":
            if (folder / taken).exists():
                raise CommandError(f"{folder / taken} exists, so nothing was written. Add to it, or name another app.")

        if not folder.exists():
            folder.mkdir()
            (folder / "__init__.py").touch()
        for stem in "agents", "test_agents":
            template = Template((files("perdure.django") / "template" / f"{stem}.txt").read_text())
            with (folder / f"{stem}.py").open("x") as file:
                file.write(template.substitute(name=name))
            self.stdout.write(f"Wrote {file.name}")
        self.stdout.write(f"Next: {'' if config else f'add {app!r} to INSTALLED_APPS, and '}run manage.py test {app}")
