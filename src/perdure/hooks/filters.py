"""Masking and blocking by pattern. Streamed text is held back until no match can reach into it."""

import re
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from unicodedata import normalize

from perdure import Context, InputContext, ModelError, ModelRequest, Reply, Text, ToolRequest, UsageError
from perdure.hooks.guardrails import Blocked, Respond, screened
from perdure.hooks.text import holds_json, map_text, said_by_user, unescaped

Term = str | re.Pattern[str]
_HOLD_CHARS = 64
_WORD_CHARS = 512
_WORD = "".join(map(chr, range(ord("!"), ord("~") + 1)))
_CONTEXT_CHARS = 16


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    replacement: str
    extent: Callable[[str], int] = len
    """How much of a match is the real thing."""
    mark: str = ""
    """What every match holds, so that most text need not be searched."""

    def find(self, text: str, at: int) -> Iterator[tuple[int, int, str]]:
        marked = self.mark in text
        while marked and at < len(text) and (match := self.pattern.search(text, at)):
            if extent := self.extent(match[0]):
                yield match.start(), match.start() + extent, self.replacement
            at = match.start() + (extent or 1)  # the real thing may begin inside a false match


def _pattern(term: Term) -> re.Pattern[str]:
    """A string matches whole words, in any case and with any gap between them."""
    if isinstance(term, re.Pattern):
        return term
    if not isinstance(term, str) or not (words := term.split()):
        raise UsageError(f"{term!r} is not a term. Give words, phrases or compiled patterns, one to an argument.")
    # Chinese and Japanese put no space between words, and in JSON text a word may follow `\n`.
    start = r"(?:(?<![^\W_])|(?<=\\[nrt]))" if _is_spaced(words[0][0]) else ""
    end = r"(?![^\W_])" if _is_spaced(words[-1][-1]) else ""
    phrase = r"(?:\s|\\[nrt])+".join(map(_spellings, words))
    return re.compile(start + re.sub("['\u2019]", "['\u2019]", phrase) + end, re.IGNORECASE)


def _spellings(word: str) -> str:
    """An accent may be a character of its own."""
    return f"(?:{'|'.join(map(re.escape, dict.fromkeys([word, normalize('NFC', word), normalize('NFD', word)])))})"


def _is_spaced(character: str) -> bool:
    return character.isalnum() and character < "\u0e00"


class _Filter:
    def __init__(self, rules: Iterable[_Rule], terms: Iterable[Term], inputs: bool, results: bool, replies: bool):
        self._rules = list(rules)
        if not self._rules:
            raise UsageError(f"{type(self).__name__} has nothing to look for. Give it at least one term.")
        phrases = [normalize("NFD", term) for term in terms if isinstance(term, str)]
        self._hold = max([_HOLD_CHARS, *(len(phrase) + 8 * len(phrase.split()) for phrase in phrases)])
        self.redact = partial(map_text, change=self.apply) if inputs else None
        self.around_tool = self._around_tool if results else None
        self.around_model = self._around_model if replies else None

    def _masked(self, replacement: str) -> str:
        """What stands in place of a match."""
        return replacement

    def _matches(self, text: str, start: int = 0) -> Iterator[tuple[int, int, str]]:
        """In order. Matches that overlap count as one."""
        found = [match for rule in self._rules for match in rule.find(text, start)]
        if "\\u" in text:
            read, places = unescaped(text)
            for rule in self._rules:
                found += [(places[a], places[b], mask) for a, b, mask in rule.find(read, bisect_left(places, start))]
        found.sort()
        for index, (first, last, replacement) in enumerate(found):
            if index + 1 < len(found) and found[index + 1][0] < last:
                found[index + 1] = first, max(last, found[index + 1][1]), replacement
            else:
                yield first, last, replacement

    def _settle(self, text: str, start: int, end: int) -> tuple[str, int]:
        """Filter from `start` up to `end`, or up to a match that crosses it. Returns the result and where it ends."""
        pieces: list[str] = []
        for first, last, replacement in self._matches(text, start):
            if last > end:
                end = min(end, first)
                break
            pieces += text[start:first], self._masked(replacement)
            start = last
        return "".join(pieces) + text[start:end], end

    def apply(self, text: str) -> str:
        """The text as this hook lets it through."""
        return self._settle(text, 0, len(text))[0]

    async def _around_tool(self, ctx: Context, request: ToolRequest, proceed: Callable[..., Awaitable[Any]]) -> Any:
        async def screen(content: Any) -> Any:
            return map_text(content, self.apply)

        return await screened(proceed(request), screen)

    async def _around_model(self, ctx: Context, request: ModelRequest, proceed: Respond) -> Reply:
        recent, shown, blocked = "", 0, False

        def release(end: int) -> None:
            nonlocal recent, shown, blocked
            try:
                text, end = self._settle(recent, shown, end)
            except Blocked:  # the call goes on in silence, so that the provider reports what it cost
                blocked = True
                return
            if text:
                request.on_delta("text.delta", text)
            shown = min(end, _CONTEXT_CHARS)  # enough stays for a pattern to look behind
            recent = recent[end - shown :]

        def hold(type: Any, text: str) -> None:
            nonlocal recent, shown, blocked
            if type != "text.delta":
                if type == "text.reset":
                    recent, shown, blocked = "", 0, False
                request.on_delta(type, text)
            elif not blocked:
                recent += text
                # A word is never split, so that an address or a key is held back however long it is.
                end = len(recent) - self._hold - 5 * recent[-6 * self._hold :].count("\\u")
                end -= len(before := recent[max(end - _WORD_CHARS, 0) : max(end, 0)]) - len(before.rstrip(_WORD))
                if end > shown:
                    release(end)

        reply = await proceed(replace(request, on_delta=hold))
        said = reply.message.text
        text = self.apply(said)
        if not blocked:
            release(len(recent))
        if text == said:
            return reply
        if request.output and not reply.message.calls and holds_json(said) and not holds_json(text):
            raise ModelError(
                f"{type(self).__name__} masked a number in the answer, which leaves no valid JSON. "
                "Leave that number out, or make its field a string.",
                code="bad_reply",
            )
        parts = [part for part in reply.message.parts if not isinstance(part, Text)]
        first = next(index for index, part in enumerate(reply.message.parts) if isinstance(part, Text))
        return replace(reply, message=replace(reply.message, parts=(*parts[:first], Text(text), *parts[first:])))


