"""What must hold on every wire, and what each provider needs sent back."""

import base64
import json
from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from perdure.core.errors import ModelError, UsageError
from perdure.core.messages import Media, Message, Native, Text, Thinking, ToolCall
from perdure.core.model import OutputSpec, ToolSpec
from tests.models.oracles import check_request
from tests.models.wires import HELLO, TOOL, WIRES, answer, anthropic, ask, connect, gemini, responses, results
from tests.provider import Response, fails, whole

every_wire = pytest.mark.parametrize("wire", WIRES)
PNG = Media.from_bytes(b"picture", "image/png")


class Axis(BaseModel):
    kind: Literal["x", "y"]


class Plot(BaseModel):
    x: Axis
    y: Axis
    title: str | None = None


class Node(BaseModel):
    children: list["Node"]


class Counts(BaseModel):
    counts: dict[str, int]


class Defaulted(BaseModel):
    size: int = 3


class Short(BaseModel):
    name: str = Field(max_length=3)


class Mixed(BaseModel):
    size: Literal[1, "all"]


def output(model):
    return OutputSpec(model.__name__, model.model_json_schema())


@every_wire
@pytest.mark.parametrize(
    ("media_type", "content", "told"),
    [
        ("application/vnd.ms-excel", "café;5€".encode("utf-8-sig"), "):\ncafé;5€"),
        ("application/octet-stream", b"FROM x", "FROM x"),
        ("video/mp2t", b"let a", "let a"),
        ("audio/x-mod", b"module a", "module a"),
        ("image/svg+xml", b"<svg/>", "<svg/>"),
        ("image/svg+xml", "<svg/>".encode("utf-16"), "saving it as UTF-8"),
        ("text/csv", "café;5€".encode("cp1252"), "saving it as UTF-8"),
        ("text/plain", "café".encode("utf-16"), "saving it as UTF-8"),
        ("text/plain", "cafe".encode("utf-16-le"), "saving it as UTF-8"),
        ("text/plain", b"", "is empty"),
        ("image/png", b"", "is empty"),
    ],
)
async def test_a_file_is_quoted_if_it_is_utf8_and_else_the_model_is_told_why(provider, wire, media_type, content, told):
    provider.default = answer(wire)
    await ask(connect(wire, provider), Message("user", (Media.from_bytes(content, media_type),)))
    check_request(wire, provider.requests[0])
    assert json.dumps(told)[1:-1] in json.dumps(provider.requests[0])


def test_a_video_is_not_decoded_whole_to_see_if_it_is_text(monkeypatch):
    sizes, decode = [], base64.b64decode
    monkeypatch.setattr(base64, "b64decode", lambda data: sizes.append(len(data)) or decode(data))
    assert Media.from_bytes(b"\0\0\0 ftyp" + b"x" * 10**6, "video/mp4").as_text() is None and sum(sizes) < 10_000
    assert Media("text/plain", base64.encodebytes(b"x" * 5_000).decode()).as_text() == "x" * 5_000


def test_a_file_of_unknown_type_is_taken_only_if_it_is_text(tmp_path):
    (path := tmp_path / "Dockerfile").write_bytes(b"FROM x")
    assert Media.from_path(path).as_text() == "FROM x"
    path.write_bytes(b"\xff")
    with pytest.raises(UsageError, match="is unknown"):
        Media.from_path(path)


@every_wire
async def test_another_models_conversation_fits_the_sdks_request_type(provider, wire):
    files = PNG, Media.from_bytes(b"%PDF", "application/pdf"), Media.from_bytes(b"sound", "audio/wav")
    private = {"signature": "PRIVATE"}
    parts = Thinking("PRIVATE", private), Native(private), Text(" "), Text("On it.", private)
    made = Message(
        "assistant",
        (*parts, ToolCall(TOOL.name, {"n": 1}, provider_id="f.x:0" * 20, native=private), ToolCall(TOOL.name)),
        "other:model",
    )
    history = [
        Message("user", (Text("Look"), *files)),
        made,
        results(made, "", (PNG,)),
        Message("assistant", (Text(""),)),
        HELLO,
    ]
    provider.default = answer(wire)
    model = connect(wire, provider, max_tokens=99, stop=["END"])
    for messages in history, [Message.from_json(message.to_json()) for message in history]:
        await ask(
            model,
            *messages,
            instructions="Be brief.",
            tools=[TOOL],
            output=output(Plot),
            settings={"reasoning_effort": "low"},
        )
    check_request(wire, provider.requests[0])
    sent, resumed = map(json.dumps, provider.requests)
    assert sent == resumed
    assert "PRIVATE" not in sent and TOOL.name not in sent and '"text": ""' not in sent and '" "' not in sent
    assert sent.count(PNG.data) == 3 and files[1].data in sent and "99" in sent
    assert (files[2].data in sent) == (wire in ("openai-chat", "gemini")) != ("cannot read it" in sent)
    assert ("skip_thought_signature_validator" in sent) == (wire == "gemini")


