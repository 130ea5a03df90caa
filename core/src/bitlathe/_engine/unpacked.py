"""The finished model, unpacked once into a process's own folder, for walks that read it often."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe._model.folding import fold, round_folded
from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockResult, Tuned
from bitlathe.contracts import QuantizedWeight, Scheme, Slot


class UnpackedModel:
    def __init__(
        self,
        model: Model,
        schemes: Mapping[str, Scheme],
        results: Mapping[str, BlockResult],
        folder: Path,
    ) -> None:
        self._model, self._layout, self._schemes, self._folder = (
            model,
            model.layout,
            schemes,
            folder,
        )
        self.ranges: dict[str, Tensor] = {}
        folder.mkdir(parents=True, exist_ok=True)
        for block in self._layout.blocks:
            self._add_block(results[block])
        for unit in (None, self._layout.head):
            self._add_table(unit, results)

    def tuned(self, block: str) -> Tuned:
        return Tuned.from_plain(self._load(f"{block}-tuned"))

    def put(self, block: str, tuned: Tuned) -> None:
        self._save(f"{block}-tuned", tuned.plain())

    def weights(self, block: str, tuned: Tuned) -> dict[str, QuantizedWeight]:
        return {
            name: QuantizedWeight(codes, tuned.grids[name], self._schemes[name], group_index)
            for name, (codes, group_index) in self._load(f"{block}-codes").items()
        }

    def outside(self, unit: str | None) -> dict[str, Tensor]:
        """The parameters of the head, or for None of all that is in no block."""
        return self._load(f"{unit}-floats")

    def parameters(self, block: str, tuned: Tuned, device: torch.device) -> dict[str, Tensor]:
        parameters = self._load(f"{block}-floats")
        parameters |= {name: tuned.vectors[name] for name in self._model.vectors(block)}
        parameters = {name: tensor.to(device) for name, tensor in parameters.items()}
        for name, weight in self.weights(block, tuned).items():
            slot, values = self._layout.layers[name].weight, weight.to(device).dequantize()
            if slot == Slot(slot.parameter):
                parameters[slot.parameter] = values
                continue
            if slot.parameter not in parameters:
                shape = self._model.conversion.state[slot.parameter].shape
                parameters[slot.parameter] = torch.empty(shape, device=device)
            slot.view(parameters[slot.parameter]).copy_(values)
        return parameters

    def _add_block(self, result: BlockResult) -> None:
        block, model = result.name, self._model
        parameters = model.read_unit(block)
        fold(parameters, self._layout, result.rescalings)
        round_folded(parameters, model, result.rescalings)
        packed: Counter[str] = Counter()
        for name, weight in result.weights.items():
            packed[self._layout.layers[name].weight.parameter] += weight.codes.numel()
        floats = {name: own for name, own in parameters.items() if packed[name] < own.numel()}
        self._save(f"{block}-floats", floats)
        codes = {name: (own.codes, own.group_index) for name, own in result.weights.items()}
        self._save(f"{block}-codes", codes)

        vectors = {name: vector.float() for name, vector in result.floats.items()}
        if block == self._layout.blocks[-1]:
            vectors |= model.read(model.outer_vectors())
        self.put(block, Tuned({name: own.grid for name, own in result.weights.items()}, vectors))
        self.ranges |= result.ranges

    def _add_table(self, unit: str | None, results: Mapping[str, BlockResult]) -> None:
        parameters, embeddings = self._model.read_unit(unit), self._layout.embeddings
        table = embeddings.name if embeddings and (unit is None or self._layout.is_tied) else unit
        if table and table in results:
            result = results[table]
            self.ranges |= result.ranges
            parameters |= {n: own.float() for n, own in result.floats.items() if n in parameters}
            if weight := result.weights.get(table):
                parameters[f"{unit or table}.weight"] = weight.dequantize()
        self._save(f"{unit}-floats", parameters)

    def _save(self, name: str, value: Any) -> None:
        path = self._folder / f"{name}.pt"
        path.unlink(missing_ok=True)  # tensors may still be mapped from the old file
        torch.save(value, path)

    def _load(self, name: str) -> Any:
        return torch.load(self._folder / f"{name}.pt", weights_only=True, mmap=True)
