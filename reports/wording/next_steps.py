"""How to go on after a failed run."""

from collections.abc import Sequence
from typing import NamedTuple

from ..findings import Finding
from ..model import Run, Verdict
from .accounts import may_be_meant
from .known_entries import known_entries
from .parts import Paragraph, Part, Section, Verbatim

_MOST_ENTRIES = 3
_NOT_FOR_ACCEPTING = ("unexplained-", "undiagnosed")


class Spelling(NamedTuple):
    """How the options are written in the place from which the run was started."""

    allow: str
    require: str
    verbose: str = ""


ON_THE_COMMAND_LINE = Spelling("add --allow {}", "add --require {}", "--verbose")
IN_AN_ASSERTION = Spelling('pass allow="{}"', 'pass require="{}"')
IN_THE_PAIR_SUITE = Spelling("add --samebits-allow {}", "add --samebits-require {}")


def next_steps(run: Run, failed: Sequence[Finding], spelling: Spelling, verbose: bool) -> Section:
    if not failed:
        return []
    sentences = _for_an_audit(failed) if run.audit else _for_backends(run, failed, spelling)
    entries = known_entries(run) if run.excuses_known else []
    if any(may_be_meant(finding.cause, run) for finding in failed):
        entries = []
    parts: list[Part] = [Paragraph(f"Next: {' '.join(sentences)}")]
    if len(entries) > _MOST_ENTRIES and spelling.verbose and not verbose:
        parts.append(Paragraph(f"To mark it all as expected, paste the {len(entries)} entries that --verbose prints."))
    elif entries:
        parts.append(Paragraph("To mark it as expected until it changes, paste this into samebits-known.toml:"))
        parts.append(Verbatim([line for entry in entries for line in ("", *entry)]))
    return parts


def _for_backends(run: Run, failed: Sequence[Finding], spelling: Spelling) -> list[str]:
    command = "".join(run.command.split()[1:2])
    where = " in every part's command" if command == "merge" else ""
    faults = [finding for finding in failed if finding.cause.backend]
    ids = ",".join(dict.fromkeys(finding.cause.id for finding in failed))
    if not faults:
        level = "equivalent" if all(each.cause.verdict is Verdict.EQUIVALENT for each in failed) else "valid"
        option = spelling.allow.format(ids) if command == "replay" else spelling.require.format(level)
        enough = "equal values are" if level == "equivalent" else "two valid results are"
        return [
            'If the two must agree bit for bit, as a trainer and its server may have to, do what "To match" says.',
            f"If {enough} enough, {option}{where}.",
        ]

    if all(may_be_meant(finding.cause, run) for finding in faults):
        return ["Correct the options or the kernel, and run this again. Other faults may be hidden until then."]
    if any(run.info(finding.who).is_users_own for finding in faults):
        sentences = [f"Make the {'fix' if len(faults) == 1 else 'fixes'}, and run this again."]
    elif any(finding.example.script for finding in faults):
        sentences = ["Fix the library, or send its maintainers the standalone script."]
    else:
        sentences = ["Fix the library, or report this to its maintainers."]
    has_known_causes = not any(finding.cause.id.startswith(_NOT_FOR_ACCEPTING) for finding in faults)
    if has_known_causes and all(finding.cause.verdict is Verdict.WRONG for finding in faults) and len(failed) <= 4:
        sentences.append(f"To accept it as it is, {spelling.allow.format(ids)}{where}.")
    elif len(faults) < len(failed) and command != "replay":
        sentences.append(
            f"To accept the differences in which both are valid, {spelling.require.format('valid')}{where}."
        )
    return sentences


def _for_an_audit(failed: Sequence[Finding]) -> list[str]:
    if all(cause.verdict is Verdict.WARNING for finding in failed for cause in finding.sightings.values()):
        return ["Mend what the warnings name, or leave out --strict, under which alone they fail."]
    return ["Do not publish or serve this checkpoint as it is. Make the fix, and audit it again."]
