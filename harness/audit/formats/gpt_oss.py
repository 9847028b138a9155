"""`quant_method: mxfp4`, as gpt-oss has it: only the stacks of experts are quantized."""

from ....backends.spec import Recipe
from ..files.config import Config
from ..files.folder import Folder, StoredModule
from ..files.names import last_word, parent_of
from ..flaws import Flaw, Unreadable
from ..weight import Slot, Weight, WeightFormat
from .assembly import assemble, filled
from .base import E8M0_BYTES, NIBBLES, Reader

_FORMAT = WeightFormat(Recipe.parse("mxfp4:rule=rceil"), Slot("blocks", ("U8",)), Slot("scales", E8M0_BYTES), NIBBLES)


class GptOssReader(Reader):
    name = "gpt-oss MXFP4"

    def __init__(self, folder: Folder, settings: Config) -> None:
        super().__init__(folder, settings)
        self.note_exclusions(settings, ("modules_to_not_convert",))

    def format_of(self, module: StoredModule) -> WeightFormat | None:
        return _FORMAT if "blocks" in module.tensors or last_word(parent_of(module.name)) == "experts" else None

    def weights(self, module: StoredModule, format: WeightFormat) -> list[Weight]:
        blocks, _ = filled(module, (format.codes, format.scales))
        if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
            text = f"blocks has the shape {list(blocks.shape)}, where its format has [experts, rows, blocks, 16]"
            raise Unreadable(Flaw("wrong-shape", text))
        return assemble(module, format, stacked=True)
