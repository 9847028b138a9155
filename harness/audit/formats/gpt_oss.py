"""`quant_method: mxfp4`, as gpt-oss has it: only the stacks of experts are quantized."""

from ....backends.spec.recipes import Recipe
from ..assembly import assemble, filled
from ..flaws import Flaw, Unreadable
from ..folder import Folder, Module
from ..names import last_word, parent_of
from ..settings import Settings
from ..weights import Scheme, Slot, Weight
from .base import E8M0_BYTES, Reader

_SCHEME = Scheme(Recipe.parse("mxfp4:rule=rceil"), Slot("blocks", ("U8",)), Slot("scales", E8M0_BYTES), "low")


class GptOss(Reader):
    name = "gpt-oss MXFP4"

    def __init__(self, folder: Folder, settings: Settings) -> None:
        super().__init__(folder, settings)
        self.note_exclusions(settings, ("modules_to_not_convert",))

    def scheme_of(self, module: Module) -> Scheme | None:
        return _SCHEME if "blocks" in module.tensors or last_word(parent_of(module.name)) == "experts" else None

    def weights(self, module: Module, scheme: Scheme) -> list[Weight]:
        blocks, _ = filled(module, (scheme.codes, scheme.scales))
        if len(blocks.shape) != 4 or blocks.shape[-1] != 16:
            text = f"blocks has the shape {list(blocks.shape)}, where its format has [experts, rows, blocks, 16]"
            raise Unreadable(Flaw("wrong-shape", text))
        return assemble(module, scheme, stacked=True)
