import sqlite3
from contextlib import closing

import pytest

from perdure import Runtime, ToolError, UsageError
from perdure.testing import call
from perdure.toolsets import SQL
from tests.toolsets.using import scripted, use

SCHEMA = """
CREATE TABLE artists (id integer PRIMARY KEY, name text NOT NULL);
CREATE TABLE "Odd ""Name" (artist integer REFERENCES artists (id), price numeric);
CREATE TABLE staff (salary text);
CREATE VIEW payroll AS SELECT * FROM staff;
INSERT INTO artists VALUES (1, 'Åsa'), (2, '100% ?'), (3, 'c;');
INSERT INTO "Odd ""Name" VALUES (1, 0.99);
INSERT INTO staff VALUES ('MARKER');
CREATE TABLE users (id integer, password text);
INSERT INTO users VALUES (1, 'MARKER');
CREATE TABLE uses (input_tokens integer, cost_per_token real, time_to_first_token integer, has_password boolean);
CREATE TABLE web_logins ("accessToken" text);
CREATE TABLE nft_token (name text);
"""
COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture(scope="module")
def urls(postgres, tmp_path_factory):
    """One database of each kind for all the tests, as none can change it."""
    path = tmp_path_factory.mktemp("sql") / "a b?.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(SCHEMA)
    superuser = postgres.create_database()
    postgres.sql("CREATE ROLE sql_owner LOGIN PASSWORD 'MARKER'; GRANT ALL ON SCHEMA public TO sql_owner", superuser)
    owner = superuser.replace("postgres@", "sql_owner:MARKER@")
    writer = "CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'DELETE FROM staff'; CREATE SEQUENCE numbers"
    postgres.sql(SCHEMA + writer, owner)
    yield {"sqlite": f"sqlite:///{path}", "superuser": superuser, "owner": owner}
    postgres.drop_database(superuser)
    postgres.sql("DROP ROLE sql_owner")


@pytest.fixture(params=["sqlite", "superuser", "owner"])
def url(request, urls):
    return urls[request.param]


async def test_listing_describing_sampling_and_querying(url):
    listed, described, sampled, queried, unknown = await use(
        [SQL(url)],
        call("list_tables"),
        call("describe_table", table='odd "name'),
        call("sample_rows", table='Odd "Name'),
        call("query", sql="SELECT name, NULL AS name FROM artists WHERE name NOT LIKE 'Å%' ORDER BY id DESC; -- x"),
        call("sample_rows", table="artists; DROP TABLE artists"),
    )
    assert listed[1]["tables"][1:] == ["artists", "payroll", "staff", "users", "uses", "web_logins"]
    assert "REFERENCES artists" in described[1]
    assert sampled[1] == {"columns": ["artist", "price"], "rows": [[1, 0.99]]}
    assert queried[1] == {"columns": ["name", "name"], "rows": [["c;", None], ["100% ?", None]]}
    assert "no table" in unknown[1]
    with pytest.raises(ToolError, match="nme"):
        SQL(url).query("SELECT nme FROM artists")


def test_a_write_that_looks_like_a_read_is_refused(url, tmp_path):
    sql, target = SQL(url), tmp_path / "made"
    for statement in [
        "DELETE FROM staff",
        "WITH d AS (DELETE FROM staff RETURNING *) SELECT * FROM d",
        "WITH d AS (SELECT 1) DELETE FROM staff RETURNING *",
        "SELECT 1; DELETE FROM staff",
        "SELECT 1) q; COMMIT; DELETE FROM staff; COMMIT; SELECT * FROM (SELECT 1",
        "SET TRANSACTION READ WRITE",
        "SELECT set_config('transaction_read_only', 'off', true), wipe()",
        "SELECT wipe()",
        "SELECT nextval('numbers')",
        "SELECT * INTO copied FROM staff",
        "CREATE TEMP TABLE t (a integer)",
        "EXPLAIN ANALYZE DELETE FROM staff",
        f"ATTACH '{target}' AS other",
        f"VACUUM INTO '{target}'",
        "PRAGMA writable_schema = ON",
        "UPDATE sqlite_master SET sql = ''",
        "",
    ]:
        with pytest.raises(ToolError):
            sql.query(statement)
    assert sql.query("SELECT count(*) FROM staff")["rows"] == [[1]]
    assert not target.exists()


