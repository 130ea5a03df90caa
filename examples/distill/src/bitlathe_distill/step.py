from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from bitlathe.contracts import Grid, Network
from bitlathe.hooks import hookimpl
from bitlathe_distill import DistillOptions

Grids = Mapping[str, Grid]
Loss = Callable[[int, Tensor], Tensor]


class DistillStep:
    def __init__(self, options: DistillOptions) -> None:
        self.options = options

    @hookimpl
    def bitlathe_tune_model(self, network: Network, grids: Grids) -> Grids:
        # Every batch's logits together can outgrow memory, so they wait on disk.
        with TemporaryDirectory() as name:
            folder = Path(name)
            for batch, logits in enumerate(network.forward()):
                torch.save(logits.log_softmax(-1), folder / f"{batch}.pt")
            return self.tune(network, grids, partial(divergence, folder))

    def tune(self, network: Network, start: Grids, loss: Loss) -> Grids:
        # Moves stay unrounded, so that small ones add up to a step of a coarse scale.
        moves = {name: torch.zeros(2, *grid.scales.shape) for name, grid in start.items()}
        optimizer = torch.optim.Adam(moves.values(), lr=self.options.lr)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, self.options.passes)
        best = grids = start
        lowest = measure(network, start, loss)
        for _ in range(self.options.passes):
            gradients = move_gradients(network, grids, loss)
            # Rows and layers that share a scale must move together.
            for_scales = network.share({name: both[0] for name, both in gradients.items()})
            for_offsets = network.share({name: both[1] for name, both in gradients.items()})
            for name in gradients:
                moves[name].grad = torch.stack([for_scales[name], for_offsets[name]])
            optimizer.step()
            schedule.step()
            grids = {name: storable(network, name, start[name], moves[name]) for name in start}
            score = measure(network, grids, loss)
            # The start competes too, so the result is never worse. A NaN never wins.
            if score < lowest:
                best = grids
                lowest = score
        if best is start:
            network.note("distill found no better scales, and kept the algorithm's.")
        return best


def divergence(folder: Path, batch: int, logits: Tensor) -> Tensor:
    source = torch.load(folder / f"{batch}.pt", map_location=logits.device)
    # A sum, unlike a mean, does not depend on how processes split the batch.
    return (source.exp() * (source - logits.log_softmax(-1))).sum()


def measure(network: Network, grids: Grids, loss: Loss) -> float:
    own = sum(loss(batch, logits).item() for batch, logits in enumerate(network.forward(grids)))
    # Every process must keep the same grids, so they judge by the total.
    return network.total(own)


def moved(grid: Grid, move: Tensor) -> Grid:
    """Both moves are relative to the scale, so one learning rate suits every layer."""
    scales = grid.scales * move[0].exp()
    if grid.offsets is None:
        return replace(grid, scales=scales)
    offsets = grid.offsets + move[1] * grid.scales.abs()
    return replace(grid, scales=scales, offsets=offsets)


def storable(network: Network, name: str, grid: Grid, move: Tensor) -> Grid:
    scheme = network.quantized(name).scheme
    return network.limits.fit(moved(grid, move), scheme)


def move_gradients(network: Network, grids: Grids, loss: Loss) -> dict[str, Tensor]:
    """The gradient in a further move from `grids`. Layers in no decoder block get none."""
    result = {}
    for _, gradients in network.backward(loss, grids):
        totals: dict[str, Tensor] = {}
        for batch in range(network.batch_count):
            for name, gradient in gradients(batch).items():
                totals[name] = totals.get(name, 0) + gradient
        for name, total in totals.items():
            result[name] = move_gradient(network, name, grids[name], total.cpu())
    return result


@torch.enable_grad()  # The hook is called with gradients off.
def move_gradient(network: Network, name: str, grid: Grid, weight_gradient: Tensor) -> Tensor:
    quantized = network.quantized(name)
    move = torch.zeros(2, *grid.scales.shape, requires_grad=True)
    # dequantize knows every number type and column order, so autograd serves them all.
    weight = replace(quantized, grid=moved(grid, move)).dequantize()
    (gradient,) = torch.autograd.grad(weight, move, weight_gradient)
    return gradient
