import random
import re
import tracemalloc

import pytest

from perdure import Agent, Media, Message, ModelRequest, Reply, RunFailed, Runtime, Text, ToolError, UsageError
from perdure.hooks import Blocklist, ContentFilter, RedactPII
from perdure.testing import ScriptedModel, call
from tests.agent.support import of_type, results, said

FILLER = "All is well here. " * 8


class Chopper:
    """A model that streams one text in pieces of random length."""

    name = "chopper"

    def __init__(self, text, seed):
        self.text, self.rng = text, random.Random(seed)

    async def respond(self, request):
        rest = self.text
        while rest:
            size = self.rng.choice([1, 1, 2, 7, 90])
            request.on_delta("text.delta", rest[:size])
            rest = rest[size:]
        return Reply(Message("assistant", (Text(self.text[:150]), Text(self.text[150:]))))


async def streamed(hook, text, seed):
    async with Runtime([Agent(model=Chopper(text, seed), hooks=[hook])], database="memory:") as runtime:
        events = [event async for event in (await runtime.submit("agent", "Go")).events()]
    return [data["text"] for data in of_type(events, "text.delta")], events


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Write to jo.e+x@mail.example.co.uk.", "Write to [EMAIL]."),
        (r'{"to": "a\nbo@example.com"}', r'{"to": "a\n[EMAIL]"}'),
        ("4111 1111 1111 1111 12/30 or 378282246310005", "[CARD] 12/30 or [CARD]"),
        ("IBAN GB82 WEST 1234 5698 7654 32 AND NO9386011117947", "IBAN [IBAN] AND [IBAN]"),
        ("078-05-1120 from 192.0.2.17.", "[SSN] from [IP]."),
        ("+44 20 7946 0958, (212) 555-0142", "[PHONE], [PHONE]"),
        ("In 2024 4111 1111 1111 1111, No.4111111111111111", "In 2024 [CARD], No.[CARD]"),
        ("4111\u00a01111\u00a01111\u00a01111 737 or 6205 5000 0000 0000 004", "[CARD] 737 or [CARD]"),
        ("BE68 5390 0754 7034 100 EUR, MT84 MALT 0110 0001 2345 MTLC AST0 01S", "[IBAN] 100 EUR, [IBAN]"),
        ("212\u2011555\u20110142, SSN-078-05-1120, a\\n+44 20 7946 0958", "[PHONE], SSN-[SSN], a\\n[PHONE]"),
        ("2001:db8::1, 2001:db8:0:1:2:3:4:5 and ip.192.0.2.1", "[IP], [IP] and ip.[IP]"),
        ("o'brien@example.xn--p1ai 请联系jo@example.com谢谢 用户@例子.公司", "[EMAIL] 请联系[EMAIL]谢谢 [EMAIL]"),
        ("4111.1111.1111.1111, 4111  1111  1111  1111 or 4111 - 1111 - 1111 - 1111", "[CARD], [CARD] or [CARD]"),
        ("iban de89 3704 0044 0532 0130 00 and gb82west12345698765432", "iban [IBAN] and [IBAN]"),
        (r'{"to": "jo\u0040example.com", "from": "j\u00f6rg@example.com"}', '{"to": "[EMAIL]", "from": "[EMAIL]"}'),
        ("0.4111111111111111, a[::2], 20:15:30, face::detect, 12-078-05-1120", None),
        ("face::add(a), Feed::Add, fade::dec, f64::E, rows[2000::2], ff00::a", None),
        ("fe80::1ff:fe23:4567:890a, FD12::1, fdab:cdef::a, 2a00:1450::200e", "[IP], [IP], [IP], [IP]"),
        ("2020 2021 2022 2023 2024 2025 2026 2027, backup-20260102153000.tar", None),
        ("Order 4111111111111112 on 2026-01-02, v1.2.3.4.5, $1,234.50, @home", None),
    ],
)
def test_personal_data_is_found(text, masked):
    assert RedactPII().apply(text) == (masked or text)


def test_terms_are_whole_words_in_any_case_and_overlaps_are_one():
    hook = ContentFilter("ass", "top secret", "secret plan", "禁止", re.compile(r"k-\d+"))
    assert hook.apply("Class, ASS; top\nsecret plan! 这是禁止的 k-12") == "Class, ***; ***! 这是***的 ***"


def test_a_phrase_is_found_however_it_is_spaced_or_quoted():
    hook = ContentFilter("don't tell")
    assert hook.apply("don\u2019t" + " " * 20 + r"tell, don't\ntell") == "***, ***"


@pytest.mark.parametrize("spelling", ["Café Zoë", "cafe\u0301 zoe\u0308", r"Caf\u00e9 Zo\u00EB"])
@pytest.mark.parametrize("term", ["café zoë", "cafe\u0301 zoe\u0308"])
async def test_a_term_is_found_however_its_accents_are_written(term, spelling):
    for seed in range(3):
        deltas, events = await streamed(ContentFilter(term), f"{FILLER}{spelling} {FILLER}", seed)
        assert "".join(deltas) == events[-1].data["output"] == f"{FILLER}*** {FILLER}"


async def test_a_model_is_told_when_a_mask_broke_its_json():
    model = ScriptedModel('{"value": 4111111111111111}', '{"value": 7}')
    result = await Agent(model=model, output=int, hooks=[RedactPII()]).run("Go")
    assert result.output == 7 and "masked a number" in said(model.requests[1])[-1]
    assert "4111" not in repr(result.events)


