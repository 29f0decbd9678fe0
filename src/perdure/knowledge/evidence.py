"""Claims and the quotes that they rest on. A quote counts as verified only once it is found in its source's text.

Nothing here does I/O, or needs an extra.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any, Self

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

_SAME = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014\u2212\u2044", "''\"\"--- -/", "\u00ad\u200b`")
# Scripts from here on put no spaces between words, so a quote may begin anywhere.
_UNSPACED = "\u2e80"


class Citation(BaseModel):
    """Words from a source that support a claim."""

    source: str = Field(description="The name or address of the source, exactly as it was given.")
    locator: str = Field(default="", description="Where in the source, such as a page.")
    quote: str = Field(description="Words copied exactly from the source.")
    confidence: float | None = Field(
        default=None, ge=0, le=1, description="How well they support the claim, from 0 to 1."
    )
    verified: SkipJsonSchema[bool | None] = None
    """Whether the quote is in the source; None until it is checked. A model is never asked for this."""


class Provenance(BaseModel):
    """Who made a finding."""

    run: str | None = None
    agent: str | None = None
    model: str | None = None


class Finding(BaseModel):
    """A claim and its evidence."""

    claim: str
    citations: list[Citation] = []
    confidence: float | None = Field(default=None, ge=0, le=1, description="How sure the claim is, from 0 to 1.")
    provenance: SkipJsonSchema[Provenance | None] = None

    @property
    def verified(self) -> bool:
        """Whether it has citations, and every quote was found."""
        return bool(self.citations) and all(citation.verified for citation in self.citations)

    def checked(self, sources: Mapping[str, str], provenance: Provenance | None = None) -> Self:
        """A copy with each citation checked against the text of its source."""
        citations = [
            one.model_copy(update={"verified": has_quote(sources.get(one.source) or "", one.quote)})
            for one in self.citations
        ]
        return self.model_copy(update={"citations": citations, "provenance": provenance or self.provenance})


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    """Those of a JSON value, each after the ones inside it."""
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(inner)
    if isinstance(value, dict):
        yield value


def is_citation(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("source"), str) and isinstance(fields.get("quote"), str)


def has_quote(text: str, quote: str) -> bool:
    """Whether a quote is in a text.

    Case, spacing, Markdown's marks, the style of quotation marks and dashes, and hyphens at line ends may differ.
    Words may not, and none may be left out or cut: "5 mg" is not in "2.5 mg", nor "legal" in "illegal".
    """
    wanted = _fold(quote).lstrip("\"'").removeprefix("...").lstrip().rstrip(" \"'.,;:")
    if not any(map(str.isalnum, wanted)):
        return False
    folded = _fold(text)
    start = folded.find(wanted)
    while start >= 0 and (_is_inside_a_word(folded, start) or _is_inside_a_word(folded, start + len(wanted))):
        start = folded.find(wanted, start + 1)
    return start >= 0


def _fold(text: str) -> str:
    # NFKC alone would join these to the digit before them.
    text = re.sub("[\u00b2\u00b3\u00b9\u2070-\u207f]+", r"^\g<0>^", text)
    text = re.sub("[\u2080-\u208e]+", r"~\g<0>~", text)
    text = re.sub(r"(?<=\d)(?=[\u00bc-\u00be\u2150-\u215e])", " ", text)
    text = re.sub(r"\\(?![^\W_]|\s)", "", unicodedata.normalize("NFKC", text))  # Markdown writes List\<int>
    text = re.sub(r"\*(?:(?!\d)|(?<!\d\*))", "", text)  # emphasis, but not 2*3
    text = " ".join(text.translate(_SAME).casefold().split())
    # H~2~O is H2O, but 10^6^ is not 106. What opens a value, as in "~5 days" or react@^18, is no mark.
    text = re.sub(r"""(?<=[^\s~(\[|=@])(?<!(?<![\w.,!?])["'])(?!(?<=\d).[-+]?\d)[~^](?!~)""", "", text)
    return re.sub(r"-(?<=[^\W\d]-) ?(?=[^\W\d])", "", text)


def _is_inside_a_word(text: str, at: int) -> bool:
    before, after = text[max(at - 2, 0) : at], text[at : at + 2]
    if not (before and after) or max(before[-1], after[0]) >= _UNSPACED:
        return False
    # Between two letters or digits, at a number's sign or separator, or before the end of "can't".
    return bool(
        re.search(r"\w\0\w|\d[.,^~]\0\d|\d\0[.,^~]\d|\d\0\^-|\d\^\0-|(?<!\w)[-.]\0\d|\w\0't", f"{before}\0{after}")
    )
