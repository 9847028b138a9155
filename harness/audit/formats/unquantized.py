"""A part of a pipeline that was left as it was."""

from ..files.folder import StoredModule
from .base import Reader


class UnquantizedReader(Reader):
    name = "unquantized"

    def format_of(self, module: StoredModule) -> None:
        return None
