import json
import shlex
import signal

from tests.provider import calls, hangs


def test_a_waiting_run_is_finished_by_the_command_it_names(perdure):
    perdure.provider.add(calls(clerk={"input": "Refund 7"}), calls(refund={"order": 7}), "Refunded.", "All done.")
    out, err = perdure("run", "--app", "shop.py", "--database", "sqlite:///other.db", "Refund", code=3)
    assert not out and not perdure.ledger
    advised = next(shlex.split(line) for line in err.splitlines() if "runs approve" in line)
    assert perdure(*advised[1:], "--arguments", '{"order": 8}')[0] == "All done.\n"
    assert perdure.ledger == ["refund 8"]


PAYING = """
from decimal import Decimal
from perdure import Agent, Context, tool, workflow

@tool(approval=True)
def pay(amount: Decimal) -> None:
    with open("paid.txt", "w") as file:
        print("Paid", amount, file=file)

payer = Agent("payer", tools=[pay])

@workflow
async def listed(ctx: Context, amount: Decimal, rate: float) -> str:
    return f"{amount} {rate}"
"""


def test_a_decimal_that_is_typed_keeps_its_digits(perdure):
    (perdure.folder / "paying.py").write_text(PAYING)
    app, amount = ("--app", "paying.py"), "12345678901234567890.12"
    out, _ = perdure("run", *app, "--agent", "listed", f'{{"amount": {amount}, "rate": 0.{"3" * 20}}}')
    assert out == f"{amount} {1 / 3}\n"
    perdure.provider.add(calls(pay={"amount": 1}), "Paid.")
    perdure("run", *app, "--agent", "payer", "Pay", code=3)
    perdure("runs", "approve", "last", *app, "--arguments", f'{{"amount": {amount}}}')
    assert (perdure.folder / "paid.txt").read_text() == f"Paid {amount}\n"


def test_an_empty_list_names_the_file_that_was_read(perdure):
    assert "mistyped.db." in perdure("runs", "list", "--database", "sqlite:///mistyped.db")[1]


def test_a_run_that_nobody_can_execute_is_pointed_out(perdure):
    waiting = perdure.json("run", "--app", "flows.py", "--agent", "double", '{"n": 5}', code=3)
    assert waiting["pending"][0]["question"] == "Times what?"
    assert "No live worker has the program 'double'" in perdure("runs", "answer", "last", "3")[1]
    assert f"perdure runs watch {waiting['id']} --app APP" in perdure("doctor")[0]
    out, _ = perdure("runs", "watch", "last", "--app", "flows.py", "--json")
    assert json.loads(out.splitlines()[-1])["data"]["output"] == {"total": 15}


def test_a_killed_command_is_finished_with_the_same_model(perdure):
    perdure.env["PERDURE_LEASE_SECONDS"] = "1"
    perdure.provider.add(hangs("Half"), "Whole.")
    process = perdure.start("run", "--model", "openai-chat:chosen", "Hi")
    perdure.wait_for_requests(1)
    process.kill()
    del perdure.env["PERDURE_LEASE_SECONDS"]  # which a busy machine could make the next command lose
    assert perdure("runs", "watch", "last")[0] == "Whole.\n"
    assert perdure.provider.requests[1]["model"] == "chosen"


def test_sigterm_hands_over_and_other_commands_leave_the_run_alone(perdure):
    perdure.provider.add(hangs("Half"), "Second.", "First.")
    process = perdure.start("run", "One")
    perdure.wait_for_requests(1)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 143
    perdure("run", "Two")
    second, first = perdure.json("runs", "list")
    assert second["status"] == "completed" and first["status"] in ("queued", "waiting")
    assert perdure.json("runs", "pause", first["id"])["status"] == "paused"
    assert perdure("runs", "resume", first["id"])[0] == "First.\n"


def test_a_tenants_user_does_not_pass_for_erased_without_the_tenant(perdure):
    perdure.provider.add("One.", "Two.")
    erase = "runs", "erase", "--user", "al", "--yes"
    perdure("run", "--app", "shop.py", "--tenant", "acme", "--user", "al", "Hello")
    assert "Nothing was erased. There is a user 'al' in the tenant 'acme'" in perdure(*erase, code=1)[1]
    perdure("run", "--app", "shop.py", "--user", "al", "Hello")
    out, err = perdure(*erase)
    assert out == "Erased 1 run.\n" and "'acme'" in err
    assert [perdure.json(*erase, *tenant)["erased"] for tenant in (["--tenant", "acme"], [])] == [1, 0]


def test_deny_fork_export_import_and_erase(perdure):
    perdure.provider.add(calls(refund={"order": 7}), "Sorry.", "Again, no.")
    perdure("run", "--app", "shop.py", "-c", "c1", "Refund", code=3)
    assert perdure("runs", "deny", "last", "--app", "shop.py", "--reason", "Too late")[0] == "Sorry.\n"
    exported, _ = perdure("runs", "export", "last")
    assert perdure("runs", "fork", "last", "--app", "shop.py", "-m", "Please")[0] == "Again, no.\n"
    other = "--database", "sqlite:///other.db"
    assert [run["status"] for run in perdure.json("runs", "import", "-", *other, input=exported)] == ["completed"]
    assert "--yes" in perdure("runs", "erase", "--conversation", "c1", *other, code=1)[1]
    assert perdure.json("runs", "erase", "--conversation", "c1", "--yes", *other) == {"erased": 1}
    assert perdure.json("runs", "prune", "--older-than", "0s", "--yes") == {"erased": 2}


def test_a_traceback_is_kept_for_show(perdure):
    assert "ValueError: no good" in perdure("run", "--app", "flows.py", "--agent", "broken", code=1)[1]
    assert "Traceback" in perdure("runs", "show", "last")[0]
    assert "already failed" in perdure("runs", "cancel", "last", code=1)[1]
