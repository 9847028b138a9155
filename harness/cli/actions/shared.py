"""What the commands that describe one backend have in common."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ....backends.errors import UsageError
from ....backends.spec.recipes import Recipe
from ....reports import json_report
from ....reports.model import BackendInfo
from ...run.plan import Item, Request, make_plan
from ...run.runner import refuse_unless_runnable
from ...run.supervisor import Supervisor
from ...stored.files import write_file
from ...subjects.naming import canonical
from ...subjects.worker import WorkerLost


class Chosen(NamedTuple):
    info: BackendInfo
    items: list[Item]
    """Those of the plan whose recipe it offers."""
    notes: list[str]

    @property
    def recipes(self) -> list[Recipe]:
        return list(dict.fromkeys(item.recipe for item in self.items))


def choose_backend(supervisor: Supervisor, typed: str, request: Request, suite: str) -> Chosen:
    spec = canonical(typed)
    plan = make_plan(request, [spec], supervisor.gpu, suite, variations=False)
    description = supervisor.describe(spec, plan.recipes)
    refuse_unless_runnable([description], plan)
    return Chosen(description.info, [item for item in plan.items if item.recipe in description.offers], plan.notes)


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
