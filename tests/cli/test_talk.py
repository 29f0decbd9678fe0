import re
import signal

from tests.provider import calls, chunk, dies, fails, hangs, stream

HOSTILE = "\x1b]8;;http://x.test\x07a\x1b[2J \x9b1m [red]b[/red] <tag> [link](http://y.test) &#13;&#x202e; end"


def test_only_the_answer_goes_to_stdout(perdure):
    perdure.env["FORCE_COLOR"] = "1"
    perdure.provider.add(
        calls(clerk={"input": "Find 7"}),
        calls(lookup={"order": 7}),
        "Found.",
        dies("Void text"),
        stream(chunk(reasoning_content="Let me see"), "It **came**."),
    )
    out, err = perdure("run", "--app", "shop.py", "-", input="\ufeffWhere is 7?\r\n")
    assert out == "It **came**.\n"
    assert perdure.provider.requests[0]["messages"][-1]["content"] == "Where is 7?"
    for shown in "Model: openai-chat:test", "clerk > → lookup(order=7)", "progress: half", "Trying again", "Let me see":
        assert shown in err
    assert re.search(r"about \d+ tokens in, 2\d out", err)  # the call that died is estimated
    assert "Void" not in err


def test_an_app_that_was_given_as_the_prompt_is_pointed_out(perdure):
    perdure.provider.add("Hello.")
    assert "say --app shop.py" in perdure("run", "shop.py", "Hi")[1]


def test_a_failure_is_one_line_and_a_retry_repeats_nothing(perdure):
    perdure.provider.add(calls(lookup={"order": 7}), fails(401, "Bad key."), "Done.")
    out, err = perdure("run", "--app", "shop", "Go", code=1)
    assert not out and err.splitlines()[-1].startswith("Error: The run failed (auth)")
    report = perdure.json("runs", "retry", "last", "--app", "shop")
    assert (report["status"], report["output"], perdure.ledger) == ("completed", "Done.", ["lookup 7"])


def test_approvals_are_asked_on_a_terminal(perdure):
    perdure.provider.add(
        calls(refund={"order": 1}), calls(refund={"order": 2, "note": "x" * 300 + "tail\u200b"}), "Bye"
    )
    terminal = perdure.terminal("run", "--app", "shop.py", "Refund")
    terminal.expect("Approve?")
    terminal.type("y\n")
    terminal.expect(r"tail\u200b")
    terminal.expect("Approve?")
    terminal.type("n\nToo much\n")
    assert terminal.finish() == 0
    assert perdure.ledger == ["refund 1"]
    assert "Too much" in perdure.provider.requests[-1]["messages"][-1]["content"]


def test_no_text_commands_the_terminal(perdure):
    perdure.provider.add(calls(refund={"order": 1, "note": HOSTILE}), stream(HOSTILE, 0.3, "!"))
    terminal = perdure.terminal("run", "--app", "shop.py", HOSTILE)
    terminal.expect("Approve?")
    terminal.type("y\n")
    assert terminal.finish() == 0
    shown = perdure.terminal("runs", "show", "last")
    assert shown.finish() == 0
    for raw in terminal.raw.decode(), shown.raw.decode():
        assert not [found for found in ("\x1b]", "\x1b[2J", "\x9b", "\x07", "\u202e") if found in raw]
        assert "[red]b[/red] <tag>" in raw


def test_chat_remembers_and_outlives_ctrl_c(perdure):
    perdure.provider.add("Hello Ada.", hangs("Once upon"), "You are Ada.")
    terminal = perdure.terminal("chat")
    terminal.expect("> ")
    terminal.type("I am Ada\n")
    terminal.expect("tokens in")
    terminal.expect("> ")
    terminal.type("A story\n")
    terminal.expect("Once upon")
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("Cancelled.")
    terminal.expect("> ")
    terminal.type("Who am I?\n")
    terminal.expect("tokens in")
    terminal.expect("> ")
    terminal.type("\x04")
    terminal.expect("perdure chat --conversation conv_")
    assert terminal.finish() == 0
    assert perdure.provider.requests[-1]["messages"][0]["content"] == "I am Ada"


def test_env_file_is_read_and_the_environment_wins(perdure):
    del perdure.env["PERDURE_MODEL"]
    (perdure.folder / ".env").write_bytes(b"\xef\xbb\xbfPERDURE_MODEL=openai-chat:filed\r\nOPENAI_API_KEY=filed\r\n")
    perdure.provider.add("Hi")
    perdure("run", "Hello")
    assert perdure.provider.requests[0]["model"] == "filed"
    assert perdure.provider.received[0].headers["Authorization"] == "Bearer test-key"


def test_a_bad_app_is_named(perdure):
    (perdure.folder / "bad.py").write_text("\nimport missing_thing\n")
    assert "bad.py:2: ModuleNotFoundError" in perdure("run", "--app", "bad.py", "Hi", code=1)[1]
    assert "--agent: double, broken" in perdure("run", "--app", "flows.py", "Hi", code=1)[1]


def test_a_second_ctrl_c_ends_a_tool_that_cannot_be_cancelled(perdure):
    perdure.provider.add(calls(lookup={"order": 9_000}))
    terminal = perdure.terminal("run", "--app", "shop.py", "Go")
    terminal.expect("progress")
    terminal.process.send_signal(signal.SIGINT)
    terminal.expect("perdure runs retry")
    terminal.expect("still running")
    terminal.process.send_signal(signal.SIGINT)
    assert terminal.finish() == -signal.SIGINT and b"Traceback" not in terminal.raw


def test_an_agent_that_is_stored_as_data_can_be_run(perdure):
    (perdure.folder / "desk.py").write_text(
        "from perdure import Agent\nfrom perdure.teams import Catalog\ncatalog = Catalog(tools=[Agent('inner')])"
    )
    perdure("run", "--app", "desk.py", "--agent", "catalog", "name: poet\ninstructions: Rhyme.")
    perdure.provider.add("A verse")
    assert perdure("run", "--app", "desk.py", "--agent", "poet", "Go")[0] == "A verse\n"
    assert perdure.provider.requests[0]["messages"][0]["content"] == "Rhyme."
    perdure.provider.add("Within")
    assert perdure("run", "--app", "desk.py", "--agent", "inner", "Go")[0] == "Within\n"
