"""A GGUF model in transformers' own code, run on one batch and one layer at a time.

No matrix stays in memory. Each product with one goes through a function that the caller gives, in GGUF's names and
order of rows and columns, which reads the weights and may measure, replace or quantize them on the way.

A layer is run by calling the whole model on the batch's tokens. The layers before it return what the batch's `State`
holds without computing, and the call is cut short after it. So each layer gets the arguments that it always gets.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch

from gguftool.arch.roles import EMBEDDING
from gguftool.arch.tokenizer.vocabulary import TokenType
from gguftool.calibrate.assembly import assemble
from gguftool.calibrate.matrices import Matrix, Multiply
from gguftool.calibrate.modules import Reader, look_up_lazily
from gguftool.calibrate.states import State
from gguftool.core import Model, Tensor
from gguftool.core.executor import Progress

__all__ = ["Matrix", "Multiply", "Network", "layer_counter"]

# Each lot of tokens takes a pass over the weights. A CPU gains more than that costs by keeping the activations in its
# cache (12% on SmolLM2). A GPU would wait for the weights, and an expert meets only a few of the tokens.
_SMALL_BATCH, _LARGE_BATCH = 2048, 8192
# An embedder's stand-in logits have this root mean square. It keeps their softmax so flat that the KL divergence is
# close to a squared distance.
_EMBEDDER_SPREAD = 0.25
# Hardly anyone uses what a model predicts from one token. In SmolLM2's last layers, that is 30 times as sensitive as
# all its other predictions together.
_FIRST_PREDICTION = 0.01
_RESULT = "result"


@dataclass
class _Pass:
    """One call of the model, in which only `layers` compute."""

    tokens: torch.Tensor
    layers: range
    multiply: Multiply
    given: State | None = None
    """The input of the first of them. None takes it from the embedding."""
    rows: torch.Tensor | None = None
    after_each: Callable[[], None] = lambda: None
    stops: bool = True
    shared: dict[str, MutableMapping[Any, Any]] = field(default_factory=dict)
    """The arguments in which layers leave keys and values for later ones."""


class _Stop(Exception):
    """Ends a call of the model, with the `State` that it has reached."""


class Network(Reader):
    def __init__(self, model: Model, device: torch.device) -> None:
        super().__init__(model, device)
        assembly = assemble(self)
        self.files, self.head, self.depth = assembly.files, assembly.head, len(assembly.layers)
        self.context: int = model.get("{arch}.context_length") or assembly.whole.config.max_position_embeddings
        self._whole, self._body = assembly.whole, assembly.whole.get_submodule(assembly.body_path)
        self._trunk = assembly.whole.get_submodule(assembly.body_path.partition(".")[0])
        self.config = self._body.config
        look_up_lazily(self._body.get_input_embeddings(), self._token_rows, device)
        for index, layer in enumerate(assembly.layers):
            layer.forward = partial(self._step, index, layer.forward)

        # One token shows which axis the chunks are on, and whether layers get more of the embedding than their input.
        self._chunk_axis, self._projects_embedding = 0, False
        self._chunk_axis = self.embed(torch.zeros(1, 1, dtype=torch.long), multiply=self._probe).hidden.shape.index(1)

    def _probe(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        self._projects_embedding = True
        return self.zero_product(matrix, inputs)

    def vocabulary(self) -> tuple[int, list[str]]:
        """The number of logits, and the tokens without the padding that converters name as they please."""
        tokens, types = (self.model.get(f"tokenizer.ggml.{key}", []) for key in ("tokens", "token_type"))
        ordinary = [token for token, kind in zip(tokens, types, strict=False) if kind == TokenType.NORMAL]
        return self.model.tensors[self.head.name if self.head else EMBEDDING].rows, ordinary

    def batches(self, tokens: torch.Tensor) -> Sequence[torch.Tensor]:
        """Chunks of tokens in lots that bound the memory for activations."""
        most = _SMALL_BATCH if self.device.type == "cpu" and not self.model.get("{arch}.expert_count") else _LARGE_BATCH
        return torch.split(tokens, max(1, most // tokens.shape[1]))

    def token_weights(self, tokens: torch.Tensor) -> torch.Tensor:
        """How much the divergence at each row of `head_inputs` counts."""
        weights = torch.ones(tokens.shape, device=self.device)
        weights[:, 0] = _FIRST_PREDICTION if self.head else 1
        return weights.flatten()

    def embedding_rows(self, tokens: torch.Tensor, embedding: Tensor | None = None) -> torch.Tensor:
        """The rows of the distinct tokens, in ascending order."""
        return self.rows_for(tokens, embedding or self.model.tensors[EMBEDDING])

    def embed(self, tokens: torch.Tensor, rows: torch.Tensor | None = None, multiply: Multiply | None = None) -> State:
        """The first layer's input for (chunks, length) tokens. `rows` stand in for their `embedding_rows`."""
        return self._until_stopped(_Pass(tokens, range(0), multiply or self.plain_product, rows=rows))

    def run_layer(self, index: int, state: State, multiply: Multiply) -> State:
        return self._until_stopped(_Pass(state.tokens, range(index, index + 1), multiply, state))

    def run_layers(self, tokens: torch.Tensor, multiply: Multiply, after_each: Callable[[], None]) -> State:
        return self._until_stopped(_Pass(tokens, range(self.depth), multiply, after_each=after_each))

    def backward(
        self, index: int, state: State, multiply: Multiply, gradients: Mapping[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """From the gradients at a layer's output to those at its input, `state`. They are named as its `tensors`."""
        state = state.map(lambda tensor: tensor.detach().requires_grad_())
        with torch.enable_grad():
            results = self.run_layer(index, state, multiply).tensors()
        given = {name: tensor for name, tensor in state.tensors().items() if tensor.requires_grad}
        outputs, at_outputs = zip(
            *((results[n], g) for n, g in gradients.items() if results[n].requires_grad), strict=True
        )
        found = torch.autograd.grad(outputs, list(given.values()), at_outputs, allow_unused=True)
        return {name: gradient for name, gradient in zip(given, found, strict=True) if gradient is not None}

    def head_inputs(self, state: State, multiply: Multiply | None = None) -> torch.Tensor:
        """The last layer's output, normalized: (tokens, columns)."""
        run = _Pass(state.tokens, range(self.depth, self.depth), multiply or self.plain_product, state, stops=False)
        return self._call(run).flatten(0, 1)

    def logits(self, inputs: torch.Tensor, multiply: Multiply) -> torch.Tensor:
        """From rows of `head_inputs`. An embedder has no logits, so its outputs stand in for them."""
        if not self.head:
            return torch.rms_norm(inputs, inputs.shape[1:]) * _EMBEDDER_SPREAD
        # The model may scale or cap what its head gives.
        self.multiply, self._trunk.forward = multiply, lambda *_, **__: _Hidden(inputs[None])
        try:
            logits: torch.Tensor = self._whole(input_ids=inputs.new_zeros(1, len(inputs), dtype=torch.long)).logits[0]
        finally:
            del self._trunk.forward
        return logits

    def continued(self, tokens: torch.Tensor, cache: Any, multiply: Multiply) -> torch.Tensor:
        """The `head_inputs` of each chunk's last token, for tokens that follow those in transformers' `cache`."""
        return self._call(_Pass(tokens, range(self.depth), multiply, stops=False), cache=cache, use_cache=True)[:, -1]

    def _until_stopped(self, run: _Pass) -> State:
        try:
            self._call(run)
        except _Stop as stop:
            state: State = stop.args[0]
            return state
        raise AssertionError("the model did not call its layers")

    def _call(self, run: _Pass, **keywords: Any) -> torch.Tensor:
        # What comes before the layers is shown to `multiply` once, and not again with every layer.
        self._pass, self.multiply = run, self.plain_product if run.given else run.multiply
        try:
            hidden: torch.Tensor = self._body(input_ids=run.tokens.to(self.device), **keywords).last_hidden_state
        finally:
            self.multiply = self.plain_product
            self.shared_products.clear()
            del self._pass
        return hidden

    def _token_rows(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._pass.given and not self._projects_embedding:
            width = self.model.tensors[EMBEDDING].width
            return torch.zeros(1, width, device=self.device).expand(tokens.numel(), width)
        return self.embedding_rows(tokens) if self._pass.rows is None else self._pass.rows

    def _step(self, index: int, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Takes the place of each layer's `forward`."""
        run = self._pass
        hidden, *others = arguments or [keywords.pop("hidden_states")]
        if index == 0:
            self.multiply = run.multiply
            run.shared = {key: each for key, each in keywords.items() if isinstance(each, MutableMapping) and not each}
            if run.given:
                _restore_shared(run.given, run.shared)
            elif not run.layers:
                raise _Stop(self._state(hidden))
        if run.given and index <= run.layers.start:
            hidden = run.given.hidden.movedim(0, self._chunk_axis)
            if index < run.layers.start:
                return _result_of(hidden, run.given)
        result = forward(hidden, *others, **keywords)
        self.shared_products.clear()
        run.after_each()
        if run.stops and index == run.layers[-1]:
            raise _Stop(self._state(result))
        return result

    def _state(self, result: Any) -> State:
        """A layer's result is the hidden states, or a tuple that starts with them."""
        run, is_tuple = self._pass, isinstance(result, tuple)
        # The hidden states' own place stays empty, and shows that there is a tuple.
        places = enumerate([None, *result[1:]] if is_tuple else [])
        carried: dict[tuple[Any, ...], torch.Tensor | None] = {(_RESULT, place): each for place, each in places}
        for argument, entries in run.shared.items():
            carried |= {(argument, key, place): each for key in entries for place, each in enumerate(entries[key])}
        chunks, nothing = len(run.tokens), torch.empty(1, 0, dtype=torch.long, device=self.device)
        tensors = {json.dumps(path): nothing if each is None else each for path, each in carried.items()}
        hidden = (result[0] if is_tuple else result).movedim(self._chunk_axis, 0)
        return State(run.tokens, hidden, {name: t.expand(chunks, *t.shape[1:]) for name, t in tensors.items()})


def _result_of(hidden: torch.Tensor, state: State) -> Any:
    """What the layer that gave this state returned."""
    paths = {tuple(json.loads(name)): tensor if tensor.numel() else None for name, tensor in state.carried.items()}
    places = [paths[path] for path in sorted(path for path in paths if path[0] == _RESULT)]
    return (hidden, *places[1:]) if places else hidden


def _restore_shared(state: State, shared: Mapping[str, MutableMapping[Any, Any]]) -> None:
    for name in sorted(state.carried):
        argument, key, *_ = json.loads(name)
        if argument != _RESULT:
            shared[argument][key] = (*shared[argument].get(key, ()), state.carried[name])


class _Hidden(tuple[torch.Tensor]):
    """Stands in for the output of a model's body. Its other fields are None."""

    def __new__(cls, hidden: torch.Tensor) -> _Hidden:
        return super().__new__(cls, [hidden])

    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def layer_counter(progress: Progress | None, passes: Sequence[Network]) -> Callable[[], None]:
    """A function to call after each layer of these passes. It reports the share of their weights that is done."""
    layers, done = sum(network.depth for network in passes), count(1)
    weights = sum(tensor.size for network in passes for tensor in network.model.tensors.values())
    return (lambda: progress(next(done) * weights // layers, weights)) if progress else lambda: None