@every_wire
@pytest.mark.parametrize(
    ("model", "native"),
    [
        (Plot, "openai anthropic gemini"),
        (Node, "openai"),
        (Counts, "gemini"),
        (Defaulted, "anthropic gemini"),
        (Short, ""),
        (Mixed, "gemini"),
    ],
)
async def test_a_schema_is_native_only_where_nothing_is_lost(provider, wire, model, native):
    provider.add(answer(wire, "```json\n{}\n```"))
    reply = await ask(connect(wire, provider), tools=[TOOL], output=output(model))
    sent = json.dumps(provider.requests[0])
    assert ("fits this JSON Schema" not in sent) == (wire.split("-")[0] in native)
    assert "tool_choice" not in sent and "toolConfig" not in sent
    assert reply.message.text == "{}"


@every_wire
async def test_provider_side_tools_pass_through(provider, wire):
    provider.add(answer(wire))
    await ask(connect(wire, provider, provider_tools=[{"type": "web_search"}]), tools=[TOOL])
    assert provider.requests[0]["tools"][1] == {"type": "web_search"}


@every_wire
async def test_real_calls_can_be_forbidden(provider, wire, monkeypatch):
    monkeypatch.setattr("perdure.models.allowed", False)
    with pytest.raises(UsageError, match="switched off"):
        await ask(connect(wire, provider))
    assert not provider.requests


