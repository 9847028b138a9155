"""The parts of a report. They hold plain text, and nothing of any markup."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from ..model import Verdict


class Paragraph(NamedTuple):
    text: str
    kind: Literal["text", "title", "problem", "aside"] = "text"


class Banner(NamedTuple):
    """The first line, or the last."""

    text: str
    verdict: Verdict
    """Gives it a colour."""
    is_last: bool = False


class Account(NamedTuple):
    """A finding in words."""

    verdict: Verdict
    headline: str
    """Who does what, with the cause's id."""
    facts: Sequence[tuple[str, str]] = ()
    """Each with its label, such as Harm and Fix."""
    more: Sequence[str] = ()
    """Sentences that go on from the headline."""
    detail: Sequence[str] = ()
    """The end of an error's output, which is shown as it is."""
    known: str | None = None
    """The reason of the known difference that covers it."""
    gist: str = ""
    """The harm in a few words, for where the facts are left out."""
    number: int | None = None

    def in_brief(self) -> "Account":
        return Account(
            self.verdict, self.headline, more=[f"Harm: {self.gist}."] if self.gist else (), number=self.number
        )


class Verbatim(NamedTuple):
    """Lines that are there to be copied, and are never folded. Or a block view, whose lines are aligned."""

    lines: Sequence[str]
    verdict: Verdict | None = None
    """That of a block view, whose first line is its title."""


class Cell(NamedTuple):
    text: str
    verdict: Verdict | None = None


class Table(NamedTuple):
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]


Part = Paragraph | Banner | Account | Verbatim | Table
Section = Sequence[Part]
"""Parts with no gap between them."""
