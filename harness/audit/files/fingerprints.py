"""What tells one checkpoint from another, wherever each lies and however its files are cut."""

import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from .folder import Folder
from .tensors import Stored, runs_of

_SAMPLED_TENSORS = 32
_SAMPLED_BYTES = 256
_PIECE = 2**22
_READERS = 8


def of_headers(folders: Sequence[Folder]) -> str:
    """Two checkpoints of one model and format have the same headers, so a few bytes count too."""
    facts: list[object] = []
    for listing in map(_in_order, folders):
        sampled = listing[:: len(listing) // _SAMPLED_TENSORS + 1]
        facts += [(stored.name, stored.dtype, stored.shape) for stored in listing]
        facts += [stored.read_bytes(0, min(stored.size, _SAMPLED_BYTES)).tolist() for stored in sampled]
    return digest_of(facts)


def of_contents(folders: Sequence[Folder]) -> str:
    """Parts may be merged only if each saw the bytes that the others did not judge."""
    with ThreadPoolExecutor(_READERS) as readers:
        tensors = list(readers.map(_of_tensor, (stored for folder in folders for stored in _in_order(folder))))
    return digest_of([*tensors, *(folder.config.values for folder in folders)])


def digest_of(facts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(facts)).encode()).hexdigest()[:16]


def _in_order(folder: Folder) -> list[Stored]:
    return sorted(folder.listing, key=lambda stored: stored.name)


def _of_tensor(stored: Stored) -> str:
    digest = hashlib.sha256()
    for piece in runs_of(stored.size, _PIECE):
        digest.update(stored.read_bytes(piece.start, len(piece)).numpy().data)
    return digest.hexdigest()