class ContentFilter(_Filter):
    """A hook that masks words, phrases and patterns in inputs (before they are stored), tool results and replies."""

    def __init__(
        self, *terms: Term, replacement: str = "***", inputs: bool = True, results: bool = True, replies: bool = True
    ) -> None:
        super().__init__([_Rule(_pattern(term), replacement) for term in terms], terms, inputs, results, replies)


class Blocklist(_Filter):
    """A hook that fails the run if an input or a reply holds one of the terms, and withholds such a tool result."""

    def __init__(self, *terms: Term, inputs: bool = True, results: bool = True, replies: bool = True) -> None:
        super().__init__([_Rule(_pattern(term), "") for term in terms], terms, False, results, replies)
        self.before_run = self._before_run if inputs else None

    def _masked(self, replacement: str) -> str:
        raise Blocked("The text holds a term that is on the blocklist.")

    async def _before_run(self, ctx: InputContext, content: Any) -> None:
        self.apply(said_by_user(ctx.supplied, content))


_LETTERS = {ord("A") + index: str(10 + index) for index in range(26)}
_IBAN_LENGTHS = (
    "AD24 AE23 AL28 AT20 AZ28 BA20 BE16 BG22 BH22 BI27 BR29 BY28 CH21 CR22 CY28 CZ24 DE22 DJ27 DK18 DO28 EE20 EG29 "
    "ES24 FI18 FK18 FO18 FR27 GB22 GE22 GI23 GL18 GR27 GT28 HN28 HR21 HU28 IE22 IL23 IQ23 IS26 IT27 JO30 KW30 KZ20 "
    "LB28 LC32 LI21 LT20 LU20 LV21 LY25 MC27 MD24 ME22 MK19 MN20 MR27 MT31 MU30 NI28 NL18 NO15 OM23 PK24 PL28 PS29 "
    "PT25 QA29 RO24 RS22 RU33 SA24 SC31 SD18 SE24 SI19 SK24 SM27 SO23 ST25 SV28 TL23 TN24 TR26 UA29 VA22 VG24 XK20 YE30"
)


def _is_card(digits: str) -> bool:
    doubled = [sum(divmod(2 * int(digit), 10)) for digit in digits[-2::-2]]
    return len(digits) >= 14 and sum([*map(int, digits[::-2]), *doubled]) % 10 == 0


def _is_iban(code: str) -> bool:
    # In lower case, one hash or phrase in 97 would pass by its check digits alone.
    known = code.isupper() or f"{code[:2].upper()}{len(code)}" in _IBAN_LENGTHS
    return known and len(code) >= 15 and int((code[4:] + code[:4]).upper().translate(_LETTERS)) % 97 == 1


def _checked(valid: Callable[[str], bool], text: str) -> int:
    """The last groups of a match may be whatever came after the number."""
    groups = re.split(r"\W", text)
    while groups and not (groups[-1] and valid("".join(groups))):
        groups.pop()
    return len(" ".join(groups))