def test_a_superuser_s_powers_are_not_the_model_s(urls):
    sql, read = SQL(urls["superuser"]), "SELECT pg_read_file(''PG_VERSION'')"
    for statement in [
        "SELECT pg_read_file('PG_VERSION')",
        f"SELECT set_config('role', 'none', true), query_to_xml('{read}', true, true, '')",
        f"SELECT set_config('session_authorization', 'postgres', true), query_to_xml('{read}', true, true, '')",
        "SELECT rolpassword FROM pg_shadow s JOIN pg_authid a ON a.oid = s.usesysid",
        "SELECT passwd FROM pg_shadow",
    ]:
        with pytest.raises(ToolError, match=r"InsufficientPrivilege|permission denied|off limits"):
            sql.query(statement)


def test_denied_tables_are_not_read_by_any_route(url):
    sql = SQL(url, deny=["STA*"])
    assert "staff" not in sql.list_tables()["tables"]
    for statement in [
        "SELECT * FROM staff",
        "SELECT count(*) FROM Staff",
        "SELECT * FROM payroll",
        "SELECT salary FROM (SELECT NULL AS salary) q FULL JOIN staff USING (salary)",
        'SELECT salary FROM (SELECT NULL AS salary) q NATURAL FULL JOIN "staff"',
        "SELECT CAST(salary AS integer) FROM staff",
        "SELECT query_to_xml('SELECT * FROM staff', true, true, '')",
        "SELECT query_to_xml('SELECT salary::int FROM staff', true, true, '')",
    ]:
        with pytest.raises(ToolError) as caught:
            sql.query(statement)
        assert "MARKER" not in str(caught.value)


@pytest.mark.parametrize("name", ["staf", "salary", "main.staff", "staff.salery"])
def test_a_denied_name_that_matches_nothing_leaves_nothing_open(url, name):
    with pytest.raises(UsageError, match=f"names '{name}'"):
        SQL(url, deny=[name]).query("SELECT * FROM staff")
    sql = SQL(url, deny=iter(["Staff", "users.ID", "payroll.salary", "absent*"]))
    assert sql.query("SELECT count(*) FROM artists")["rows"] == [[3]]


def test_a_misspelt_name_in_quotes_is_not_taken_for_text(url):
    sql = SQL(url)
    for query in 'SELECT sum("ib") FROM artists', """SELECT '"', 1 /* " */ FROM artists WHERE"ib"<>'x' -- '""":
        with pytest.raises(ToolError, match=r"column.* .?ib"):
            sql.query(query)
    found = sql.query("""SELECT sum("artist") "a`""b", '"ib"' AS c FROM "Odd ""Name" -- "ib\"""")
    assert found == {"columns": ['a`"b', "c"], "rows": [[1, '"ib"']]}


def test_passwords_are_off_limits_in_a_table_of_any_name(url):
    for statement in [
        "SELECT * FROM users",
        "SELECT to_json(u) FROM users u",
        "SELECT id FROM users WHERE password LIKE 'M%'",
        "SELECT password FROM (SELECT NULL AS password) q FULL JOIN users USING (password)",
    ]:
        with pytest.raises(ToolError):
            SQL(url).query(statement)
    assert SQL(url, allow=["users.password"]).query("SELECT * FROM users")["rows"] == [[1, "MARKER"]]
    assert SQL(url).query("SELECT count(*) FROM artists a JOIN artists b USING (id)")["rows"] == [[3]]


def test_numbers_are_no_secrets_and_an_allowed_table_keeps_its_own(url):
    assert len(SQL(url).sample_rows("uses")["columns"]) == 4
    sql = SQL(url, deny=["*", "uses.cost_*"], allow=["web_*", "nft_token", "uses"])
    assert sql.sample_rows("nft_token")["columns"] == ["name"]
    for table, column in ("web_logins", "accessToken"), ("uses", "cost_per_token"):
        with pytest.raises(ToolError, match=column):
            sql.sample_rows(table)


def test_the_other_columns_of_such_a_table_can_be_read(urls, postgres):
    postgres.sql("REVOKE SELECT ON users FROM sql_owner; GRANT SELECT (id) ON users TO sql_owner", urls["superuser"])
    try:
        for url in urls["sqlite"], urls["owner"]:
            assert SQL(url).query("SELECT id FROM users")["rows"] == [[1]]
    finally:
        postgres.sql("GRANT SELECT ON users TO sql_owner", urls["superuser"])


