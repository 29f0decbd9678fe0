"""What only Django has, on real servers, behind the middleware that is most likely to get in the way."""

import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psycopg
import pytest

from tests.api.site import Site, refusal, shown, up_to
from tests.django_app.servers import Server, served_project
from tests.serving import bearer, token, until

SETTINGS = """
import django
INSTALLED_APPS += ["rest_framework", "rest_framework.authtoken"]
_KINDS = [f"rest_framework.authentication.{kind}Authentication" for kind in ("Basic", "Session", "Token")]
REST_FRAMEWORK = {"DEFAULT_AUTHENTICATION_CLASSES": _KINDS}
MIDDLEWARE.insert(0, "django.middleware.gzip.GZipMiddleware")
MIDDLEWARE += ["django.contrib.auth.middleware.LoginRequiredMiddleware"] * (django.VERSION >= (5, 1))
DATABASES["default"]["ATOMIC_REQUESTS"] = SESSION_SAVE_EVERY_REQUEST = True
PERDURE["QUOTA"] = dict.fromkeys(["streams", "messages_per_minute", "executing_runs"]) | {"transfer_bytes": 1}
"""
IDS = {"ada": "1", "bob": "2", "root": "3", "olga": "4", "gone": "5"}
PREPARE = f"""
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from rest_framework.authtoken.models import Token

call_command("migrate", verbosity=0)
for name, id in {IDS}.items():  # all are staff, so that the admin's form logs them in
    flags = dict(is_staff=True, is_superuser=name == "root", is_active=name != "gone")
    Token.objects.create(key=name, user=User.objects.create_user(name, password="secret", id=id, **flags))
User.objects.get(username="olga").user_permissions.add(Permission.objects.get(codename="operate"))
"""
HI = {"agent": "support", "input": "Hi"}


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    project = served_project(tmp_path_factory.mktemp("migrated"), settings=SETTINGS)
    project.script(PREPARE)
    return project.folder / "db.sqlite3"


def copy_of(migrated, folder, **variables):
    shutil.copy(migrated, folder)
    return served_project(folder, settings=SETTINGS, **variables)


@contextmanager
def serving(project, *command):
    with Server(project, *command).started() as server, Site(f"{server.url}/ai") as site:
        site.server = server
        yield site


@pytest.fixture(scope="module", params=["gthread", "uvicorn"])
def site(request, migrated, tmp_path_factory):
    with serving(copy_of(migrated, tmp_path_factory.mktemp("site")), request.param) as site:
        yield site


def log_in(site, name, browser=None):
    browser, url = browser or site.caller(), f"{site.server.url}/admin/login/"
    form = {"username": name, "password": "secret", "csrfmiddlewaretoken": browser.get(url).cookies["csrftoken"]}
    assert browser.post(url, data=form).status_code == 302
    browser.headers["x-csrftoken"] = browser.cookies["csrftoken"]
    return browser


# Identity


def test_login_is_required_and_a_stranger_is_refused_not_redirected(site):
    assert site.nobody.get("/health").status_code == 200
    for caller in site.nobody, site.caller(cookie="sessionid=stale"):
        assert {refusal(caller.get("/runs")), refusal(caller.post("/runs", json=HI))} == {(401, "unauthorized")}


def test_a_login_owns_its_runs_and_needs_the_csrf_token_to_write(site):
    ada = log_in(site, "ada")
    accepted = ada.post("/runs", json=HI)
    run = ada.finish(accepted.json()["id"])
    assert (run["user"], run["output"]) == (IDS["ada"], "You said Hi")
    assert accepted.headers["location"] == f"/ai/runs/{run['id']}"
    assert ada.get(f"/files/{ada.upload(b'form')}").content == b"form"
    assert refusal(log_in(site, "bob").get(f"/runs/{run['id']}")) == (404, "not_found")
    assert refusal(ada.get("/metrics")) == (403, "forbidden")

    assert refusal(ada.post("/runs", json=HI, headers={"origin": "https://other.test"})) == (403, "csrf")
    assert refusal(ada.post("/runs", json=HI, headers={"x-csrftoken": "x" * 32})) == (403, "csrf")
    del ada.headers["x-csrftoken"]
    for headers in {}, {"authorization": "Token wrong"}, bearer("anon.made.up"):
        assert refusal(ada.post("/runs", json=HI, headers=headers)) == (403, "csrf")
    assert refusal(ada.post("/runs", json=HI, headers=bearer("wrong"))) == (401, "unauthorized")
    assert ada.read("/runs")["items"][0]["id"] == run["id"]


