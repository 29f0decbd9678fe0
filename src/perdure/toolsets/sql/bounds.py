"""What a query may read and return, whichever database runs it."""

from collections.abc import Sequence
from dataclasses import dataclass

from perdure.toolsets.selection import matches

CUT = " [cut]"
READ_ONLY = "Only one SELECT statement can be run, and it can change nothing."
SECRET_TABLES = (
    *("perdure_*", "django_session", "*_token", "knox_authtoken", "token_blacklist_*", "oauth2_provider_*"),
    *("socialaccount_socialtoken", "socialaccount_socialapp", "account_emailconfirmation", "mfa_authenticator"),
    *("otp_*device", "otp_static_statictoken", "pg_authid", "pg_user_mapping", "pg_subscription"),
    *("pg_statistic*", "pg_toast_*", "sqlite_dbpage", "sqlite_stat4"),  # they hold pieces of every table
)
"""They hold every user's runs, logins, passwords and tokens."""
SECRET_COLUMNS = (
    *("*password", "passwd", "pwd", "password*hash", "password*digest", "*secret", "*token"),
    *("session*key", "secret*key", "private*key", "*api*key"),
)
"""But for numbers and flags, such as `cost_per_token` and `has_password`."""


@dataclass(frozen=True, slots=True)
class Bounds:
    rows: int
    chars: int
    value_chars: int
    seconds: float
    deny: Sequence[str]
    allow: Sequence[str]

    def denies(self, name: str, part: str = "", *, secret: bool = False) -> bool:
        """For a table; or with `part`, for a column of a table or a table of a schema, by the globs with a dot."""
        names = [f"{name}.{part}" if part else name]
        deny, allow = ([glob for glob in globs if "." in glob or not part] for globs in (self.deny, self.allow))
        return (secret or matches(deny, names)) and not matches(allow, names)

    def hides(self, table: str, column: str, numeric: bool) -> bool:
        return self.denies(table, column, secret=not numeric and matches(SECRET_COLUMNS, [column]))

    @property
    def too_slow(self) -> str:
        return f"The query was stopped after {self.seconds:g} seconds. Make it do less."
