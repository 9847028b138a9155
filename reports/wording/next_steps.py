"""What to do next: how to go on after a failed run, and whether a pass leaves anything to do."""

from collections.abc import Sequence
from typing import NamedTuple

from ..findings import Finding, with_status
from ..model import Run, Verdict
from .accounts import may_be_meant
from .known_entries import known_entries
from .parts import Paragraph, Section, Verbatim

_MOST_ENTRIES = 3
_NOT_FOR_ACCEPTING = ("unexplained-", "undiagnosed")


class Spelling(NamedTuple):
    """How the options are written in the place from which the run was started."""

    verb: str
    allow: str
    require: str
    separator: str = " "
    has_verbose: bool = False


ON_THE_COMMAND_LINE = Spelling("add", "--allow {}", "--require {}", has_verbose=True)
IN_AN_ASSERTION = Spelling("pass", 'allow="{}"', 'require="{}"', ", ")
IN_THE_PAIR_SUITE = Spelling("add", "--samebits-allow {}", "--samebits-require {}")


def next_step(run: Run, found: Sequence[Finding], spelling: Spelling) -> Section:
    if failed := with_status(found, "failed"):
        sentences = _for_an_audit(failed) if run.audit else _for_backends(run, failed, spelling)
    else:
        sentences = [] if run.exit_code else _after_a_pass(run, found)
    return [Paragraph(f"Next: {' '.join(sentences)}")] if sentences else []


def entries_to_paste(run: Run, found: Sequence[Finding], spelling: Spelling, verbose: bool) -> Section:
    """Only where a known difference makes a run pass, and not for what is cured by an option."""
    failed = with_status(found, "failed")
    if not failed or not run.excuses_known or any(may_be_meant(finding.cause, run) for finding in failed):
        return []
    entries = known_entries(run)
    if len(entries) > _MOST_ENTRIES and spelling.has_verbose and not verbose:
        return [Paragraph(f"To mark it all as expected, paste the {len(entries)} entries that --verbose prints.")]
    lead = Paragraph("To mark it as expected until it changes, paste this into samebits-known.toml:")
    return [lead, Verbatim([line for entry in entries for line in ("", *entry)])] if entries else []


def _for_backends(run: Run, failed: Sequence[Finding], spelling: Spelling) -> list[str]:
    faults = [finding for finding in failed if finding.cause.backend]
    options = _to_pass(run, spelling)
    if not faults:
        each = "" if len(failed) == 1 or not spelling.has_verbose else " for each finding, in --verbose if not here"
        enough = (
            "equal values are"
            if all(f.cause.verdict is Verdict.EQUIVALENT for f in failed)
            else "two valid results are"
        )
        return [
            f'If the bits must agree, as for a trainer and its server, do what "To match" says{each}.',
            f"If {enough} enough, {options}.",
        ]
    if all(may_be_meant(finding.cause, run) for finding in faults):
        return ["Correct the options or the kernel, and run this again. Other faults may be hidden until then."]
    if any(run.info(finding.who).is_users_own for finding in faults):
        sentences = [f"Make the {'fix' if len(faults) == 1 else 'fixes'}, and run this again."]
    elif any(finding.example.script for finding in faults):
        sentences = ["Fix the library, or send its maintainers the standalone script."]
    else:
        sentences = ["Fix the library, or report this to its maintainers."]
    if len(faults) < len(failed):
        sentences.append("The other findings are no faults, but they fail this run too.")
    return (
        [*sentences, f"To accept {'it' if len(failed) == 1 else 'all of it'} as it is, {options}."]
        if options
        else sentences
    )


def _to_pass(run: Run, spelling: Spelling) -> str | None:
    """The options that accept all that fails. None if that takes accepting an error, or what has no cause."""
    causes = [cause for cause, _ in run.failing_causes()]
    if any(cause.verdict is Verdict.ERROR or cause.id.startswith(_NOT_FOR_ACCEPTING) for cause in causes):
        return None
    command = "".join(run.command.split()[1:2])
    valid = [cause for cause in causes if not cause.backend and command != "replay"]  # replay has no --require.
    allowed = dict.fromkeys(cause.id for cause in causes if cause.backend or not valid)
    options = [spelling.allow.format(",".join([*run.allow, *allowed]))] if allowed else []
    if valid:
        level = "equivalent" if all(cause.verdict is Verdict.EQUIVALENT for cause in valid) else "valid"
        options.insert(0, spelling.require.format(level))
    where = " to every part's command" if command == "merge" else ""
    return f"{spelling.verb} {spelling.separator.join(options)}{where}"


def _for_an_audit(failed: Sequence[Finding]) -> list[str]:
    if all(cause.verdict is Verdict.WARNING for finding in failed for cause in finding.sightings.values()):
        return ["Fix what the warnings name, or leave out --strict, under which alone they fail."]
    return ["Do not publish or serve this checkpoint as it is. Make the fix, and audit it again."]


def _after_a_pass(run: Run, found: Sequence[Finding]) -> list[str]:
    if run.audit and run.audit.unknown_conversion:
        return ["Convert the original to GGUF without quantizing it, and give that file as --original."]
    if run.audit and not run.audit.original:
        return ["Add --original FOLDER if you have it. Noise and changed norms or settings do not show without it."]
    if any(finding.cause.backend for finding in with_status(found, "known")):
        command = "gemm LIBRARY" if run.is_of_gemms else "check LIBRARY --recipe FORMAT"
        return [
            "Nothing, unless you use one of those libraries for a format that is named beside it.",
            f"If you do, samebits {command} gives each defect with its fix.",
        ]
    if not run.audit and with_status(found, "passed"):
        return ['Nothing, unless the bits must agree. Then do what "To match" says.']
    return []
