"""Whether the settings that lie beside the weights agree: of a scheduler, a pipeline, and what prepares inputs."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from .....reports.model import Verdict
from ...files.config import Config
from ...flaws import Flaw, setting_named
from .configs import differences
from .tokenizers import changed_tokenizer
from .words import are_equal, shown

_SCHEDULER = "scheduler_config.json"
_OF_INPUTS = re.compile(r"do_(normalize|rescale)|image_(mean|std)|rescale_factor|sampling_rate|feature_size")
_FAMILY = re.compile(r"[A-Z]+[a-z]*")
_OF_IMAGES = {"do_rescale": True, "rescale_factor": 1 / 255}


def changed_companions(ours: Path, theirs: Path) -> Iterator[tuple[str, Flaw]]:
    """In two folders of a model, or of a pipeline's part."""
    yield from changed_tokenizer(ours, theirs)
    our_own, their_own = _of_inputs(ours), _of_inputs(theirs)
    yield from _unequal(our_own, their_own, list(their_own.values))
    our_own, their_own = _both(ours, theirs, "generation_config.json")
    yield from _unequal(our_own, their_own, [key for key in their_own.values if key == "decoder_start_token_id"])
    our_own, their_own = _both(ours, theirs, _SCHEDULER)
    if their_own and not our_own:
        yield setting_named("all", _SCHEDULER), Flaw("unusable-config", "the file is missing, and diffusers needs it")
    elif their_own:
        for key, flaw in differences(their_own.values, our_own.values).items():
            if flaw:
                yield setting_named(key, _SCHEDULER), replace(flaw, verdict=Verdict.WRONG)


def changed_pipeline(ours: Path, theirs: Path, with_weights: Collection[str]) -> Iterator[tuple[str, Flaw]]:
    """Its index, and the parts that have no weights. Tokenizers' classes change with transformers."""
    our_own, their_own = _both(ours, theirs, "model_index.json")
    settings = [key for key, value in their_own.values.items() if not isinstance(value, list) and key[:1] != "_"]
    yield from _unequal(
        our_own, their_own, ["scheduler", *with_weights, *(key for key in settings if "safety" not in key)]
    )
    families = [_FAMILY.findall(str(each.values.get("_class_name")))[:1] for each in (our_own, their_own)]
    if families[0] != families[1]:  # A model has a pipeline for each task.
        yield from _unequal(our_own, their_own, ["_class_name"])
    for part in our_own.values:
        if part.isidentifier() and part not in with_weights and (ours / part).is_dir():
            yield from ((f"{part}/{name}", flaw) for name, flaw in changed_companions(ours / part, theirs / part))


def _of_inputs(folder: Path) -> Config:
    """How images or sounds are prepared. transformers 5 saves that within a processor's file."""
    processor = Config.read_if_there(folder / "processor_config.json")
    stated = processor.section("image_processor") or processor.section("feature_extractor")
    stated = stated or Config.read_if_there(folder / "preprocessor_config.json")
    found = {key: value for key, value in stated.values.items() if _OF_INPUTS.fullmatch(key) and value is not None}
    for key in ("size", "crop_size"):
        match stated.values.get(key):
            case int(side):
                found[key] = [side, side]
            case {"height": int(height), "width": int(width)}:
                found[key] = [height, width]
    return replace(stated, values=_OF_IMAGES | found if "image_mean" in found else found)


def _both(ours: Path, theirs: Path, file: str) -> tuple[Config, Config]:
    return Config.read_if_there(ours / file), Config.read_if_there(theirs / file)


def _unequal(ours: Config, theirs: Config, keys: list[str]) -> Iterator[tuple[str, Flaw]]:
    for key in keys:
        if key in ours.values and not are_equal(ours.values[key], theirs.values.get(key)):
            text = f"it is {shown(ours.values[key])}, and the original's is {shown(theirs.values.get(key))}"
            yield setting_named(key, ours.path.name), Flaw("changed-setting", text)
