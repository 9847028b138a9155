"""Saves the smallest GEMM that still shows a finding, and a script that shows it without samebits."""

import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...backends.gemm.arguments import Arguments
from ...backends.gemm.product import Product
from ...backends.gemm.task import GemmTask
from ...cases.gemm.case import GemmCase
from ...cases.variations import VIEWS
from ...reports.model import BackendInfo, Cause
from ...reports.words import printable
from ..stored.files import write_file
from ..stored.gemm_reproducer import write_gemm
from ..stored.reproducer import Header, file_name
from ..trials.host import threads_for
from ..trials.jobs import Job
from .checks import GemmCheck
from .diagnosis.symptom import GemmSymptom
from .session import GemmSession
from .subject import GemmSubject
from .ways import PLAIN, ways_of

_MOST_ELEMENTS = 2**23
"""Beyond this, a case's id is a better reproducer than a file."""
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)

_LOADING = '''def argument(name, dtype, shape, strides, start):
    """Each lies in a buffer of its own, whose other bytes are 0xFF."""
    return saved["call." + name].to({device!r}).view(dtype).as_strided(shape, strides, start)
'''


def save_gemm_reproducer(
    session: GemmSession,
    job: Job[Product, GemmCheck],
    infos: Sequence[BackendInfo],
    cause: Cause,
    folder: Path,
    seconds: float,
) -> tuple[str, str | None] | None:
    """As `save_reproducer`. Smaller cases of the same family are tried, one axis after the other."""
    (info,) = infos
    subject = session.subject(info.spec, info.name)
    product = job.recipe
    case = job.source
    if not isinstance(case, GemmCase):
        return None
    deadline = time.monotonic() + seconds

    def shown(case: GemmCase) -> Cause | None:
        trial = session.trial(case.task(product, session.device), case, is_paced=True)
        return next((found for found in job.steps[0].check.run(trial, [subject]).causes if found.id == cause.id), None)

    with threads_for(case), torch.no_grad():
        for axis in (2, 1, 0, 2):
            candidates = _smaller(case, axis, lambda each: each.fitted(product, subject.kernel(product).needs(product)))
            case = next((each for each in candidates if time.monotonic() < deadline and shown(each)), case)
        if case.bias and shown(replace(case, bias=None)):
            case = replace(case, bias=None)
        m, n, k = case.shape
        if max(m, n) * max(n if m > n else 1, k) * max(len(case.tokens), 1) > _MOST_ELEMENTS or not (
            last := shown(case)
        ):
            return None
        task = case.task(product, session.device)
        header = Header(str(product), (info,), cause.id, last.text, case.id, session.environment(), job.variation)
        path = folder / f"{file_name(info)}-{product.slug}-{cause.id}.safetensors"
        tensors, script = _script(subject, task, header, path)
    write_gemm(path, header, task, tensors)
    if script is None:
        return str(path), None
    write_file(path.with_suffix(".py"), script)
    return str(path), str(path.with_suffix(".py"))


def _smaller(case: GemmCase, axis: int, fitted: Callable[[GemmCase], GemmCase]) -> Iterator[GemmCase]:
    """From the smallest up. Some keep the length's remainder, since a fault may lie in the last tile."""
    length = case.shape[axis]
    lengths = {*_SIZES, *(tiles * 128 + length % 128 for tiles in range(5)), 256, 384, length // 4, length // 2}
    seen = {case}
    for smaller in sorted(each for each in lengths if 0 < each < length):
        m, n, k = (smaller if number == axis else each for number, each in enumerate(case.shape))
        candidate = fitted(replace(case, shape=(m, n, k), tokens=case.tokens if axis else ()))
        if candidate not in seen and candidate.shape[axis] < length:
            seen.add(candidate)
            yield candidate


def _script(subject: GemmSubject, task: GemmTask, header: Header, path: Path) -> tuple[dict[str, Tensor], str | None]:
    """The tensors that it loads, and its text. There is none for a fault that takes more than one call to show."""
    kernel = subject.kernel(task.product)
    source = subject.backend.source(kernel)
    if source is None or (header.variation and header.variation not in VIEWS):
        return {}, None
    for way in ways_of(header.variation, kernel, task) if header.variation else [PLAIN]:
        given = Arguments()

        def keep(arguments: Arguments, given: Arguments = given) -> None:
            given.tensors = dict(arguments.tensors)
            given.buffers = {name: buffer.clone() for name, buffer in arguments.buffers.items()}

        symptom = GemmSymptom.of(subject, task, replace(way, adjust=keep))
        if symptom and symptom.count:
            break
    else:
        return {}, None

    part, row, column = symptom.first
    expert = next(number for number, each in enumerate(task.parts) if each is part)
    place = symptom.wrong.nonzero()[0].tolist()
    index = [expert, row, column] if task.product.experts == "masked" else place
    low, high = (float(each[place[0], column]) for each in symptom.expectation.limits(symptom.output.dtype))
    info = header.backends[0]
    about = printable(f"{info.name} {info.version}".strip() + f", {header.recipe}: {header.text}.")
    arguments = [
        f"    {name}=argument({name!r}, {each.dtype}, {tuple(each.shape)}, {each.stride()}, {each.storage_offset()}),"
        for name, each in given.tensors.items()
    ]
    arguments += [f"    {name}={value!r}," for name, value in kernel.settings.items()]
    lines = [
        textwrap.fill(about, 110, initial_indent="# ", subsequent_indent="# "),
        f"# Seen with torch {header.environment['torch']} on {header.environment['hardware']}. Found by samebits.",
        "from pathlib import Path\nfrom typing import Any\n\nimport torch\nfrom safetensors.torch import load_file\n\n",
        f"{source}\nsaved = load_file(Path(__file__).with_name({path.name!r}))\n\n",
        _LOADING.format(device=subject.device) + "\n",
        "arguments = dict(\n" + "\n".join(arguments) + "\n)",
        'gemm(**arguments)\nresult = arguments["out"]' if "out" in given.tensors else "result = gemm(**arguments)",
        f"got = result{index}.item()",
        f"low, high = float({str(low)!r}), float({str(high)!r})  # What a correct GEMM may give there.",
        f'assert low <= got <= high, f"output {index} is {{got}}, and should be from {{low}} to {{high}}"',
    ]
    return {f"call.{name}": buffer for name, buffer in given.buffers.items()}, "\n".join(lines) + "\n"