@pytest.mark.parametrize("name", ["root", "olga"])
def test_a_superuser_or_a_holder_of_the_permission_operates_and_still_owns_their_runs(site, name):
    operator, ada = log_in(site, name), log_in(site, "ada")
    run = ada.start("use refund")
    path = f"/runs/{run}/approvals/{ada.pending(run)[0]['id']}"
    assert [caller.post(path, json={"approve": True}).status_code for caller in (ada, operator)] == [403, 200]
    assert ada.finish(run)["output"] == "Done."
    assert operator.ask(agent="internal", conversation="own")["user"] == IDS[name]
    assert operator.read("/conversations/own")["messages"][-1]["content"] == "You said Hi"


def test_tokens_need_no_csrf_and_a_password_is_no_token(site):
    run = site.caller(authorization="Token bob").ask(agent="names")
    assert (run["user"], run["output"]) == (IDS["bob"], ["bob", "bob"])
    assert site.user(IDS["bob"]).finish(run["id"]) == run
    for name in "wrong", "gone":
        assert refusal(site.caller(authorization=f"Token {name}").get("/runs")) == (401, "unauthorized")
    assert refusal(site.nobody.get("/runs", auth=("ada", "secret"))) == (401, "unauthorized")

    root = log_in(site, "root")
    del root.headers["x-csrftoken"]
    root.headers.update(bearer(token("eve")))
    assert root.ask()["user"] == "eve"
    assert refusal(root.get("/metrics")) == (403, "forbidden")


def test_an_anonymous_conversation_follows_its_user_at_login(site):
    browser = site.caller()
    session = browser.post("/sessions").json()
    run = browser.ask("One", "greeter", conversation="visit")
    assert run["user"] == session["user"]
    assert refusal(browser.post("/runs", json=HI)) == (404, "not_found")

    log_in(site, "bob", browser).ask("Two", "greeter", conversation="visit")
    said = [message["content"] for message in log_in(site, "bob").read("/conversations/visit")["messages"]]
    assert said == ["One", "You said One", "Two", "You said Two"]
    assert "perdure" not in browser.cookies
    assert refusal(site.caller(session["token"]).get(f"/runs/{run['id']}")) == (404, "not_found")


def test_a_body_over_the_limit_is_refused_and_one_over_djangos_own_is_not(site):
    assert site.ada.post("/files", content=b"x" * 3 * 2**20).json()["size"] == 3 * 2**20
    assert refusal(site.ada.post("/runs", content=iter([b" " * 4 * 2**20, b"{}"]))) == (413, "too_large")


def test_a_large_download_counts_against_its_reader_only_until_it_is_sent(site):
    reader = site.caller(token("reader"), **{"accept-encoding": "identity"})
    path = f"/files/{reader.upload(b'x' * 16 * 2**20)}"
    with reader.stream("GET", path) as unread:
        assert unread.status_code == 200
        assert refusal(reader.get(path)) == (429, "too_many_transfers")
    for _ in range(2):  # after one that was given up, and after one that was read
        until(lambda: reader.get(path).is_success)


# Streams


def check_streaming(site, gate):
    """The model goes on only once the reader has its first word, so a buffered stream would never show it."""
    ada = log_in(site, "ada")
    assert "gzip" in ada.headers["accept-encoding"]
    with ada.follow(f"/runs/{ada.start(f'slow {gate}')}/events") as stream:
        seen = up_to(stream, "text.delta")
        assert shown(seen) == "Hel"
        gate.touch()
        assert up_to(stream, "run.completed")[-1]["data"]["output"] == "Hello there."


def test_text_arrives_while_the_model_is_still_writing(site, tmp_path):
    check_streaming(site, tmp_path / "gate")


def test_runserver_streams_too(migrated, tmp_path):
    with serving(copy_of(migrated, tmp_path), "runserver") as site:
        check_streaming(site, tmp_path / "gate")


def test_the_sync_worker_streams_but_ends_streams_and_waits_early_to_serve_others(migrated, tmp_path):
    gate = tmp_path / "gate"
    with serving(copy_of(migrated, tmp_path), "sync") as site:
        run = site.ada.start(f"slow {gate}")
        with site.ada.follow(f"/runs/{run}/events") as stream:
            seen = up_to(stream, "text.delta")
            assert site.nobody.get("/health", timeout=15).status_code == 200
            seen += stream
        assert site.ada.get(f"/runs/{run}?wait=60", timeout=15).json()["status"] == "running"
        with site.ada.follow(f"/runs/{run}/events", [event["id"] for event in seen if event["id"]][-1]) as stream:
            seen += up_to(stream, "text.delta")
            assert shown(seen) == "Hel"
            gate.touch()
            seen += stream
        assert site.ada.finish(run)["output"] == "Hello there."
    numbers = [event["seq"] for event in seen if event["seq"]]
    assert numbers == list(range(1, len(numbers) + 1))
    assert site.server.project.log().count("Booting worker") == 1


