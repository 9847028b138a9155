"""Known differences for what fails a run, as TOML that can be pasted as it is."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..coverage import untested
from ..model import Cause, Result, Run
from ..words import as_a_sentence, printable


class _Sighting(NamedTuple):
    cause: Cause
    result: Result


def known_entries(run: Run) -> list[list[str]]:
    """The lines of each entry. Empty unless they would cover everything that fails."""
    sightings: dict[tuple[str, str, bool], list[_Sighting]] = defaultdict(list)
    for cause, result in run.failing_causes():
        for name in _answerable(cause, result, run):
            sightings[name, cause.id, cause.backend is None].append(_Sighting(cause, result))
    entries = [_entry(name, seen, run) for (name, _, _), seen in sightings.items()]
    # A backend that gives no output at all is not tested, and no entry makes up for that.
    leaves_a_gap = untested(run.results, list({name for name, _, _ in sightings}))
    return entries if all(entries) and not leaves_a_gap else []


def _answerable(cause: Cause, result: Result, run: Run) -> Sequence[str]:
    """A valid difference needs an entry for each side that does something unexpected, or else for either."""
    if cause.backend:
        return [cause.backend]
    own = [name for name in result.backends if run.info(name).is_users_own]
    return cause.undeclared or own[-1:] or [name for name in result.backends if name != "reference"][-1:]


def _entry(name: str, sightings: Sequence[_Sighting], run: Run) -> list[str]:
    witnesses = [seen for seen in sightings if _can_be_a_witness(seen, run)]
    if not witnesses:
        return []
    cause, result = min(
        witnesses, key=lambda seen: (seen.cause.reach.rank if seen.cause.reach else 0, seen.result.blocks)
    )
    witness = {"recipe": result.recipe, "case": result.case}
    if result.variation:
        witness["variation"] = result.variation
    if not cause.backend:
        witness["against"] = next(run.info(other).spec for other in result.backends if other != name)

    lines = ["[[difference]]", f"backend = {_quoted(name.partition('@')[0])}", f"cause = {_quoted(cause.id)}"]
    recipes = sorted({seen.result.recipe for seen in sightings})
    values = sorted({seen.cause.shows[name] for seen in sightings if name in seen.cause.shows})
    for key, texts in (("recipe", recipes), ("shows", values)):
        if len(texts) > 1:
            lines.append(f"{key} = [{', '.join(map(_quoted, texts))}]")
    lines.append(f"reason = {_quoted(as_a_sentence(cause.text))}")
    lines.append(f"witness = {{ {', '.join(f'{key} = {_quoted(text)}' for key, text in witness.items())} }}")
    return lines


def _can_be_a_witness(seen: _Sighting, run: Run) -> bool:
    """A witness is a seeded case, and goes to a decoder only if it is made for one."""
    result = seen.result
    is_repeatable = result.family is not None and (
        result.operation in ("quantize", "gemm") or result.family == "every-code"
    )
    return is_repeatable and seen.cause.id != "undiagnosed" and all(run.info(n).can_be_typed for n in result.backends)


def _quoted(text: str) -> str:
    """Once it is printable, a JSON string is a TOML string too."""
    return json.dumps(printable(text), ensure_ascii=False)