def test_postgresql_has_no_other_way_to_a_denied_table(urls):
    sql = SQL(urls["superuser"], deny=["public.staff"])
    assert "staff" not in sql.list_tables()["tables"]
    ((overflow,),) = sql.query("SELECT reltoastrelid::regclass FROM pg_class WHERE relname = 'staff'")["rows"]
    for table in "staff", overflow:
        with pytest.raises(ToolError, match="off limits"):
            sql.query(f"SELECT * FROM {table}")
    long = sql.query("SELECT max(length(ev_action::text)) FROM pg_rewrite")  # its own long values are kept there too
    assert long["rows"][0][0] > 10_000


async def test_the_runtime_s_own_tables_are_off_limits(shared_database):
    async with Runtime([scripted([])], database=shared_database) as runtime:
        await runtime.submit("worker", "Go.")
        assert SQL(shared_database).list_tables()["tables"] == []
        with pytest.raises(ToolError, match="perdure_events"):
            SQL(shared_database).query("SELECT * FROM perdure_events")


def test_rows_size_and_time_are_limited(url):
    endless = SQL(url, max_rows=3).query(COUNTING + "SELECT i FROM n")
    assert endless["rows"] == [[1], [2], [3]]
    assert "truncated" in endless
    assert "truncated" not in SQL(url, max_rows=3).query("SELECT * FROM artists")
    assert SQL(url, max_value_chars=2).query("SELECT name FROM artists WHERE id = 1")["rows"] == [["Ås [cut]"]]
    for most, count in (20, 1), (5, 0):
        result = SQL(url, max_chars=most).query("SELECT * FROM artists ORDER BY id")
        assert (len(result["rows"]), "truncated" in result) == (count, True)
    with pytest.raises(ToolError, match=r"stopped after 0\.1 seconds"):
        SQL(url, timeout=0.1).query(COUNTING + "SELECT count(*) FROM n")


def test_values_keep_their_meaning(urls):
    values = "12345678901234567890.5, 'infinity'::date, '\\x01'::bytea, ARRAY[1], '{\"a\": 1}'::json, true, 'a'"
    expected = ["12345678901234567890.5", "infinity", "\\x01", [1], {"a": 1}, True, "a"]
    assert SQL(urls["owner"]).query(f"SELECT {values}")["rows"] == [expected]
    statement = "SELECT x'01', 1e999, CAST(x'ff' AS text), value FROM json_each('[7]')"
    assert SQL(urls["sqlite"]).query(statement)["rows"] == [["\\x01", "inf", "\ufffd", 7]]


def test_a_full_text_table_can_be_searched(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.executescript("CREATE VIRTUAL TABLE notes USING fts5(body); INSERT INTO notes VALUES ('a kettle')")
    assert SQL(tmp_path / "a.db").query("SELECT * FROM notes WHERE notes MATCH 'kettle'")["rows"] == [["a kettle"]]


async def test_no_error_holds_the_password(urls):
    ((outcome, said),) = await use([SQL(lambda ctx: urls["owner"].replace("MARKER", "MARKER2"))], call("list_tables"))
    assert (outcome, "MARKER" in said) == ("error", False)
    with pytest.raises(UsageError) as caught:
        SQL("mysql://me:MARKER@localhost/shop")
    assert "MARKER" not in str(caught.value)


def test_chinook(data):
    sql = SQL(data / "chinook/chinook.sqlite")
    assert len(sql.list_tables()["tables"]) == 11
    assert "FOREIGN KEY" in sql.describe_table("track")
    assert sql.query("SELECT count(*), round(sum(Total), 2) FROM Invoice")["rows"] == [[412, 2328.6]]
    assert len(sql.query("SELECT * FROM Track")["rows"]) == 200


def test_the_tokens_of_a_django_site_are_off_limits(tmp_path):
    with closing(sqlite3.connect(tmp_path / "site.db")) as connection:
        connection.executescript("CREATE TABLE authtoken_token (key TEXT); CREATE TABLE shop_order (id INT)")
    assert SQL(tmp_path / "site.db").list_tables()["tables"] == ["shop_order"]
    with pytest.raises(ToolError, match="prohibited"):
        SQL(tmp_path / "site.db").query("SELECT key FROM authtoken_token")