# Word processors and models write spaces and hyphens that do not break.
_SPACE, _DASH = r" \u00a0\u2009\u202f", r"\-\u2010-\u2013"
_GAP, _OCTET, _HEX = f"[{_SPACE}{_DASH}]", r"(?:25[0-5]|2[0-4]\d|1?\d?\d)", "[0-9A-Fa-f]{1,4}"
_SPACED, _UNSPACED = r"A-Za-z\u00c0-\u0dff\u1e00-\u1fff", r"\u0e00-\u17ff\u3040-\ud7ff"
"""Letters. In the second kind of script, nothing parts an address from the sentence around it."""
_PII: dict[str, tuple[Any, ...]] = {
    "email": (
        # An address does not begin with the `n` of a JSON `\n`.
        rf"(?<!\\(?=[nrt]))(?:(?:[DdOo]')?[{_SPACED}0-9_.%+-]{{1,64}}+|[{_UNSPACED}]{{1,64}}+)"
        rf"@[\w-]{{1,63}}(?:\.[\w-]{{1,63}}){{0,7}}\.(?:xn--[\w-]{{1,59}}|[{_SPACED}]{{2,24}}|[^\W\d_]{{2,24}})",
        len,
        "@",
    ),
    "card": (
        # No issuer's numbers begin as years and timestamps do.
        rf"(?<!\d)(?<!\d\.)(?!2[01])[2-6]\d{{3}}"
        rf"(?:(?:{_GAP}{{0,3}}\d{{4}}){{3}}(?:{_GAP}{{1,3}}\d{{3}})?|{_GAP}{{0,3}}\d{{6}}{_GAP}{{0,3}}\d{{4,5}}"
        # With dots, all its groups have them, which a fraction's do not.
        r"|(?:\.\d{4}){3}(?:\.\d{3})?|\.\d{6}\.\d{4,5})(?!\d)",
        partial(_checked, _is_card),
    ),
    "iban": (
        "|".join(
            rf"(?:(?<![{az}0-9])|(?<=\\[nrt]))[{az}]{{2}}[0-9]{{2}}(?:[{_SPACE}]{{0,2}}[{az}0-9]{{4}}){{2,7}}"
            rf"(?:[{_SPACE}]{{0,2}}[{az}0-9]{{1,3}})?(?![{az}0-9])"
            for az in ("A-Z", "A-Za-z")
        ),
        partial(_checked, _is_iban),
    ),
    "ssn": (rf"(?<!\d)(?<!\d-)\d{{3}}[{_DASH}]\d\d[{_DASH}]\d{{4}}(?!-?\d)", len),
    "phone": (
        rf"(?:(?<![\w+])|(?<=\\[nrt]))\+\d(?:[().{_SPACE}{_DASH}]{{0,2}}\d){{7,14}}(?!\d)"
        rf"|(?<!\d)(?:\(\d{{3}}\){_GAP}?|\d{{3}}(?:\.|{_GAP}))\d{{3}}(?:\.|{_GAP})\d{{4}}(?!\d)",
        len,
    ),
    "ip": (
        rf"(?<!\d)(?<!\d\.){_OCTET}(?:\.{_OCTET}){{3}}(?!\.?\d)"
        # Global, private and link-local ones, which `face::add` and `rows[2000::2]` are not.
        rf"|\b(?=[23]\w{{3}}:\w|(?i:f[cd]\w\w|fe80):){_HEX}(?:(?::{_HEX}){{7}}|(?::{_HEX}){{0,5}}:(?::{_HEX}){{1,6}})\b",
        len,
    ),
}


class RedactPII(_Filter):
    """A hook that puts marks such as `[EMAIL]` in place of personal data in inputs, tool results and replies.

    Args:
        kinds: Any of "email", "card", "iban", "ssn", "phone" and "ip". The default is all of them.
        patterns: Kinds of your own, as a name and a regular expression.
    """

    def __init__(
        self,
        *kinds: str,
        patterns: Mapping[str, Term] | None = None,
        inputs: bool = True,
        results: bool = True,
        replies: bool = True,
    ) -> None:
        if unknown := [kind for kind in kinds if not isinstance(kind, str) or kind not in _PII]:
            raise UsageError(f"{unknown[0]!r} is not one of {', '.join(_PII)}. Give kinds of your own as patterns=.")
        rules = [_Rule(re.compile(_PII[kind][0]), f"[{kind.upper()}]", *_PII[kind][1:]) for kind in kinds or _PII]
        try:
            rules += [_Rule(re.compile(pattern), f"[{kind.upper()}]") for kind, pattern in (patterns or {}).items()]
        except (AttributeError, TypeError, re.error) as error:
            why = f" ({error})" if isinstance(error, re.error) else ""
            raise UsageError(
                f"`patterns` needs a name and a valid regular expression for each{why}, as in {{'order': 'A-[0-9]+'}}."
            ) from None
        super().__init__(rules, (), inputs, results, replies)
