"""An object that lives in another process, which may crash, hang or belong to another Python environment.

Both ends are ours, and talk over a private socket pair. Work is sent as a function, which pickles by its name. The
worker notes in shared memory which backend it is calling, so that its death can be laid at the right door. This module
needs the standard library alone.
"""

import contextlib
import ctypes
import faulthandler
import gc
import io
import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar, TypeVarTuple

from ...backends.errors import UsageError

Host = TypeVar("Host")
Returned = TypeVar("Returned")
Arguments = TypeVarTuple("Arguments")

TIMEOUT = 600.0
"""Seconds for one call. FlashInfer compiles for minutes on first use."""

_HARNESS = Path(__file__).parents[1]
_NOTE_SIZE = 512
_LAST_LINES = 12

# The worker runs these very source files, whether or not its environment has samebits installed.
_BOOTSTRAP = """
import sys, types
sys.path[:] = [entry for entry in sys.path if entry]
sys.modules["samebits"] = package = types.ModuleType("samebits")
package.__path__ = [sys.argv[1]]
from samebits.harness.subjects.worker import serve
serve(*map(int, sys.argv[2:]))
"""


class Callee(NamedTuple):
    name: str
    in_experiment: bool = False


Watch = Callable[[Callee], contextlib.AbstractContextManager[object]]
"""Entered around every call of a backend."""


_listener: ContextVar[Callable[[Any], None] | None] = ContextVar("listener", default=None)


def tell(news: object) -> None:
    """From work that is under way, to whoever waits for it."""
    if listener := _listener.get():
        listener(news)


@contextlib.contextmanager
def listening(listener: Callable[[Any], None]) -> Iterator[None]:
    """For what is told in this process, or in a worker whose answer this process waits for."""
    before = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(before)


class WorkerLost(Exception):
    def __init__(self, cause: str, text: str, culprit: Callee | None, output: str = "") -> None:
        super().__init__(text)
        self.cause = cause
        self.text = text
        self.culprit = culprit
        self.output = output

    @property
    def last_words(self) -> str:
        return self.output.rpartition("| ")[2] or self.text


