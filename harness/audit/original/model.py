"""The model that was quantized, and where in it each of a checkpoint's matrices came from."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from ....backends.errors import UsageError
from ..checkpoint import Checkpoint
from ..files.folder import Folder, StoredModule
from ..files.names import (
    PARTS,
    WHOLES,
    common_name,
    is_a_stack,
    is_embedding,
    is_head,
    last_word,
    parent_of,
    sibling,
    split_expert,
)
from ..files.tensors import FLOATS, Stored, StoredMatrix
from ..flaws import Flaw
from ..gguf.architectures import CONVERSIONS
from ..gguf.model import GgufModel
from ..weight import Matrix
from .conversion import Converter, rope_factors
from .rows import Band, OriginalRows
from .settings.words import settings_of

_SAMPLED_MODULES = 64


class Place(NamedTuple):
    """Where a matrix stands in the model, however a checkpoint names and stacks it."""

    path: str
    expert: int | None = None

    @staticmethod
    def of(module: str, expert: int | None = None) -> "Place":
        name = common_name(module)
        found = split_expert(name)
        return Place(f"{found[0]}.{found[2]}", found[1]) if found else Place(name, expert)

    def beside(self, word: str) -> "Place":
        return Place(sibling(self.path, word), self.expert)


class Original:
    def __init__(self, folder: Folder, checkpoint: Checkpoint) -> None:
        self.folder = folder
        self.checkpoint = checkpoint
        ours = checkpoint.folder
        if change := checkpoint.reader.unknown_change:
            raise UsageError(
                f"{ours.path}: audit cannot undo {change}, so it can check this model only without --original"
            )
        self.converter = None
        if isinstance(ours, GgufModel) and not isinstance(folder, GgufModel):
            self.converter = Converter(ours.conversion, folder.architecture)
        self._modules = {Place.of(name): module for name, module in self.folder.modules.items()}
        weighty = [module for module in self.folder.modules.values() if "weight" in module.tensors]
        self._tied = [each for is_one in (is_embedding, is_head) for each in weighty if is_one(each.name)]
        self._refuse_another_model()

    @cached_property
    def rope_factors(self) -> dict[str, Tensor]:
        """By module, the tensors that a converter makes of the original's config."""
        if not self.converter:
            return {}
        return rope_factors(settings_of(self.folder.config.values), self.folder.architecture.head_dim)

    @cached_property
    def has_a_head_of_its_own(self) -> bool:
        """Loaders drop a stored head where the config ties it."""
        heads = [module.tensors["weight"] for module in self._tied if is_head(module.name)]
        embeddings = [module.tensors["weight"] for module in self._tied if not is_head(module.name)]
        if self.folder.architecture.ties_embeddings or not heads or not embeddings:
            return False
        return not heads[0].holds_the_same_as(embeddings[0])

    def module(self, name: str) -> StoredModule | None:
        """A head or an embedding that the original holds only once stands for the other too."""
        found = self._modules.get(Place.of(name))
        may_be_tied = is_embedding(name) or (is_head(name) and self.folder.architecture.ties_embeddings is not False)
        if may_be_tied and self._tied and not (found and found.has_a_weight):
            # BERT keeps the head's bias one level up.
            own = found or (self._modules.get(Place.of(parent_of(name))) if is_head(name) else None)
            twin = self._tied[0]
            return StoredModule(twin.name, {**(own.tensors if own else {}), "weight": twin.tensors["weight"]})
        return found

    def source(self, matrix: Matrix, name: str | None = None, expert: int | None = None) -> OriginalRows | None:
        """None unless the shape is right. `name` and `expert` stand for the matrix's own."""
        found = self._find(name or matrix.module, matrix.expert if expert is None else expert, "weight")
        if found and not found.transposed and found.shape != matrix.shape and len(found.bands) == 1:
            found = _flattened(found, matrix.shape)
            if self.converter:
                found = self.converter.without_spare_tokens(matrix.module, found, matrix.shape[0])
        return found if found and found.shape == matrix.shape else None

    def bias(self, matrix: Matrix) -> OriginalRows | None:
        """As a matrix of one column."""
        return self._find(matrix.module, matrix.expert, "bias")

    def why_no_source(self, matrix: Matrix) -> Flaw:
        found = self._find(matrix.module, matrix.expert, "weight")
        if found is None:
            return Flaw("no-original", "the original has no such weight, so nothing shows that it is right")
        text = f"its weight is {list(matrix.shape)}, and the original's is {list(found.shape)}"
        return Flaw("transposed-codes" if found.shape[::-1] == matrix.shape else "wrong-shape", text)

    def is_turned(self, name: str) -> bool:
        """Whether the checkpoint's matrices for a stack have a row for each input."""
        if isinstance(self.folder, GgufModel):
            return False
        if last_word(name) == "embed_q":
            return True
        if name not in self.checkpoint.modules or last_word(parent_of(common_name(name))) != "experts":
            return False
        stacks = (each for each in self.checkpoint.children[parent_of(name)] if is_a_stack(each))
        shapes = {last_word(common_name(each)): self.checkpoint.shape_of(each) for each in stacks}
        return self._have_inputs_first(shapes)

    def _find(self, name: str, expert: int | None, role: str) -> OriginalRows | None:
        place = Place.of(name, expert)
        if is_embedding(name) or is_head(name):
            place = Place.of(module.name) if role == "weight" and (module := self.module(name)) else place
        bands = self._bands(place, role)
        if not bands or len({matrix.columns for matrix, _ in bands}) > 1:
            return None
        is_quantized = name not in self.checkpoint.modules or self.checkpoint.modules[name].is_quantized
        dtype = self.checkpoint.folder.dtype if is_quantized and role == "weight" else None
        found = OriginalRows(bands, dtype or bands[0][0].stored.read_as, role == "weight" and self.is_turned(name))
        return self.converter.rows(name, found) if self.converter else found

    def _bands(self, place: Place, role: str) -> tuple[Band, ...]:
        if matrix := self._matrix(place, role):
            return ((matrix, range(matrix.rows)),)
        word = last_word(place.path)
        if word in WHOLES:
            whole = place.beside(WHOLES[word])
            matrix = self._matrix(whole._replace(expert=None) if WHOLES[word] == "kv_b_proj" else whole, role)
            rows = self._rows_of_part(word, matrix.rows, place.expert or 0) if matrix else None
            return ((matrix, rows),) if matrix and rows and rows.stop <= matrix.rows else ()
        matrices = [self._matrix(place.beside(part), role) for part in PARTS.get(word, ())]
        return tuple((matrix, range(matrix.rows)) for matrix in filter(None, matrices)) if all(matrices) else ()

    def _rows_of_part(self, word: str, rows: int, head: int) -> range:
        architecture = self.folder.architecture
        position = PARTS[WHOLES[word]].index(word)
        if WHOLES[word] == "gate_up_proj" and architecture.model_type == "gpt_oss":
            return range(position, rows, 2)
        if WHOLES[word] == "gate_up_proj":
            return range(position * rows // 2, (position + 1) * rows // 2)
        if WHOLES[word] == "qkv_proj":
            queries = architecture.size("num_attention_heads") * architecture.head_dim
            edges = (0, queries, (rows + queries) // 2, rows)
            return range(edges[position], edges[position + 1])
        keys, values = architecture.size("qk_nope_head_dim"), architecture.size("v_head_dim")
        edges = [head * (keys + values) + edge for edge in (0, keys, keys + values)]
        return range(edges[position], edges[position + 1])

    def _matrix(self, place: Place, role: str) -> StoredMatrix | None:
        """With a row for each output."""
        if stored := self._tensor(place, role):
            matrix = StoredMatrix(stored, stored.shape[0], stored.count // stored.shape[0])
            return matrix.T if role == "weight" and self.folder.architecture.stores_transposed(place.path) else matrix
        stored = self._tensor(place._replace(expert=None), role)
        axes = 3 if role == "weight" else 2
        if place.expert is None or not stored or len(stored.shape) != axes or place.expert >= stored.shape[0]:
            return None
        matrix = StoredMatrix(stored, stored.shape[1], stored.shape[2] if axes == 3 else 1, place.expert)
        return matrix.T if axes == 3 and self._have_inputs_first(dict(self._stacks_beside(place))) else matrix

    def _tensor(self, place: Place, role: str) -> Stored | None:
        module = self._modules.get(place)
        stored = module.tensors.get(role) if module else None
        return stored if stored and stored.dtype in FLOATS and stored.shape and stored.count else None

    def _stacks_beside(self, place: Place) -> Iterator[tuple[str, tuple[int, ...]]]:
        for word in ("gate_up_proj", "up_proj", "down_proj"):
            if stored := self._tensor(Place(sibling(place.path, word)), "weight"):
                yield word, stored.shape[1:]

    def _have_inputs_first(self, shapes: dict[str, tuple[int, ...] | None]) -> bool:
        """A layer's stacks are all stored one way round, which any that is not square shows."""
        hidden = self.folder.architecture.size("hidden_size")
        for word, shape in shapes.items():
            if shape and shape[0] != shape[-1] and hidden in shape:
                return (shape[0] == hidden) != (word == "down_proj")
        return False

    def _refuse_another_model(self) -> None:
        path = self.folder.path
        ours = self.checkpoint.folder
        if packed := next((module for module in self._modules.values() if module.is_quantized), None):
            name = self.folder.name_of(packed.name)
            raise UsageError(f"{path}: {name} is quantized; --original takes the model before quantization")
        if isinstance(self.folder, GgufModel) and not isinstance(ours, GgufModel):
            raise UsageError(f"{path}: a GGUF file can be the original only of another; give the safetensors model")
        if fact := _other_type(self.folder, ours):
            raise UsageError(f"{path}: the original has another architecture: {fact}")
        if prefix := _wrapper(self.folder, ours):
            fact = f"every tensor's name has {prefix} before the original's, the head's too"
            raise UsageError(f"{ours.path}: {fact}, so loaders do not find them")
        quantized = [module for module in ours.modules.values() if module.is_quantized]
        sampled = map(self.checkpoint.read, quantized[:: len(quantized) // _SAMPLED_MODULES + 1])
        weights = [parsed.weights[0] for parsed in sampled if parsed.weights]
        lost = [each for each in weights if not self.source(each) and self.why_no_source(each).id != "transposed-codes"]
        if 2 * len(lost) > len(weights):
            if lost[0].module in map(self.checkpoint.reader.loaded_name, self.folder.modules):
                advice = "save the original with save_original_format=False too"
                raise UsageError(f"{ours.path}: its tensors have the names that transformers 5 uses within; {advice}")
            name = ours.name_of(lost[0].module)
            fact = f"it has no {lost[0].shape[0]}x{lost[0].shape[1]} weight for {name}, nor for most others"
            cause = "the original has another architecture, or the checkpoint's config has the wrong bits or groups"
            raise UsageError(f"{path}: {cause}: {fact}")


def is_comparable(original: Folder, ours: Folder) -> bool:
    """False for a conversion to GGUF that is not known. It refuses what is plainly another model."""
    if not isinstance(ours, GgufModel) or isinstance(original, GgufModel):
        return True
    is_known = any(original.architecture.model_type in each.model_types for each in CONVERSIONS.values())
    if is_known and ours.conversion.model_types:
        return True
    widths = [folder.architecture.size("hidden_size") for folder in (original, ours)]
    if all(widths) and widths[0] != widths[1]:
        fact = f"it is {widths[0]:,} wide, and the checkpoint is {widths[1]:,}"
        raise UsageError(f"{original.path}: the original has another architecture: {fact}")
    return False


def _wrapper(original: Folder, ours: Folder) -> str | None:
    """Loaders add or strip the prefix of a model's trunk, which its head does not have. mlx-lm has its own."""
    head = next((name for name in original.modules if is_head(name) and "." not in name), None)
    wrapped = next((name for name in ours.modules if name.endswith(f".{head}")), None)
    if head is None or wrapped is None or ours.architecture.is_of_mlx:
        return None
    prefix = wrapped.removesuffix(head)
    return prefix if {prefix + name for name in original.modules} >= ours.modules.keys() else None


def _other_type(original: Folder, ours: Folder) -> str | None:
    theirs = original.architecture.model_type
    if not isinstance(ours, GgufModel):
        shorter, longer = sorted((theirs, ours.architecture.model_type), key=len)
        fact = f"its model_type is {theirs}, and the checkpoint's is {ours.architecture.model_type}"
        return None if longer.startswith(shorter) else fact
    if isinstance(original, GgufModel):
        theirs = original.architecture_name
    is_the_same = theirs == ours.architecture_name or theirs in ours.conversion.model_types
    return None if is_the_same else f"it is {theirs}, and the checkpoint is {ours.architecture_name}"


def _flattened(source: OriginalRows, shape: tuple[int, int]) -> OriginalRows:
    """A producer may take a tensor of more axes for one matrix, whose rows are its last axis."""
    stored = source.bands[0][0].stored
    if len(stored.shape) > 2 and stored.shape[-1] == shape[1] and stored.count == shape[0] * shape[1]:
        return OriginalRows(((StoredMatrix(stored, *shape), range(shape[0])),), source.dtype)
    return source
