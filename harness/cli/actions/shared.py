"""What the commands that describe one backend have in common."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ....backends.errors import UsageError
from ....reports import json_report
from ....reports.model import BackendInfo
from ...run.plan import Plan, Request, make_plan
from ...run.runner import refuse_unless_runnable
from ...run.supervisor import Supervisor
from ...stored.files import write_file
from ...subjects.naming import canonical
from ...subjects.worker import WorkerLost


def choose_backend(supervisor: Supervisor, typed: str, request: Request, suite: str) -> tuple[BackendInfo, Plan]:
    """With the part of the plan whose recipes it offers."""
    spec = canonical(typed)
    plan = make_plan(request, [spec], supervisor.gpu, suite, variations=False)
    description = supervisor.describe(spec, plan.recipes)
    refuse_unless_runnable([description], plan)
    return description.info, Plan([item for item in plan.items if item.recipe in description.offers], plan.notes)


@contextmanager
def needing(info: BackendInfo) -> Iterator[None]:
    """For work that cannot go on without its backend."""
    try:
        yield
    except WorkerLost as lost:
        raise UsageError(f"{info.name} failed: {lost.text}; samebits check shows on which case") from None


def write_json(path: Path | None, key: str, rows: Sequence[Any], environment: Mapping[str, str]) -> None:
    if path:
        document = {"format": json_report.FORMAT, "environment": environment, key: json_report.plain(rows)}
        write_file(path, json.dumps(document, indent=1) + "\n")
