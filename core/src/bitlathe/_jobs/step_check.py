"""Prove on real activations that the model which steps rewrite computes what the source does.

Rescalings are proved block by block, as they are made. A rewriting spans the whole model.
"""

from dataclasses import replace

import torch

from bitlathe import hooks
from bitlathe._data.batches import Batch, Encoder
from bitlathe._data.calibration_set import CalibrationSet
from bitlathe._engine.network import Network
from bitlathe._engine.world import Machine, World
from bitlathe._model.model import Model
from bitlathe._model.source import open_model
from bitlathe._plugins.discovery import Plugin
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import DataSource
from bitlathe.errors import RecipeError

_TOKENS = 128
# As a share of the logits' norm. Float32 arithmetic moves them far less.
_TOLERANCE = 0.01
# Rounding may tip a router's near tie for the other tokens.
_SHARE_OF_TOKENS = 0.9


def steps_to_prove(plugins: Plugins) -> list[Plugin]:
    """None, if one of them is meant to change the output."""
    steps = [each.selected[0] for each in plugins.steps_with(hooks.bitlathe_rewrite_parameter)]
    return [] if any(step.manifest.changes_output for step in steps) else steps


@torch.no_grad()
def require_same_output(
    model: Model, data: CalibrationSet, machine: Machine, plugins: Plugins
) -> None:
    adapters = Plugins(plugins.of_kind("adapter"))
    source = open_model(model.files, adapters, runnable=True)
    batches = [_sample(source, data, adapters)]
    machine = replace(machine, world=World(machine.world.device), cpu_bfloat16=False, exact=True)
    with Network(source, batches, machine) as network:
        (expected,) = network.forward()
    with model.unrounded(), Network(model, batches, machine) as network:
        (found,) = network.forward(model.read_unit)

    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    if (errors <= _TOLERANCE).float().mean() < _SHARE_OF_TOKENS:
        steps = " and the ".join(map(str, steps_to_prove(plugins)))
        raise RecipeError(
            f"Before any rounding, the {steps} would move this model's outputs by "
            f"{errors.mean():.0%}, as when it clamps its activations: leave that out, or turn off "
            "a part of it. If that is meant, pass --force, or set `changes_output` in its manifest."
        )


def _sample(source: Model, data: CalibrationSet, adapters: Plugins) -> Batch:
    length = min(_TOKENS, source.longest_sequence)
    if source.files.has_tokenizer() and (not source.layout.task or source.layout.task.reads_text):
        return next(Encoder(source, adapters).sequences(DataSource(), length))
    if data.sequences:
        return data.sequences[0]
    generator = torch.Generator().manual_seed(0)
    return {
        "input_ids": torch.randint(source.text_config.vocab_size, (1, length), generator=generator)
    }