@every_wire
@pytest.mark.parametrize(
    ("response", "code", "wait"),
    [
        (fails(429, headers={"Retry-After": "40"}), "rate_limit", 40),
        (fails(429, headers={"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}), "rate_limit", 0),
        (whole({"error": {"details": [{"retryDelay": "48s"}]}}, 429), "rate_limit", 48),
        (fails(429, "Please try again in 1m2.5s."), "rate_limit", 62.5),
        (fails(429, code="insufficient_quota"), "quota", None),
        (whole({"error": {"details": {"error_code": "enforced_spend_limit_reached"}}}, 429), "quota", None),
        (fails(429, code="project_spend_limit_exceeded"), "quota", None),
        (whole({"error": {"metadata": {"reason": "in_flight_budget_exhausted"}}}, 402), "rate_limit", None),
        (fails(403, "Key limit exceeded."), "quota", None),
        (fails(403, "Request blocked: prompt injection patterns detected"), "refused", None),
        (fails(400, code="blocked_api_access"), "quota", None),
        (whole({"message": "Your key is limited to 1000 API calls / month."}, 429), "quota", None),
        (fails(500, "image input is not supported"), "bad_request", None),
        (fails(500, "Missing credentials. Please pass an `api_key`"), "auth", None),
        (fails(500, headers={"X-Should-Retry": "false"}), "bad_request", None),
        (fails(400, headers={"X-Should-Retry": "true"}), "outage", None),
        (Response([{"type": "error", "error": {"code": "invalid_base64_image"}}]), "bad_request", None),
        (Response([{"type": "error", "error": {"code": "bio_policy"}}]), "refused", None),
        (fails(400, "Your credit balance is too low"), "quota", None),
        (fails(429, "Request too large for gpt-5 on tokens per min"), "context_too_long", None),
        (fails(400, code="content_filter"), "refused", None),
        (fails(401, "Incorrect key: test-key"), "auth", None),
        (Response([b"<html>Bad gateway"], 502), "outage", None),
        (Response([b"<html>Log in"]), "bad_request", None),
        (Response([{"type": "error", "error": {"type": "overloaded_error"}}]), "outage", None),
        (Response([{"type": "ping"}]), "outage", None),
        (Response([b"data: 7\n\n"]), "bad_reply", None),
    ],
)
async def test_errors_have_one_taxonomy(provider, wire, response, code, wait):
    provider.add(response)
    with pytest.raises(ModelError) as caught:
        await ask(model := connect(wire, provider))
    assert (caught.value.code, caught.value.retry_after_seconds) == (code, wait)
    assert "test-key" not in f"{caught.value!r} {caught.value.__context__} {model!r}"


@pytest.mark.parametrize(
    ("detail", "window"), [("input_token_count, limit: 1000, model: x", None), ("Slow down", 1000)]
)
async def test_a_rate_limit_that_no_wait_would_lift_is_not_retried(provider, detail, window):
    provider.default = fails(429, detail)
    for text, code in ("word", "rate_limit"), ("word " * 2000, "context_too_long"):
        with pytest.raises(ModelError) as caught:
            await ask(connect("gemini", provider, context_window=window), Message.user(text))
        assert caught.value.code == code


async def test_anthropic_gets_signed_and_unknown_blocks_back_unchanged(provider):
    kept = [
        {"type": "thinking", "thinking": "", "signature": "one"},
        {"type": "redacted_thinking", "data": "two"},
        {"type": "thinking", "thinking": "hm", "signature": "three"},
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
    ]
    provider.default = anthropic(*kept, {"type": "thinking", "thinking": "unsigned"}, stop="pause_turn")
    model = connect("anthropic", provider)
    reply = await ask(model)
    await ask(model, HELLO, reply.message)
    assert reply.stop == "paused"
    assert provider.requests[1]["messages"][1]["content"] == kept
    assert (reply.usage.input_tokens, reply.usage.cache_write_tokens) == (12_003, 12_000)
    assert reply.usage.cost == pytest.approx((3 + 12_000 * 1.25 + 5 * 5) / 1e6)


@pytest.mark.parametrize("cache", [True, False])
async def test_anthropic_is_asked_to_cache_by_default(provider, cache):
    provider.add(answer("anthropic"))
    await ask(connect("anthropic", provider, cache=cache), instructions="Be brief.")
    assert json.dumps(provider.requests[0]).count("cache_control") == 2 * cache


@pytest.mark.parametrize("encrypted", ["secret", None])
async def test_a_reasoning_item_is_kept_or_dropped_with_its_follower(provider, encrypted):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": encrypted}
    said = {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": "On it."}]}
    call = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": "{}"}
    provider.default = responses(reasoning, said, call, reasoning | {"id": "rs_2"})
    model = connect("openai-responses", provider)
    message = (await ask(model)).message
    await ask(model, HELLO, message, results(message))
    check_request("openai-responses", body := provider.requests[1])
    assert (body["store"], body["include"]) == (False, ["reasoning.encrypted_content"])
    assert [item["id"] for item in body["input"] if "id" in item] == (["rs_1", "msg_1", "fc_1"] if encrypted else [])


@pytest.mark.parametrize(
    ("wire", "response", "stop"),
    [
        (
            "openai-responses",
            responses({"type": "message", "content": [{"type": "refusal", "refusal": "No"}]}),
            "refused",
        ),
        ("openai-responses", responses(incomplete_details={"reason": "max_output_tokens"}), "length"),
        ("anthropic", anthropic(stop="refusal"), "refused"),
        ("anthropic", anthropic(stop="max_tokens"), "length"),
        ("gemini", Response([{"promptFeedback": {"blockReason": "SAFETY"}}]), "refused"),
    ],
)
async def test_refusals_and_limits_are_not_answers(provider, wire, response, stop):
    provider.add(response)
    assert (await ask(connect(wire, provider))).stop == stop


async def test_a_malformed_gemini_call_is_worth_another_try(provider):
    provider.add(gemini(finish="MALFORMED_FUNCTION_CALL"))
    with pytest.raises(ModelError, match="MALFORMED_FUNCTION_CALL") as caught:
        await ask(connect("gemini", provider))
    assert caught.value.code == "bad_reply"


@every_wire
async def test_tuples_and_choices_at_the_root_are_sent_as_providers_take_them(provider, wire):
    pair = {"type": "array", "prefixItems": [{"type": "integer"}, {"type": "string"}], "maxItems": 2}
    schema = {
        "oneOf": [{"properties": {"pair": pair}, "required": ["pair"]}, {"$ref": "#/$defs/Many"}],
        "$defs": {"Many": {"properties": {"many": {"type": "array"}}}},
    }
    before = json.dumps(schema)
    sent = connect(wire, provider)._tool(ToolSpec("f", "", schema))
    *_, sent = (value for value in sent.get("function", sent).values() if isinstance(value, dict))
    assert ("oneOf" in sent, "oneOf" in sent["description"], json.dumps(schema)) == (False, True, before)
    assert [field["items"] for field in sent["properties"].values()] == [{"anyOf": pair["prefixItems"]}, {}]


@pytest.mark.parametrize(
    ("field", "count", "native"), [((int, 0), 12, True), ((int, 0), 13, False), ((int | None, ...), 9, False)]
)
async def test_anthropic_is_not_sent_a_schema_past_its_limits(provider, field, count, native):
    half = create_model("Half", **{f"f{n}": field for n in range(count)})
    provider.add(answer("anthropic"))
    await ask(connect("anthropic", provider), output=output(create_model("Whole", a=half, b=half)))
    assert ("output_config" in provider.requests[0]) == native


@pytest.mark.parametrize(("limit", "thinking"), [(9000, 8000), (3000, 1500), (500, None)])
async def test_anthropics_thinking_fits_inside_the_limit(provider, limit, thinking):
    provider.add(answer("anthropic"))
    model = connect("anthropic", provider, thinking={"type": "enabled", "budget_tokens": 8000})
    await ask(model, settings={"max_tokens": limit})
    assert provider.requests[0].get("thinking", {}).get("budget_tokens") == thinking


async def test_reasoning_goes_when_a_filter_has_replaced_the_text_that_followed_it(provider):
    reasoning = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "secret"}
    provider.default = responses(reasoning, {"type": "message", "id": "msg_1", "content": [{"type": "output_text"}]})
    model = connect("openai-responses", provider)
    message = (await ask(model)).message
    await ask(model, HELLO, replace(message, parts=(message.parts[0], Text("***"))), HELLO)
    assert "rs_1" not in json.dumps(provider.requests[1])