class Worker(Generic[Host]):
    """Hosts what `start(watch)` returns. It starts again after it is lost."""

    def __init__(
        self,
        start: Callable[[Watch], Host],
        python: str = sys.executable,
        timeout: float = float("inf"),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._start = start
        self._python = python
        self._timeout = timeout
        self._environment = environment or {}
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._process is not None:
            return
        self._resources = contextlib.ExitStack()
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shared = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shared.truncate(_NOTE_SIZE)
        self._note = _Note(self._resources.enter_context(mmap.mmap(shared.fileno(), _NOTE_SIZE)))
        ours, theirs = socket.socketpair()
        self._connection = self._resources.enter_context(Connection(ours.detach()))
        self._ready = select.poll()
        self._ready.register(self._connection, select.POLLIN)
        with theirs:
            descriptors = (theirs.fileno(), shared.fileno())
            self._process = subprocess.Popen(
                [self._python, "-u", "-c", _BOOTSTRAP, str(_HARNESS.parent), *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                env=os.environ | dict(self._environment),
                start_new_session=True,  # Ctrl-C is the parent's to handle, and the worker's children die with it.
            )
        self._connection.send_bytes(_dumps(self._start))

    def call(self, work: Callable[[Host, *Arguments], Returned], *args: *Arguments) -> Returned:
        """`work(host, ...)` in the worker. Raises `WorkerLost`."""
        self.send(work, *args)
        return self.receive()

    def send(self, work: Callable[[Host, *Arguments], object], *args: *Arguments) -> None:
        """Calls may be queued, so that the worker never waits for us. Those still queued when it is lost are gone."""
        self.start()
        with contextlib.suppress(OSError):  # `receive` finds out why.
            self._connection.send_bytes(_dumps((work, args)))

    def receive(self) -> Any:
        try:
            kind, value = self._next_message()
            while kind == "news":
                tell(value)
                kind, value = self._next_message()
        except (EOFError, OSError):
            raise self._lost("crash", f"its process {self._how_it_ended()}") from None
        if kind == "broken":
            raise self._lost("crash", f"it broke its process: {value}")
        if kind == "usage":
            raise UsageError(value)
        if kind == "bug":
            raise RuntimeError(f"samebits failed in its worker:\n{value}")
        return value

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            self._resources.close()

    def _next_message(self) -> tuple[str, Any]:
        assert self._process is not None
        call = None
        since = time.monotonic()
        while not self._ready.poll(100):
            if self._process.poll() is not None:  # A child of the worker may still hold the socket open.
                raise EOFError
            if call != (now := self._note.running_call()):
                call = now
                since = time.monotonic()
            elif call and time.monotonic() - since > self._timeout:
                os.kill(self._process.pid, signal.SIGUSR1)  # Makes it print where it is stuck.
                time.sleep(0.2)
                raise self._lost("hang", f"it gave no answer in {self._timeout:g} s and was stopped")
        return pickle.loads(self._connection.recv_bytes())

    def _how_it_ended(self) -> str:
        assert self._process is not None
        try:
            code = self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            return "closed its connection"
        if code >= 0:
            return f"exited with status {code}"
        hint = ", as happens when memory runs out" if code == -signal.SIGKILL else ""
        return f"was ended by {signal.Signals(-code).name}{hint}"

    def _lost(self, cause: str, text: str) -> WorkerLost:
        culprit = self._note.last_callee()
        start = max(0, os.fstat(self._log.fileno()).st_size - 2**16)
        lines = os.pread(self._log.fileno(), 2**16, start).decode(errors="replace").splitlines()
        own = (f'  File "{_HARNESS}', '  File "<string>"', "Extension modules:")
        kept = [f"  | {line[:200]}" for line in lines if line.strip() and not line.startswith(own)]
        self.close()
        return WorkerLost(cause, text, culprit, "\n".join(kept[-_LAST_LINES:]))


class _Note:
    """Shared memory that holds `+` during a call and `-` after it, the call's number, its kind and the callee."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._calls = 0

    def clear(self) -> None:
        self._memory[:] = bytes(_NOTE_SIZE)

    @contextlib.contextmanager
    def watch(self, callee: Callee) -> Iterator[None]:
        self._calls += 1
        text = f"+{self._calls} {callee.in_experiment:d} {callee.name}"
        self._memory[:] = text.encode()[:_NOTE_SIZE].ljust(_NOTE_SIZE, b"\0")
        try:
            yield
        finally:
            self._memory[0:1] = b"-"

    def running_call(self) -> bytes | None:
        """Something that differs from one call to the next."""
        text = self._memory[:]
        return text if text.startswith(b"+") else None

    def last_callee(self) -> Callee | None:
        words = self._memory[:].rstrip(b"\0").decode(errors="replace").split(" ", 2)
        return Callee(words[2], words[1] == "1") if len(words) == 3 else None


def serve(connection_descriptor: int, note_descriptor: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: do not outlive a parent that is killed.
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    connection = Connection(connection_descriptor)
    note = _Note(mmap.mmap(note_descriptor, _NOTE_SIZE))
    gc.disable()  # Importing torch makes many objects and no garbage.
    host = pickle.loads(connection.recv_bytes())(note.watch)
    gc.freeze()
    gc.enable()
    with contextlib.suppress(EOFError), listening(lambda news: connection.send_bytes(_dumps(("news", news)))):
        while True:
            work, args = pickle.loads(connection.recv_bytes())
            note.clear()
            if os.lseek(1, 0, os.SEEK_CUR):  # Only what this call prints is of interest.
                os.ftruncate(1, os.lseek(1, 0, os.SEEK_SET))
            try:
                reply = _dumps(("value", work(host, *args)))
            except UsageError as error:
                reply = _dumps(("usage", str(error)))
            except Exception:
                reply = _dumps(("bug", traceback.format_exc()))
            except BaseException as error:
                connection.send_bytes(_dumps(("broken", str(error) or type(error).__name__)))
                signal.pause()  # The note stays as it is until the parent has read it and ends this process.
                return
            connection.send_bytes(reply)


class _Pickler(pickle.Pickler):
    """Sends tensors as raw bytes, which any version of torch can read back."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(value, torch.Tensor):
            return NotImplemented
        data = value.detach().cpu().flatten().clone().view(torch.uint8).numpy().tobytes()
        return _tensor, (data, str(value.dtype).removeprefix("torch."), tuple(value.shape))


def _tensor(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    import torch

    kind = getattr(torch, dtype)
    return torch.frombuffer(bytearray(data), dtype=kind).view(shape) if data else torch.empty(shape, dtype=kind)


def _dumps(value: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(value)
    return buffer.getvalue()
