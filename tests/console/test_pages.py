"""Every page of the console in Chromium, used as an operator would, with axe on each state of it."""

import csv
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from perdure import Runtime, models
from perdure.observe import Case, evaluate
from perdure.server import Server
from perdure.testing import ScriptedModel
from tests.api.conftest import UNLIMITED
from tests.api.site import Site
from tests.browser import off_the_loop, violations
from tests.console import shop
from tests.django_app import servers
from tests.serving import IDENTITY, KEY, serve

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
TORN = "The blanket in order 13 arrived torn."
LONG_ID = 2**60 + 1
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    database = f"sqlite:///{tmp_path_factory.mktemp('console')}/perdure.db"
    runtime = Runtime(shop.PROGRAMS, database=database, schedules=shop.SCHEDULES)
    with serve(Server(runtime, **IDENTITY, quota=UNLIMITED, models=["openai:other"])) as url, Site(url) as site:
        site.runtime, site.torn = runtime, site.ada.ask(TORN)["id"]
        site.failed = site.user(HOSTILE).ask(f"{HOSTILE} card")["id"]
        site.ada.post(f"/runs/{site.torn}/feedback", json={"score": 1, "comment": HOSTILE})
        yield site


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(viewport={"width": 1300, "height": 900}, extra_http_headers={"x-api-key": KEY})


@pytest.fixture
def visit(site, tab):
    """Opens a place in the console. No test may cause a script's error, or anything that the CSP forbids."""
    problems = []

    def note(problem):
        if isinstance(problem, Exception) or "Content Security Policy" in problem.text:
            problems.append(problem)

    def visit(place):
        tab.goto(f"{site.url}/console#/{place}")
        return tab

    tab.on("pageerror", note)
    tab.on("console", note)
    yield visit
    tab.remove_listener("pageerror", note)
    tab.remove_listener("console", note)
    assert problems == []
    assert tab.locator("main img, main script").count() == 0


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def check_accessible(page):
    """In the theme that the last check did not have, so that both are covered at half the cost."""
    press(page, "Switch between light and dark")
    expect(page.get_by_text("Loading…")).to_have_count(0)
    assert violations(page) == []


def test_signing_in_and_out(browser, site):
    with browser.new_context(viewport={"width": 390, "height": 800}) as phone:
        page = phone.new_page()
        page.goto(f"{site.url}/console/#/runs/{site.torn}")
        page.get_by_label("Operator's key").fill("wrong")
        press(page, "Sign in")
        expect(page.get_by_role("alert")).to_contain_text("not an operator's key")
        assert violations(page) == []
        page.get_by_label("Operator's key").fill(KEY)
        press(page, "Sign in")
        expect(page.get_by_role("region", name="Step")).to_contain_text(TORN)
        assert page.evaluate("[document.cookie, document.documentElement.scrollWidth]") == ["", 390]
        press(page, "Sign out")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_an_end_user_is_asked_to_sign_in_and_shown_no_error(browser, site):
    with browser.new_context(extra_http_headers={"authorization": site.ada.headers["authorization"]}) as theirs:
        page = theirs.new_page()
        page.goto(f"{site.url}/console")
        expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
        assert page.get_by_role("alert").count() == 0


def test_runs_are_filtered_searched_and_exported_and_new_ones_appear(visit, site):
    page = visit("runs")
    rows = page.locator("tbody tr")
    expect(rows.filter(has_text=HOSTILE)).to_contain_text("bad_request")
    check_accessible(page)
    page.get_by_label("Search words").fill("zebra")
    expect(page.get_by_text("No run matches")).to_be_visible()
    site.ada.start("=zebra()")
    expect(rows).to_have_text([re.compile(r"completed.*You said: =zebra")])
    with page.expect_download() as download:
        press(page, "Export CSV")
    (row,) = csv.DictReader(Path(download.value.path()).read_text("utf-8-sig").splitlines())
    assert (row["input"], row["user"]) == ("'=zebra()", "ada")

    page.get_by_label("Search words").fill("")
    page.get_by_label("Agent", exact=True).select_option("policies")
    page.get_by_label("Status").select_option("completed")
    page.get_by_label("Time").select_option("Last hour")
    page.get_by_label("User").fill("ada")
    expect(page).to_have_url(re.compile(r"#/runs\?(?!.*q=).*user=ada"))
    expect(rows.first).to_contain_text("Does it qualify")
    page.get_by_label("Time").select_option("between")
    page.get_by_label("to", exact=True).fill("2001-01-01T00:00")
    expect(rows).to_have_count(0)
    page.get_by_label("Search words").fill(site.torn)
    expect(page.get_by_role("heading", level=1)).to_have_text("support")


