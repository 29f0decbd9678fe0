from typing import Any

from django.core.management.base import BaseCommand, CommandError

from perdure.core.errors import UsageError
from perdure.django import credentials


class Command(BaseCommand):
    help = "Encrypt every provider's key with the newest secret, so that earlier secrets can be dropped."

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            count = credentials.rotate()
        except UsageError as error:
            raise CommandError(str(error)) from None
        self.stdout.write(f"Keys encrypted with the newest secret: {count}.")
