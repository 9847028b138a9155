"""From what the user typed to something that can be called."""

from contextlib import chdir
from pathlib import Path

from ...backends import registry
from ..stored.recording import Recording
from .caller import Caller
from .naming import BackendSpec
from .output_file import OutputFile
from .remote import RemoteCaller


def load_caller(text: str) -> Caller:
    spec = BackendSpec.parse(text)
    if spec.kind == "file":
        return Caller(OutputFile(spec.path, text.partition(",")[2]))
    if spec.kind == "recording":
        return Caller(Recording(spec.path))
    if spec.python is None:
        with chdir(Path.cwd()):  # A file may change the folder as it is imported.
            return Caller(registry.load(text))
    return RemoteCaller(f"{spec.target},{spec.options}", spec.python)
