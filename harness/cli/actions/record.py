"""`samebits record`."""

from collections.abc import Iterator
from pathlib import Path

from ....reports import terminal
from ....reports.words import count
from ...run.plan import Request
from ...stored import recording
from ...stored.recording import Recorded
from ...subjects.worker import WorkerLost
from ...trials.inquiries import call_to_record
from ..options import Process
from .shared import choose_backend


def record_backend(typed: str, path: Path, request: Request, process: Process) -> int:
    failures = []
    with process.supervisor() as supervisor, terminal.progress_bar() as advance:
        info, plan = choose_backend(supervisor, typed, request, "quick")
        items = [item for item in plan.items if not item.source.for_decoders]

        def outputs() -> Iterator[Recorded]:
            for done, item in enumerate(items):
                label = f"{item.recipe} {item.source.id}"
                advance(done, len(items), label)
                try:
                    call = supervisor.call(call_to_record, info, item.recipe, item.source)
                except WorkerLost as lost:
                    call = Recorded(item.source, item.source.task(item.recipe, "cpu"), failure=(lost.cause, lost.text))
                if call and call.failure:
                    failures.append(f"{label}: {call.failure[1]}")
                if call:
                    yield call

        saved = recording.write(path, info, supervisor.environment(), outputs())

    console = terminal.open_console()
    for line in (*plan.notes, *(f"{info.name} failed on {failure}" for failure in failures)):
        terminal.say(console, line)
    declined = len(items) - saved - len(failures)
    recorded = f"Recorded {count(saved, 'case')} of {info.name} ({info.hardware}) in {path}"
    terminal.say(console, f"{recorded}; it declined {declined}" if declined else recorded)
    return int(bool(failures))