@pytest.mark.parametrize("patterns", [["A-[0-9]+"], "A-[0-9]+", {"order": "A-("}])
def test_patterns_need_names_and_must_compile(patterns):
    with pytest.raises(UsageError, match="a name and a valid regular expression"):
        RedactPII(patterns=patterns)


async def test_random_text_loses_its_personal_data_and_streams_as_it_is_stored():
    secrets = "jo@example.com", "4111 1111 1111 1111", "GB82 WEST 1234 5698 7654 32", "+44 20 7946 0958", "192.0.2.17"
    others = "é", "谢谢", "2026", "OK", '"', "a" * 70, "\\n", "@", "+", "-", "1.5", "so on and so forth"
    hook = RedactPII()
    for seed in range(150):
        rng, deltas = random.Random(seed), []
        text = "".join(word + rng.choice([", ", "\n", "; "]) for word in rng.choices(secrets + others, k=30))
        model = Chopper(text, seed)
        request = ModelRequest(model, [], on_delta=lambda type, text, deltas=deltas: deltas.append(text))
        stored = (await hook.around_model(None, request, model.respond)).message.text
        assert "".join(deltas) == stored == hook.apply(stored), seed
        assert not any(secret[:8] in stored or secret[-8:] in stored for secret in secrets), seed


@pytest.mark.parametrize("seed", range(3))
async def test_a_match_across_chunk_borders_never_shows(seed):
    address = "a" * 60 + "@" + "b" * 60 + ".example.com"
    text = f"{FILLER}{address} {FILLER}4111 1111 1111 1111{FILLER}jo@example.com"
    deltas, events = await streamed(RedactPII(), text, seed)
    assert "".join(deltas) == events[-1].data["output"] == f"{FILLER}[EMAIL] {FILLER}[CARD]{FILLER}[EMAIL]"

    deltas, events = await streamed(
        Blocklist("red herring"), f"{FILLER}red herrings {FILLER}Red  herring {FILLER}", seed
    )
    assert (events[-1].data["error"]["code"], events[-1].data["usage"]["calls"]) == ("blocked", 1)
    assert "Red" not in repr(events)


async def test_filtered_text_still_streams():
    agent = Agent(model=ScriptedModel(FILLER * 3), hooks=[RedactPII(), Blocklist("x")])
    assert len(of_type([event async for event in agent.stream("Go")], "text.delta")) > 20


async def test_personal_data_is_never_stored(database):
    picture = Media("image/png", "4111111111111111")

    def customer(fail: bool):
        if fail:
            raise ToolError("jo@example.com has left.")
        return [{"jo@example.com": 4111111111111111, "al@example.com": 7}, picture]

    model = ScriptedModel([call(customer, fail=False), call(customer, fail=True)], "It is al@example.com")
    async with Runtime([Agent(model=model, tools=[customer], hooks=[RedactPII()])], database=database) as runtime:
        run = await runtime.submit("agent", "I am jo@example.com")
        assert (await run.result()).output == "It is [EMAIL]"
        assert "@example" not in repr(await runtime.export(run.id))
    found, failed = results(model.requests[1])
    assert (found.text, found.media) == ('{"[EMAIL]":"[CARD]","[EMAIL]_":7}', (picture,))
    assert (said(model.requests[0]), failed.text) == (["I am [EMAIL]"], "[EMAIL] has left.")


async def test_a_blocklist_covers_inputs_and_results():
    def fetch():
        return {"body": "Project Falcon"}

    model = ScriptedModel(call(fetch), "Sorry.")
    agent = Agent(model=model, tools=[fetch], hooks=[Blocklist("falcon")])
    with pytest.raises(RunFailed, match="blocklist"):
        await agent.run({"ask": ["about\nFALCON"]})
    assert "Falcon" not in repr((await agent.run("Go")).events)
    assert "withheld" in results(model.requests[1])[0].text


async def test_each_side_can_be_switched_off():
    hook = ContentFilter("darn", inputs=False, replies=False)
    result = await Agent(model=ScriptedModel("darn"), hooks=[hook]).run("darn")
    assert [message.text for message in result.messages] == ["darn", "darn"]


@pytest.mark.parametrize(
    "make", [Blocklist, lambda: Blocklist(["a"]), lambda: ContentFilter(" "), lambda: RedactPII("x")]
)
def test_senseless_terms_are_refused(make):
    with pytest.raises(UsageError):
        make()


@pytest.mark.parametrize("name", ["café".encode(), "café".encode("cp1252")])
async def test_a_text_file_is_masked(name):
    file = Media.from_bytes(name + b",jo@example.com", "text/csv")
    history = [Message("user", (file,)), Message("assistant", (Text("Yes?"),))]
    result = await Agent(model=ScriptedModel("Hi"), hooks=[RedactPII()]).run(file, history=history)
    assert result.messages[0].parts == result.messages[2].parts == (Media.from_bytes(name + b",[EMAIL]", "text/csv"),)


def test_an_escape_in_a_long_text_takes_little_memory():
    text, hook = FILLER * 1_000 + r"caf\u00e9", ContentFilter("caf\u00e9")
    tracemalloc.start()
    try:
        assert "caf" not in hook.apply(text)
        assert tracemalloc.get_traced_memory()[1] < 12 * len(text)
    finally:
        tracemalloc.stop()
