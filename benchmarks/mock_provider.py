"""A stateless model provider that speaks four wires. It prints its address and serves until stdin closes.

The first user message is the script, such as "rounds=5 parallel=1 tokens=20 delay=0 gap=0":

    rounds    tool rounds before the answer
    parallel  calls of lookup(key) in each round
    tokens    tokens in the answer ("t0 t1 ..."), each in its own event when streamed
    delay     milliseconds before each response
    gap       milliseconds between events; 0 is a burst, which clients read in batches

Chat Completions answers streamed or whole, as asked. The other wires only stream.
"""

import asyncio
import json
import re
import sys
from dataclasses import dataclass

from aiohttp import web

DEFAULTS = {"rounds": 0, "parallel": 1, "tokens": 20, "delay": 0, "gap": 0}
CREATED = 1_700_000_000
dumps = json.JSONEncoder(separators=(",", ":")).encode


@dataclass
class Turn:
    """What the model says next, whatever the wire."""

    id: str
    model: str
    calls: dict[str, str]  # JSON arguments by call id
    tokens: list[str]
    input_tokens: int
    delay_seconds: float
    gap_seconds: float

    @property
    def output_tokens(self):
        return len(self.tokens) + 8 * len(self.calls)


def plan(request, model, messages, results):
    first = next(message for message in messages if message.get("role") == "user")
    script = DEFAULTS | {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", dumps(first))}
    done = results // script["parallel"]
    count = script["parallel"] if done < script["rounds"] else 0
    calls = {f"call_{done}_{i}": dumps({"key": f"k{done}-{i}"}) for i in range(count)}
    tokens = [] if calls else [f"t{i} " for i in range(script["tokens"])]
    size = request.content.total_bytes // 4
    return Turn(f"mock{done}", model, calls, tokens, size, script["delay"] / 1000, script["gap"] / 1000)


def fragments(arguments):
    return arguments[:7], arguments[7:]


async def stream(request, turn, events, end=b""):
    frames = [
        ((f"event: {event['type']}\n" if "type" in event else "") + f"data: {dumps(event)}\n\n").encode()
        for event in events
    ]
    await asyncio.sleep(turn.delay_seconds)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        await response.prepare(request)
        for frame in frames[:-1]:
            await response.write(frame)
            if turn.gap_seconds:
                await asyncio.sleep(turn.gap_seconds)
        # The body ends with its last event, so a client that stops there can still reuse the connection.
        await response.write_eof(frames[-1] + end)
    except ConnectionError:
        pass  # The client stopped listening.
    return response


async def chat(request):
    body = await request.json()
    turn = plan(request, body["model"], body["messages"], sum(m["role"] == "tool" for m in body["messages"]))
    head = {"id": f"chatcmpl-{turn.id}", "created": CREATED, "model": turn.model, "system_fingerprint": "fp"}
    finish = "tool_calls" if turn.calls else "stop"
    usage = {
        "prompt_tokens": turn.input_tokens,
        "completion_tokens": turn.output_tokens,
        "total_tokens": turn.input_tokens + turn.output_tokens,
    }

    def call(id, arguments):
        return {"id": id, "type": "function", "function": {"name": "lookup", "arguments": arguments}}

    if not body.get("stream"):
        message = {"role": "assistant", "content": "".join(turn.tokens) or None}
        if turn.calls:
            message["tool_calls"] = [call(*item) for item in turn.calls.items()]
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish}
        await asyncio.sleep(turn.delay_seconds)
        reply = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
        return web.json_response(reply, dumps=dumps)

    def chunk(reason=None, **delta):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        return head | {"object": "chat.completion.chunk", "choices": [choice]}

    events = [chunk(role="assistant", content=None if turn.calls else "")]
    for index, (id, arguments) in enumerate(turn.calls.items()):
        events.append(chunk(tool_calls=[{"index": index} | call(id, "")]))
        events += [
            chunk(tool_calls=[{"index": index, "function": {"arguments": part}}]) for part in fragments(arguments)
        ]
    events += [*(chunk(content=token) for token in turn.tokens), chunk(finish)]
    if (body.get("stream_options") or {}).get("include_usage"):
        events.append(chunk() | {"choices": [], "usage": usage})
    return await stream(request, turn, events, b"data: [DONE]\n\n")


