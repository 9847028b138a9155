"""What happened during one call: the kernels that announced themselves, and what the hooks had to say.

A worker's standard output is a file, so what kernels print can be read back. It arrives once the GPU is idle.
"""

import ctypes
import os
from dataclasses import dataclass, field

from .ptx.announcements import Announcement, separate

_STDOUT = 1


@dataclass
class JournalEntry:
    kernels: list[Announcement] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    """Each continues a sentence that starts with the backend's name."""


class Journal:
    def __init__(self) -> None:
        self._entry = JournalEntry()
        self._start = 0
        self._flush = ctypes.CDLL(None).fflush

    def begin(self) -> None:
        self._entry = JournalEntry()
        self._start = os.lseek(_STDOUT, 0, os.SEEK_CUR)

    def refuse(self, reason: str) -> None:
        self._entry.refusals.append(reason)

    def remark(self, text: str) -> None:
        self._entry.remarks.append(text)

    def end(self) -> JournalEntry:
        """Announcements are taken out of the output, so that they do not crowd a later crash's last words."""
        self._flush(None)
        printed = os.pread(_STDOUT, os.lseek(_STDOUT, 0, os.SEEK_CUR) - self._start, self._start)
        self._entry.kernels, rest = separate(printed.decode(errors="replace"))
        if self._entry.kernels:
            os.ftruncate(_STDOUT, os.lseek(_STDOUT, self._start, os.SEEK_SET))
            os.write(_STDOUT, rest.encode())
        return self._entry
