"""Real exchanges, replayed in random network chunks and judged by the providers' SDKs."""

import json
import random
import re
from pathlib import Path

import pytest

from perdure.core.errors import ModelError
from perdure.core.messages import Message
from tests.models.oracles import meaning
from tests.models.wires import HELLO, ask, connect, results, shown
from tests.provider import Response, fails

ROOT = Path(__file__).resolve().parents[3] / "shared/data/recordings"
FILES = sorted(ROOT.glob("*/*--*.json"))
ERRORS = {
    "a621|366d|errors-raised": "rate_limit",
    "context-length-exceeded": "context_too_long",
    "auth-error|api-keys": "auth",
    "tool-use-failed": "bad_reply",
    "": "bad_request",
}
STOPS = {"1f10|0984|7db6": "length", "baec": "refused", "": "end"}


def expected(table, path):
    return next(value for pattern, value in table.items() if re.search(pattern, path.name))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
async def test_a_recorded_exchange(path, provider):
    recording = json.loads(path.read_text())
    wire, body = recording["wire"], recording["response_body"]
    data, pieces, rng = body.encode(), [], random.Random(path.name)
    while data:
        size = rng.choice([1, 2, 7, rng.randint(1, 300), rng.randint(1, len(body) // 4 + 1)])
        pieces += [data[:size], 0]
        data = data[size:]
    provider.add(Response(pieces, recording["status"], content_type=recording["content_type"]), fails(400))
    model, seen = connect(wire, provider, "recorded"), []

    if recording["status"] != 200 or re.search("^event: error", body, re.MULTILINE):
        with pytest.raises(ModelError) as caught:
            await ask(model)
        assert caught.value.code == expected(ERRORS, path)
        return
    reply = await ask(model, seen=seen)
    message, usage = reply.message, reply.usage
    assert reply.stop == expected(STOPS, path)
    calls = [(call.name, call.arguments) for call in message.calls]
    truth = meaning(wire, body)
    assert (shown(seen), calls, usage.input_tokens, usage.output_tokens, usage.cache_read_tokens)[: len(truth)] == truth
    assert usage.estimated_calls == (len(truth) == 2)
    assert message.text == shown(seen) or reply.stop == "refused"

    # What the provider signed survives the journal, and goes back in the next request.
    stored = Message.from_json(json.loads(json.dumps(message.to_json())))
    with pytest.raises(ModelError):
        await ask(model, HELLO, stored, results(stored) if calls else HELLO)
    assert not provider.rejected
    final = body[body.rfind("response.completed") :] if "response.completed" in body else body
    for signature in re.findall(r'(?:ignature|encrypted_content|"data)": ?"([\w+/=-]{40,})"', final):
        assert signature in json.dumps(provider.requests[1])