async def responses(request):
    body = await request.json()
    items = body["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    turn = plan(request, body["model"], items, sum(i.get("type") == "function_call_output" for i in items))
    head = {"id": f"resp_{turn.id}", "object": "response", "created_at": CREATED, "model": turn.model}
    head |= {"status": "in_progress", "output": [], "error": None, "incomplete_details": None}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    events, output = [], []

    def emit(type, **fields):
        events.append({"type": f"response.{type}", "sequence_number": len(events), **fields})

    def begin(item, **empty):
        emit("output_item.added", output_index=len(output), item=item | empty | {"status": "in_progress"})
        return {"item_id": item["id"], "output_index": len(output)}

    def end(item):
        output.append(item | {"status": "completed"})
        emit("output_item.done", output_index=len(output) - 1, item=output[-1])

    emit("created", response=head)
    emit("in_progress", response=head)
    for id, arguments in turn.calls.items():
        item = {"type": "function_call", "id": f"fc_{id}", "call_id": id, "name": "lookup"}
        place = begin(item, arguments="")
        for part in fragments(arguments):
            emit("function_call_arguments.delta", **place, delta=part)
        emit("function_call_arguments.done", **place, name="lookup", arguments=arguments)
        end(item | {"arguments": arguments})
    if text := "".join(turn.tokens):
        item = {"type": "message", "id": f"msg_{turn.id}", "role": "assistant"}
        part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
        place = begin(item, content=[]) | {"content_index": 0}
        emit("content_part.added", **place, part=part | {"text": ""})
        for token in turn.tokens:
            emit("output_text.delta", **place, delta=token, logprobs=[])
        emit("output_text.done", **place, text=text, logprobs=[])
        emit("content_part.done", **place, part=part)
        end(item | {"content": [part]})
    usage = {
        "input_tokens": turn.input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": turn.output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": turn.input_tokens + turn.output_tokens,
    }
    emit("completed", response=head | {"status": "completed", "output": output, "usage": usage})
    return await stream(request, turn, events)


async def anthropic(request):
    body = await request.json()
    sent = [block for m in body["messages"] if isinstance(m["content"], list) for block in m["content"]]
    turn = plan(request, body["model"], body["messages"], sum(b["type"] == "tool_result" for b in sent))
    usage = {
        "input_tokens": turn.input_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
    }
    message = {"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "model": turn.model}
    message |= {"content": [], "stop_reason": None, "stop_sequence": None}
    events = [{"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 1}}}]

    def block(index, content, deltas):
        events.append({"type": "content_block_start", "index": index, "content_block": content})
        events.extend({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        events.append({"type": "content_block_stop", "index": index})

    for index, (id, arguments) in enumerate(turn.calls.items()):
        deltas = [{"type": "input_json_delta", "partial_json": part} for part in fragments(arguments)]
        block(index, {"type": "tool_use", "id": id, "name": "lookup", "input": {}}, deltas)
    if turn.tokens:
        block(0, {"type": "text", "text": ""}, [{"type": "text_delta", "text": t} for t in turn.tokens])
    stop = {"stop_reason": "tool_use" if turn.calls else "end_turn", "stop_sequence": None}
    usage |= {"output_tokens": turn.output_tokens}
    events += [{"type": "message_delta", "delta": stop, "usage": usage}, {"type": "message_stop"}]
    return await stream(request, turn, events)


async def gemini(request):
    contents = (await request.json())["contents"]
    results = sum("functionResponse" in part for content in contents for part in content["parts"])
    turn = plan(request, request.match_info["model"], contents, results)
    usage = {
        "promptTokenCount": turn.input_tokens,
        "candidatesTokenCount": turn.output_tokens,
        "totalTokenCount": turn.input_tokens + turn.output_tokens,
    }
    head = {"usageMetadata": usage, "modelVersion": turn.model, "responseId": turn.id}
    calls = [{"functionCall": {"name": "lookup", "args": json.loads(text)}} for text in turn.calls.values()]
    events = [
        head | {"candidates": [{"index": 0, "content": {"role": "model", "parts": parts}}]}
        for parts in ([calls] if calls else [[{"text": token}] for token in turn.tokens])
    ]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    return await stream(request, turn, events)


async def main():
    app = web.Application(client_max_size=64 * 2**20)
    app.router.add_post("/v1/chat/completions", chat)
    app.router.add_post("/v1/responses", responses)
    app.router.add_post("/v1/messages", anthropic)
    app.router.add_post("/{version}/models/{model}:streamGenerateContent", gemini)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