@pytest.mark.parametrize("kind", ["gthread", "uvicorn"])
def test_neither_open_streams_nor_the_orm_in_a_run_keep_a_connection(kind, postgres, postgres_url, tmp_path):
    def connections(last_query=""):
        where = f"datname = '{postgres_url.rpartition('/')[2]}' AND query LIKE '%{last_query}%'"
        return postgres.sql(f"SELECT count(*) FROM pg_stat_activity WHERE {where}")[0][0]

    project = served_project(tmp_path, postgres_url, SETTINGS)
    project.script(PREPARE)
    with serving(project, kind) as site, ExitStack() as streams:
        bob = site.user(IDS["bob"])
        runs = [bob.start(agent="names") for _ in range(10)]
        assert [bob.finish(run)["output"] for run in runs] == [["bob", "bob"]] * 10
        until(lambda: connections("auth_user") == 0)

        ada = log_in(site, "ada")
        run = ada.start("use share")
        opened = [streams.enter_context(ada.follow(f"/runs/{run}/events")) for _ in range(100)]
        assert {next(stream)["type"] for stream in opened} == {"run.queued"}
        assert connections() < 20

        streams.close()
        postgres.stop()
        assert refusal(site.caller(authorization="Token ada").get("/runs")) == (503, "store_unavailable")


def test_a_burst_of_logins_under_asgi_takes_few_connections(postgres, postgres_url, tmp_path):
    def blocked():
        sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        return postgres.sql(sql, postgres_url)[0][0]

    project = served_project(tmp_path, postgres_url, SETTINGS)
    project.script(PREPARE)
    with serving(project, "uvicorn") as site, ThreadPoolExecutor(40) as pool:
        ada = site.caller(authorization="Token ada")
        with psycopg.connect(postgres_url) as holder:
            holder.execute("LOCK auth_user")
            answers = pool.map(ada.get, ["/runs"] * 40)
            until(lambda: blocked() >= 16)
            time.sleep(0.3)  # for any that would come after
            assert blocked() == 16
            assert site.caller(cookie="theme=dark").get("/health").status_code == 200  # it has no login to look up
        assert {answer.status_code for answer in answers} == {200}


# Restarts


def packing(site, gate):
    run = site.user(IDS["ada"]).start(str(gate), "packer")
    until(gate.with_suffix(".marks").exists)
    return run


def outcome(site, run, gate):
    """What came of the tool, which must have run once."""
    assert site.operator.finish(run)["output"] == "Packed."
    assert gate.with_suffix(".marks").read_text() == "x"
    (data,) = [e["data"] for e in site.operator.read(f"/runs/{run}/events")["items"] if e["type"] == "tool.completed"]
    return data["outcome"]


@pytest.mark.parametrize(
    ("kind", "number"),
    [("sync", "SIGTERM"), ("gthread", "SIGTERM"), ("gthread", "SIGHUP"), ("uvicorn", "SIGTERM")],
)
def test_a_graceful_stop_ends_streams_lets_a_tool_finish_and_hands_over_at_once(migrated, tmp_path, kind, number):
    tool, model = tmp_path / "tool", tmp_path / "model"
    project = copy_of(migrated, tmp_path, PERDURE_LEASE_SECONDS="600")  # waiting for it would fail the test
    with ExitStack() as stack:
        site = stack.enter_context(serving(project, kind))
        packed, talking = packing(site, tool), site.ada.start(f"slow {model}")
        with site.ada.follow(f"/runs/{talking}/events") as stream:
            up_to(stream, "text.delta")
            site.server.process.send_signal(getattr(signal, number))
            opening = threading.Timer(1.5, tool.touch)
            opening.start()
            stack.callback(opening.join)
            began = time.monotonic()
            assert "run.completed" not in [event["type"] for event in stream]
            assert time.monotonic() - began < 15  # it ended for the stop, and not of old age
        if number == "SIGTERM":
            site.server.process.wait(60)
            site = stack.enter_context(serving(project, kind))
        model.touch()
        assert site.user("ada").finish(talking)["output"] == "Hello there."
        assert outcome(site, packed, tool) == "ok"
    assert "Traceback" not in project.log()


@pytest.mark.parametrize("kind", ["gthread", "uvicorn"])
def test_a_kill_loses_no_run_and_repeats_no_tool(migrated, tmp_path, kind):
    tool, model = tmp_path / "tool", tmp_path / "model"
    project = copy_of(migrated, tmp_path, PERDURE_LEASE_SECONDS="2")
    with serving(project, kind) as site:
        packed, talking = packing(site, tool), site.ada.start(f"slow {model}")
        site.server.kill()
    model.touch()
    with serving(project, kind) as site:
        assert site.ada.finish(talking)["output"] == "Hello there."
        assert outcome(site, packed, tool) == "unknown"
