"""Whether an outside library can be used here, found out without letting it take the process down."""

import logging
import warnings
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module, metadata

from packaging.version import InvalidVersion, Version

from ..errors import one_line


@dataclass(frozen=True)
class Availability:
    """Whether a backend can run on this machine."""

    version: str = ""
    reason: str | None = None
    """Why it cannot run; None if it can."""
    install: str = ""
    newer_than: str = ""
    """The newest release that was tried, if this one is newer."""


@dataclass(frozen=True)
class Library:
    distribution: str
    module: str | None
    """What to import as proof that it works."""
    minimum: str
    install: str
    newest: str | None = None
    """The last release that an adapter was tried with."""

    def availability(self, wrong_hardware: str | None = None) -> Availability:
        """Missing, too old, on the wrong hardware or broken at import: the reason says which."""
        try:
            version = metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            also = f", and {wrong_hardware}" if wrong_hardware else ""
            return Availability("", f"{self.distribution} is not installed{also}", self.install)
        if _is_before(version, self.minimum):
            reason = f"{self.distribution} {version} is too old: needs {self.minimum}, or the option version=any"
            return Availability(version, reason, self.install.replace("pip install", "pip install --upgrade"))
        if wrong_hardware:
            return Availability(version, wrong_hardware)
        if self.module and (error := import_error(self.module)):
            return self.broken(version, error)
        return Availability(version, newer_than=self.newest if self.newest and _is_before(self.newest, version) else "")

    def broken(self, version: str, error: str) -> Availability:
        return Availability(version, f"{self.distribution} {version} is broken at import: {error}", self.install)

    def of_any_version(self) -> "Library":
        """For a release that the adapter was not written for. The module that proves it works may not exist there."""
        return replace(self, minimum="0", module=self.module and self.module.partition(".")[0])


def _is_before(version: str, other: str) -> bool:
    try:
        return Version(Version(version).base_version) < Version(Version(other).base_version)
    except InvalidVersion:
        return False


@cache
def import_error(module: str) -> str | None:
    """Import a module without its start-up chatter. Returns what went wrong, if anything did."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            import_module(module)
    except (Exception, SystemExit) as error:
        return one_line(error)
    finally:
        logging.disable(before)
    return None
