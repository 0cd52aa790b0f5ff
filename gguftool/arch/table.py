"""What a family's table is made of: its text model, its towers, and the wrapper around them. It serves both ways."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from gguftool.arch.rope import Rope
from gguftool.arch.rows import Row, Rows, module, under
from gguftool.arch.settings import MTP_LAYERS, Config, Settings
from gguftool.arch.tokenizer.vocabulary import Vocabulary
from gguftool.arch.transforms import SAME, View
from gguftool.core import Model, Tensor


@dataclass(frozen=True, kw_only=True)
class Mtp:
    """Layers for multi-token prediction, which follow the last block in a GGUF. The weights say how many there are."""

    count_key: str = "num_nextn_predict_layers"
    prefix: Callable[[Config, int], str] = lambda config, n: f"model.layers.{config['num_hidden_layers'] + n}."
    """What the names of the nth one's tensors start with in a checkpoint."""
    shared_prefixes: tuple[str, ...] = ()
    """The same for tensors of theirs that belong to no one layer."""
    rows: Callable[[Config, int], Rows] | None = None
    """The nth one's rows: full names in the checkpoint, and names within its block in the GGUF. None leaves it out."""
    refused: bool = False
    """Whether llama.cpp refuses a GGUF that has them."""
    own: tuple[str, ...] = ()
    """GGUF tensors from outside the layers of which they have their own. With any, they go into mtp-NAME.gguf."""


@dataclass(frozen=True, kw_only=True)
class Architecture(Settings):
    model_type: str
    class_name: str
    gguf: str
    aliases: tuple[str, ...] = ()
    """Other values of model_type that mean the same."""
    selects: Callable[[Model, Config], bool] | None = None
    """Whether a checkpoint of that model_type is this one, where several share it. It may have no tensors yet."""
    claims: Callable[[Model], bool] | None = None
    """Whether a GGUF of that architecture's name is this one, where several share the name."""
    priority: int = 0
    """Of several that fit, one with a condition goes before one without, and then the highest priority."""

    rope: Rope | None = field(default_factory=Rope)
    tokenizer_kind: str | None = None
    """llama.cpp's tokenizer model, if the tokenizer's files do not tell it."""
    needs_tokenizer: bool = True
    """False for a text encoder, whose caller may bring the tokenizer."""
    prepare: Callable[[Model, Config, Vocabulary], Config] = lambda model, config, vocabulary: {}
    """More settings, from a checkpoint's side files or its vocabulary, which it may also change."""

    outside_layers: Callable[[Config], Rows]
    layer: Callable[[Config, int], Rows]
    layer_prefix: str = "model.layers.{}."
    block_prefix: str = "blk.{}."
    """The same in the GGUF."""
    mtp: Mtp | None = None
    embedding: str = "model.embed_tokens"
    embedding_view: Callable[[Config], View] = lambda config: SAME
    head: str | None = "lm_head"
    output: Literal["optional", "required", "refused"] = "optional"
    """What llama.cpp's loader makes of output.weight. Where that is optional, the embedding stands in for it."""
    modules: tuple[str, ...] = ()
    """The kinds of sentence-transformers module that the table converts, besides pooling and normalizing."""

    renames: Mapping[str, str] = field(default_factory=lambda: {r"^(?=embed_tokens|layers\.|norm\.)": "model."})
    """Patterns in a checkpoint's names, and their replacements."""
    buffers: str = r".*\.rotary_emb\.inv_freq"
    """The names of tensors that take no part in what llama.cpp computes."""
    tidy: Callable[[Model, Config], Model] = lambda model, config: model
    """Brings the other ways in which such a checkpoint is saved to the table's."""
    tidy_gguf: Callable[[Model, Config], Model] = lambda model, config: model
    """The same for the ways in which other converters write such a GGUF."""
    fuse: Callable[[Model, Config], Model] = lambda checkpoint, config: checkpoint
    """On the way back, joins experts that transformers loads only fused. Packed layouts keep them one by one."""
    finish: Callable[[Model, Model], Model] = lambda checkpoint, gguf: checkpoint
    """The last step of the way back, for more side files or for tensors that transformers wants otherwise."""

    standalone: bool = True
    """Whether transformers has a class for the text model alone. If not, it is always exported in its wrapper."""
    packs: bool = True
    """Whether its tensors are named after transformers' modules, as a packed checkpoint's config needs."""
    swaps_expert_factors: bool = False
    """Whether peft takes its stacked experts' inputs for their outputs, so that B·A is inputs by outputs."""
    has_loaded_names: bool = True
    """Whether transformers holds its modules under the names in the table, by which a PEFT folder must target them."""
    refusals: Callable[[Model], Iterable[tuple[str | None, str]]] = lambda model: ()
    """Why llama.cpp would not load a GGUF of this architecture: the tensor, if it is one, and the cause."""
    cannot_run: str | None = None
    """Why it cannot be run on text alone, for calibration, `imatrix` and `eval`."""

    def key_for(self, gguf: str) -> str:
        """The config's name for a setting."""
        return next(key.config for key in self.keys if key.gguf == gguf)

    def rows(self, config: Config, tied: bool) -> Iterator[Row]:
        shape = config["vocab_size"], config[self.key_for("embedding_length")]
        layers, view = config[self.key_for("block_count")], self.embedding_view(config)
        yield from module(self.embedding, "token_embd", *shape, view=view)
        for index in range(layers):
            yield from under(
                self.layer_prefix.format(index), self.block_prefix.format(index), self.layer(config, index)
            )
        for index in range(config.get(MTP_LAYERS, 0)):
            assert self.mtp and self.mtp.rows
            yield from under("", f"blk.{layers + index}.", self.mtp.rows(config, index))
        yield from self.outside_layers(config)
        if self.head and not tied:
            yield from module(self.head, "output", *shape, view=view)


