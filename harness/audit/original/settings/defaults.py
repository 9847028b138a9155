"""What transformers and diffusers take where a config is silent. `make library-facts` writes the table."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ...files.architecture import LANGUAGE_SECTIONS

TABLE = Path(__file__).with_name("defaults.json")
"""By model type, by `type.section`, or by diffusers' class. A text in the place of an entry names another entry.
`type/section` has the defaults that a type sets in the place of its section's own."""


def defaults_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names of `settings_of`. A model that brings its own code has defaults that are not known."""
    if config.get("auto_map"):
        return {}
    return _of_a_section(config, str(config.get("_class_name") or config.get("model_type")), "")


def _of_a_section(config: Mapping[str, Any], name: str, prefix: str) -> dict[str, Any]:
    entry = _table().get(name, {})
    if isinstance(entry, str):
        return _of_a_section(config, entry, prefix)
    found = {prefix + key: value for key, value in entry.items()}
    for key, section in config.items():
        if isinstance(section, dict):
            stated = str(section.get("model_type"))
            inner = stated if stated in _table() and stated != name else f"{name}.{key}"
            within = prefix if key in LANGUAGE_SECTIONS else f"{prefix}{key}."
            found |= _of_a_section(section, inner, within) | _of_a_section({}, f"{name}/{key}", within)
    return found


@cache
def _table() -> dict[str, Any]:
    return json.loads(TABLE.read_bytes())