def test_a_filter_keeps_what_is_typed_while_the_address_changes(visit):
    page = visit("runs?user=b")
    expect(page.get_by_label("User")).to_have_value("b")
    page.get_by_label("User").evaluate("""(box) => {
        const type = (text) => ((box.value = text), box.dispatchEvent(new Event("input")));
        addEventListener("hashchange", () => type("ada"), { capture: true, once: true });
        type("ad");
    }""")
    expect(page).to_have_url(re.compile("user=ada$"))
    expect(visit("runs").get_by_label("User")).to_have_value("")


def test_a_run_shows_its_prompts_tools_errors_and_children(visit, site):
    page = visit(f"runs/{site.torn}")
    timeline, step = (page.get_by_role("region", name=name, exact=True) for name in ("Timeline", "Step"))
    expect(step).to_contain_text(re.compile(f"You are the shop's assistant.*{TORN}.*Reply.*find_order", re.DOTALL))
    expect(page.get_by_role("definition").last).to_contain_text(HOSTILE)
    timeline.get_by_role("button", name="track_parcel error").click()
    expect(step).to_contain_text("Traceback")
    check_accessible(page)
    timeline.get_by_role("button", name="scripted:small").last.click()
    expect(step).to_contain_text("result of search_policies")
    page.get_by_label("Show").select_option("Problems")
    expect(timeline.get_by_role("listitem")).to_have_count(1)
    expect(visit("runs/nothing").get_by_role("alert")).to_contain_text("There is no run")


def test_forking_with_another_message_or_model_leads_to_a_comparison(visit, site, monkeypatch):
    resolve, other = models.resolve, ScriptedModel("I am another model.", name="openai:other")
    monkeypatch.setattr(models, "resolve", lambda model: other if model == other.name else resolve(model))
    page = visit(f"runs/{site.torn}")
    press(page, "Fork")
    expect(page.get_by_role("dialog").get_by_label("Input")).to_have_value(TORN)
    assert violations(page) == []
    page.get_by_role("dialog").get_by_label("Input").fill("The blanket is fine.")
    press(page, "Fork and compare")
    fork = page.get_by_role("region", name="Second run")
    expect(fork).to_contain_text("You said: The blanket is fine.")
    expect(fork.locator("ins").first).to_have_text("is")
    check_accessible(page)

    page.get_by_role("region", name="First run").get_by_role("button", name="scripted:large").last.click()
    press(page, "Fork from here")
    page.get_by_role("dialog").get_by_label("Model").select_option("openai:other")
    page.get_by_label("A message to add").fill("Be brief.")
    press(page, "Fork and compare")
    expect(fork).to_contain_text("I am another model.")
    expect(fork.get_by_role("button", name="find_order inherited")).to_be_visible()
    assert [message.role for message in other.requests[0].messages] == ["user", *["assistant", "tool"] * 2, "user"]


def test_a_run_is_paused_cancelled_and_retried_and_its_page_follows(visit, site):
    site.ada.pending(run := site.ada.start("Refund order 5"))
    page = visit(f"runs/{run}")
    status = page.locator(".kin .badge")
    for action, result in ("Pause", "paused"), ("Resume", "waiting"), ("Cancel", "cancelled"):
        press(page, action)
        expect(status).to_have_text(result)
    press(page, "Retry")
    expect(page.get_by_text("retry of")).to_be_visible()
    retry = site.operator.read(f"/runs/{run}")["retried_by"]
    site.operator.post(f"/runs/{retry}/approvals/{site.ada.pending(retry)[0]['id']}", json={"approve": True})
    expect(status).to_have_text("completed")


def test_the_inbox_approves_edits_denies_and_answers(visit, site):
    edited, denied = (site.ada.start(f"Refund order {order}") for order in (71, 72))
    asked = site.operator.start(HOSTILE, "restock")
    page = visit("inbox")
    requests = page.locator("form")
    expect(requests).to_have_count(3)
    requests.first.get_by_role("button", name="Edit arguments").click()
    check_accessible(page)
    page.get_by_label("Arguments").fill(f'{{"order": {LONG_ID}, "amount": 5}}')
    requests.first.get_by_role("button", name="Approve").click()
    expect(requests).to_have_count(2)
    page.get_by_label("Reason").fill("Too late.")
    page.get_by_label("Reason").press("Enter")
    press(page, "Deny")
    press(page, "North Mill")
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    assert site.ada.finish(edited)["output"].startswith(f"Refunded 5.00 for order {LONG_ID}.")
    assert "Too late." in site.ada.finish(denied)["output"]
    assert site.operator.finish(asked)["output"] == f"Ordered {HOSTILE} from North Mill."
    visit(f"runs/{edited}").get_by_role("button", name="Approval: refund").click()
    expect(page.get_by_role("region", name="Step")).to_contain_text(f'"order": {LONG_ID}')