@dataclass(frozen=True, kw_only=True)
class Tower(Settings):
    """A vision or audio encoder with its projection into the text model. It goes into the mmproj file.

    Its config is the wrapper's `vision_config` or `audio_config`. Three prefixes reach beyond that: "text.hidden_size"
    is the text model's setting, "wrapper.NAME" one at the top of config.json, and "processor.NAME" one of the image
    processor or feature extractor. The last two also go back there. Metadata keys are given without "clip.vision." or
    "clip.audio.", unless they start with "clip.".
    """

    modality: Literal["vision", "audio"] = "vision"
    projector_type: str
    tensors: str
    """A pattern that the start of its tensors' names matches, and no others'."""
    rows: Callable[[Config], Rows]
    renames: Mapping[str, str] = field(default_factory=dict)
    buffers: str = r".*\.(inv_freq|position_ids)"
    tidy: Callable[[dict[str, Tensor], Config], Mapping[str, Tensor]] = lambda tensors, config: tensors
    """Brings the other ways in which its tensors are saved to the table's."""
    token_ids: Mapping[str, str] = field(default_factory=dict)
    """Config keys under which its derived rows find a token's id, with that token. The way back has none of them."""
    section: str | None = None
    """Its key in config.json, if that is not the usual one."""
    processor: Callable[[Config], Config] = lambda config: {}
    """The image processor's or feature extractor's settings, for an mmproj that does not record them."""

    @property
    def config_key(self) -> str:
        return self.section or f"{self.modality}_config"


@dataclass(frozen=True, kw_only=True)
class Wrapper:
    """A multimodal checkpoint: a text model and towers, under one config."""

    model_type: str
    class_name: str
    texts: tuple[Architecture, ...]
    """The text models that it may hold. The first is meant where text_config names no model_type."""
    towers: tuple[Tower, ...]
    aliases: tuple[str, ...] = ()
    """Other values of model_type that mean the same."""
    flat: bool = False
    """Whether config.json has the text model's settings at its top, and no text_config."""
    selects: Callable[[Config], bool] = lambda config: True
    """Whether a config.json of that model_type is this one's."""
    claims: Callable[[Model], bool] = lambda projector: True
    """Whether an mmproj with its towers' projector types is this one's, where several wrappers have those."""
    text_defaults: Config = field(default_factory=dict)
    """What transformers takes for the sizes that text_config leaves out, beyond the text model's own `defaults`."""
    text_prefixes: Mapping[str, str] = field(default_factory=lambda: {"model.": "model.language_model."})
    """On the way back: what the text model's names start with, and what they start with inside the wrapper."""
    loaded_prefixes: Mapping[str, str] = field(default_factory=lambda: {"model.": "model.language_model."})
    """The same once transformers has loaded it, which is how peft names its modules."""
    token_ids: Mapping[str, str] = field(default_factory=dict)
    """Keys of config.json that hold a token's id, with that token."""
    more_config: Callable[[Config], Config] = lambda config: {}
    """More for the top of an exported config.json, from the rest of it."""
    processor: Callable[[Config], Config] = lambda config: {}
    """The rest of processor_config.json, `processor_class` above all, for an mmproj that does not record it."""
    tokenizer_settings: Config = field(default_factory=dict)
    """What its processor needs in tokenizer_config.json."""
