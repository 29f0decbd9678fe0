"""Events as a person reads them.

A draft is shown only in a region that can be erased, and a reply is printed once, when it is stored. So a
reset leaves nothing behind, and a frame costs the same however long the answer has grown.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import UTC, datetime

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.padding import Padding
from rich.segment import SegmentLines
from rich.spinner import Spinner
from rich.text import Text

from perdure import Event
from perdure.cli.terminal import brief, call_text, drawing, err, local_time, markdown, out, printed, safe, say, write
from perdure.core.events import ENDINGS, calls_of

_FRAME_SECONDS = 0.08
_TAIL_CHARS = 4_000
_FENCE = re.compile(r"^ {0,3}(?:```|~~~).*\n", re.MULTILINE)


class _Tail:
    """The end of a growing text, with the opening of the code block that it starts inside."""

    def __init__(self) -> None:
        self._fence = self._text = ""

    def add(self, piece: str) -> None:
        self._text += piece
        if len(self._text) > 2 * _TAIL_CHARS:
            cut = self._text.find("\n", -_TAIL_CHARS, -_TAIL_CHARS // 2) + 1 or -_TAIL_CHARS
            for fence in _FENCE.findall(self._text[:cut]):
                self._fence = "" if self._fence else fence
            self._text = self._text[cut:]

    def __str__(self) -> str:
        return self._fence + self._text


class View:
    """Shows one run and its descendants. As a `record`, all of it goes to stdout and nothing is shortened."""

    def __init__(self, root: str, *, record: bool = False) -> None:
        self._root, self._record = root, record
        self._console = out if record or out.is_terminal else err
        self._chars = None if record else 200
        self._labels = {root: ""}
        self._calls: dict[str, str] = {}
        self._last_reply = ""
        self._drafts: dict[str, _Tail] = {}
        self._spinner = Spinner("dots", style="dim")
        self._live = Live(
            self,
            console=self._console,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._next_frame_at = 0.0

    @contextmanager
    def animated(self, on: bool = True) -> Iterator[None]:
        """Show the draft and a spinner inside this block, or with False hide them."""
        was = self._live.is_started
        self._animate(on)
        try:
            with redirect_stderr(printed):
                yield
        finally:
            self._animate(was)

    def _animate(self, on: bool) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            with drawing:
                self._live.start() if on else self._live.stop()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text, thinking = self._drafts.get("text.delta"), self._drafts.get("thinking.delta")
        if text or thinking:
            draft = markdown(str(text)) if text else Text(safe(str(thinking)), "dim italic")
            lines = console.render_lines(draft, options.update(height=None), pad=False)
            yield SegmentLines(lines[-max(console.height - 3, 1) if text else -4 :], new_lines=True)
        yield self._spinner

    def show(self, event: Event | None) -> None:
        """None only moves the animation on."""
        with drawing:
            if event:
                self._apply(event)
            if self._live.is_started and time.monotonic() > self._next_frame_at:
                self._live.refresh()
                self._next_frame_at = time.monotonic() + _FRAME_SECONDS

    def _apply(self, event: Event) -> None:
        own = event.run == self._root
        if own and event.type.endswith(".delta"):
            self._drafts.setdefault(event.type, _Tail()).add(event.data["text"])
        elif own and event.type in ("text.reset", "model.completed", "model.failed", *ENDINGS):
            self._drafts = {}
        if event.seq is None or "origin" in event.data:  # a descendant's own event says the same
            return
        if event.type == "child.started":
            self._labels[event.data["run"]] = f"{self._labels[event.run] or '  '}{event.data['program']} > "
        if event.type == "model.completed":
            self._reply(event)
        elif own and event.type == "run.completed":
            self._output(event.data["output"])
        elif line := self._describe(event):
            self.line(self._labels[event.run] + line[0], line[1])
        if self._record and (trace := event.data.get("error", {}).get("traceback")):
            self.line(trace, "dim")

    def line(self, text: str, style: str = "dim") -> None:
        say(text, style, out if self._record else err)

    def _reply(self, event: Event) -> None:
        self._calls |= {call["call_id"]: call["name"] for call in calls_of(event)}
        parts, label = event.data["message"]["parts"], self._labels[event.run]
        thinking, text = ("".join(p["text"] for p in parts if p["type"] == kind) for kind in ("thinking", "text"))
        if thinking.strip():
            self.line(f"{label}Thinking: {brief(thinking, self._chars)}", "dim italic")
        if label or not text.strip():
            return
        if out.is_terminal and not _is_json(text):
            self._last_reply = text
            out.print(Padding(markdown(text), (0, 0, 1, 0), expand=False))
        elif calls_of(event) or event.data["stop"] != "end" or "feedback" in event.data:
            self.line(text, "")

    def _output(self, output: object) -> None:
        if output is None or output == self._last_reply:
            return
        text = output if isinstance(output, str) else json.dumps(output, indent=2, ensure_ascii=False)
        if out.is_terminal:
            out.print(markdown(text) if isinstance(output, str) else Text(safe(text)))
        else:
            with self.animated(False):
                write(text)

    def _describe(self, event: Event) -> tuple[str, str] | None:
        data, chars = event.data, self._chars
        match event.type:
            case "run.queued" if self._record and event.run == self._root:
                kin = "".join(
                    f" (a {kind} of {data[f'{kind}_of']})" for kind in ("retry", "fork") if f"{kind}_of" in data
                )
                return f"> {brief(data['input'], chars)}{kin}", "bold"
            case "message.received":
                return f"> {brief(data['message'], chars)}", "bold"
            case "run.started" if self._record and data["attempt"] > 1:
                return f"Attempt {data['attempt']} began at {local_time(event.time)}", "dim"
            case "run.waiting" if timers := [wait["until"] for wait in data["for"] if wait["type"] == "timer"]:
                return f"Sleeping until {local_time(datetime.fromtimestamp(min(timers), UTC))}", "dim"
            case "run.waiting" if any(wait["type"] == "message" for wait in data["for"]):
                return "Waiting for a message", "dim"
            case "run.failed" if self._record or event.run != self._root:
                again = " Its policy retries it as a new run." * ("retry_at" in data)
                return f"✗ Failed ({data['error']['code']}): {brief(data['error']['message'], chars)}{again}", "red"
            case "model.failed" if "retry_at" in data:
                delay = max(data["retry_at"] - event.timestamp, 0)
                return f"! {brief(data['error']['message'], chars)} Trying again in {delay:.1f} s.", "yellow"
            case "tool.started":
                return f"→ {brief(call_text(data['name'], data['arguments']), chars)}", "cyan"
            case "tool.completed":
                name = self._calls.get(data["call_id"], "tool")
                result = brief(data["error"]["message"] if "error" in data else data["result"], chars)
                if data["outcome"] == "ok":
                    return f"✓ {name}: {result}", "green"
                return f"✗ {name} ({data['outcome']}): {result}", "red"
            case "approval.requested" if self._record:
                return f"? Approve {call_text(data['name'], data['arguments'])}", "yellow"
            case "question.asked" if self._record:
                return f"? {data['question']}", "yellow"
            case "approval.decided" | "question.answered" if "by" not in data:
                return f"Closed: {data['reason']}", "dim"
            case "approval.decided":
                return f"{'Approved' if data['approved'] else 'Denied'} by {data['by']}", "dim"
            case "question.answered":
                return f"Answered by {data['by']}: {brief(data['answer'], chars)}", "dim"
            case "step.started" if "until" not in data:
                return f"→ {data['name']}", "cyan"
            case "step.failed":
                return f"✗ {data['name']}: {brief(data['error']['message'], chars)}", "red"
            case "child.started" if data["key"] not in self._calls:
                return f"→ {data['program']}", "cyan"
            case "custom":
                return f"· {data['name']}{'' if data['value'] is None else ': ' + brief(data['value'], chars)}", "dim"
        return None


def _is_json(text: str) -> bool:
    """Typed output is shown once it is valid, and not as Markdown."""
    return text.lstrip().startswith(('{"', "{\n"))