def test_the_playground_holds_a_conversation_and_runs_a_workflow(visit, site):
    page = visit("playground?agent=support")
    talk = page.get_by_role("log")
    for said, heard in (HOSTILE, f"You said: {HOSTILE}"), ("Refund order 9", "Approve refund?"):
        page.get_by_label("Message").fill(said)
        page.keyboard.press("Enter")
        expect(talk).to_contain_text(heard)
    check_accessible(page)
    press(page, "Approve")
    expect(talk).to_contain_text("Refunded 89.00 for order 9.")
    assert len({run["conversation"] for run in site.operator.read("/runs", limit=2)["items"]}) == 1

    page.get_by_label("Agent").select_option("audit")
    page.get_by_label("Input, as JSON or text").fill("many")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("integer")
    page.get_by_label("Input, as JSON or text").fill("250")
    press(page, "Send")
    press(page, "Show more (52 left)")
    expect(page.get_by_role("region", name="Timeline").get_by_role("listitem")).to_have_count(252)


def test_charts_give_the_figures_by_agent_model_and_user(visit, site):
    page = visit("charts")
    expect(page.get_by_role("img", name="over time. Its highest")).to_have_count(5)
    check_accessible(page)
    page.get_by_role("link", name="By model").click()
    expect(page.get_by_role("row", name="scripted:small")).to_be_visible()
    page.get_by_role("link", name="By user").click()
    page.get_by_role("link", name=HOSTILE).click()
    expect(page.get_by_role("definition").nth(1)).to_have_text("100%1 runs")
    with page.expect_download() as download:
        press(page, "Export CSV")
    assert len(Path(download.value.path()).read_text("utf-8").splitlines()) == 1 + 24


def test_agents_schedules_queues_and_workers(visit, site):
    page = visit("agents")
    expect(page.get_by_role("region", name="support")).to_contain_text("Tools: find_order, track_parcel")
    restock = page.get_by_role("region", name="restock")
    for action, result in ("Pause", "paused"), ("Start", "healthy"):
        restock.get_by_role("button", name=action).click()
        expect(restock.get_by_text(result, exact=True)).to_be_visible()
    check_accessible(page)
    off_the_loop(site.runtime.submit_sync, "audit", 1, queue="nightly", delay=3_600)
    rows = {
        "schedules": "nightly audit audit 30 2 * * * Europe/Oslo",
        "queues": "nightly audit 1 0",
        "workers": "of 100",
    }
    for place, row in rows.items():
        expect(visit(place).get_by_role("row", name=row)).to_be_visible()
        check_accessible(page)


def test_evals_show_their_failed_checks_and_lead_to_their_runs(visit, site):
    page = visit("evals")
    expect(page.get_by_text("There are no results")).to_be_visible()
    cases = [Case(input="Hi", expected="You said: Hi"), Case(input=HOSTILE, expected="Goodbye")]
    off_the_loop(site.runtime.sync, evaluate("support", cases, name="greetings", repeats=2, runtime=site.runtime))
    expect(page.get_by_role("row", name="failed greetings support 1 of 2 50%")).to_be_visible()
    check_accessible(page)
    page.get_by_role("link", name="greetings").click()
    expect(page.locator("details[open]")).to_contain_text("Goodbye")
    check_accessible(page)
    page.locator("details[open]").get_by_role("link").first.click()
    expect(page.get_by_role("region", name="Step")).to_contain_text(HOSTILE)


DJANGO_USERS = """
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import Client

call_command("migrate", verbosity=0)
for name in "both", "staff", "permitted":
    user, browser = User.objects.create_user(name, is_staff=name != "permitted"), Client()
    user.user_permissions.set(Permission.objects.filter(codename="operate") if name != "staff" else [])
    browser.force_login(user)
    print(name, browser.cookies["sessionid"].value)
"""


def test_under_django_it_takes_staff_with_the_permission(browser, tmp_path):
    project = servers.served_project(tmp_path)
    sessions = dict(line.split() for line in project.script(DJANGO_USERS).splitlines()[-3:])
    with servers.Server(project, "gthread").started() as server, Site(f"{server.url}/ai") as site:
        for name in "staff", "permitted":
            assert site.caller(cookie=f"sessionid={sessions[name]}").get("/console/runs").status_code == 403
        assert site.operator.get("/console/runs").status_code == 200
        site.ada.pending(run := site.ada.start("use refund"))
        with browser.new_context() as context:
            context.add_cookies([{"name": "sessionid", "value": sessions["both"], "url": server.url}])
            page = context.new_page()
            page.goto(f"{site.url}/console")
            page.get_by_role("link", name="use refund").click()
            press(page, "Approve")
            expect(page.locator(".kin .badge")).to_have_text("completed")
        assert site.ada.finish(run)["output"] == "Done."
