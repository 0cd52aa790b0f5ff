"""Modules that take the place of transformers' own, and read their weights only while they need them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from gguftool.arch import roles
from gguftool.calibrate.device import float_product
from gguftool.calibrate.matrices import Composition, Matrix, Multiply, Order
from gguftool.core import DATA, Model, Tensor
from gguftool.formats.plain import Half, Plain
from gguftool.tensors import views


class Reader:
    """A model's weights, and the function that its modules multiply with."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self.multiply: Multiply = self.plain_product
        self.shared_products: dict[Matrix, tuple[torch.Tensor, torch.Tensor]] = {}
        """The latest inputs and outputs of the matrices that several modules each take some rows of."""

    def stored(self, tensor: Tensor, rows: tuple[int, int] | None = None) -> torch.Tensor:
        """In the narrowest of torch's types that holds the numbers."""
        codec, parts = tensor.codec, tensor.read(*rows or (0, tensor.rows))
        # Left to torch, 16-bit floats go to a GPU at half the size, and need no kernel compiled.
        if isinstance(codec, Half):
            array, number = parts[DATA], codec.number
        elif isinstance(codec, Plain) and codec.kind == "integer":
            array, number = codec.numbers(parts).astype(np.int64), "int64"
        else:
            array, number = codec.decode(parts), "float32"
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).view(getattr(torch, number)).to(self.device)

    def read(self, tensor: Tensor, rows: tuple[int, int] | None = None) -> torch.Tensor:
        values = self.stored(tensor, rows)
        return values.float() if values.is_floating_point() else values

    def weights(self, matrix: Matrix) -> torch.Tensor:
        tensor = self.model.tensors[matrix.name]
        return self.read(tensor, matrix.rows(tensor))

    def plain_product(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        weights = self.weights(matrix)
        return inputs @ weights.T if inputs.requires_grad else float_product(inputs, weights)

    def zero_product(self, matrix: Matrix, inputs: torch.Tensor) -> torch.Tensor:
        """For a run that is only to show shapes. It reads nothing."""
        return inputs.new_zeros(len(inputs), self.height(matrix))

    def height(self, matrix: Matrix) -> int:
        return len(range(*matrix.rows(self.model.tensors[matrix.name])))

    def rows_for(self, ids: torch.Tensor, table: Tensor) -> torch.Tensor:
        """The rows of the distinct ids, in ascending order."""
        return self.read(views.take(table, ids.unique().cpu().numpy()))


class Projection(nn.Module):
    """For a linear layer. `values` is its weight as transformers would hold it."""

    def __init__(self, reader: Reader, composition: Composition, values: Tensor, groups: int = 1) -> None:
        super().__init__()
        self.reader, self.values, self.groups = reader, values, groups
        self.matrices = {matrix: self._indices(columns) for matrix, columns in composition.matrices.items()}
        self.others = None if composition.other_rows is None else views.take(values, composition.other_rows)
        self.order = self._indices(composition.order)
        self.takes_part = composition.order is not None and len(composition.order) < sum(
            map(reader.height, self.matrices)
        )
        self.bias: torch.Tensor | None = None

    def _indices(self, order: Order | None) -> torch.Tensor | None:
        return None if order is None else torch.from_numpy(order).to(self.reader.device)

    @property
    def weight(self) -> torch.Tensor:
        """For the few models that use a linear layer's weight without calling the layer."""
        return self.reader.read(self.values)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        flat = inputs.flatten(0, -2)
        parts = [self._product(matrix, inputs, flat) for matrix in self.matrices]
        if self.others:
            parts.append(flat @ self.reader.read(self.others).T)
        outputs = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        outputs = outputs if self.order is None else outputs.index_select(1, self.order)
        if self.groups > 1:
            # Each group of rows has inputs of its own. All rows were multiplied with all of them.
            outputs = outputs.reshape(-1, self.groups, self.groups, outputs.shape[1] // self.groups)
            outputs = outputs.diagonal(0, 1, 2).transpose(1, 2)
        return (outputs if self.bias is None else outputs + self.bias).reshape(*inputs.shape[:-1], -1)

    def _product(self, matrix: Matrix, inputs: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
        seen, outputs = self.reader.shared_products.get(matrix, (None, flat))
        if seen is not inputs:
            columns = self.matrices[matrix]
            outputs = self.reader.multiply(matrix, flat if columns is None else flat.index_select(1, columns))
            if self.takes_part:
                self.reader.shared_products[matrix] = inputs, outputs
        return outputs


def look_up_lazily(table: nn.Embedding, rows_for: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> None:
    """Give the table only the rows of each call's distinct ids. It keeps its class, which may scale them."""

    def before(_: nn.Module, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        table.weight = rows_for(arguments[0])
        return (arguments[0].unique(return_inverse=True)[1],)

    del table.weight
    table.weight, table.padding_idx = torch.empty(0, device=device), None
    table.register_forward_pre_hook(before)


class Experts(nn.Module):
    """One expert at a time, with the activation of transformers' own module, which would hold them all."""

    def __init__(self, reader: Reader, layer: int, own: Any) -> None:
        super().__init__()
        self.reader, self.layer = reader, layer
        self.stems = [stem for stem in ("gate_up", "gate", "up") if self._name(stem) in reader.model.tensors]
        # Whether the activation takes the gate's outputs and then up's, or one of each in turn.
        self.axis = 1 if getattr(own, "is_concatenated", True) else 2
        self.activation = own.act_fn if self.stems == ["up"] else getattr(own, "_apply_gate", None)
        if self.activation is None:
            self.activation = lambda both: own.act_fn(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]

    def forward(
        self, inputs: torch.Tensor, chosen: torch.Tensor, shares: torch.Tensor, *, scales_inputs: bool = False
    ) -> torch.Tensor:
        outputs = torch.zeros_like(inputs)
        for expert in chosen.unique().tolist():
            tokens, slots = torch.where(chosen == expert)
            share = shares[tokens, slots, None]
            result = self._run(expert, inputs[tokens] * share if scales_inputs else inputs[tokens])
            outputs.index_add_(0, tokens, result if scales_inputs else result * share)
        return outputs

    def _run(self, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        widened = torch.stack([self._project(stem, expert, inputs) for stem in self.stems], self.axis)
        assert self.activation
        return self._project("down", expert, self.activation(widened.flatten(1)))

    def _name(self, stem: str, kind: str = "weight") -> str:
        return roles.in_layer(self.layer, f"ffn_{stem}_exps.{kind}")

    def _project(self, stem: str, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        outputs = self.reader.multiply(Matrix(self._name(stem), expert), inputs)
        bias = self.reader.model.tensors.get(self._name(stem, "bias"))
        return outputs if bias is None else outputs + self.reader.read(bias, (expert, expert + 1))
