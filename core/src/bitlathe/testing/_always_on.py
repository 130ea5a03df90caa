"""Checks for the plugins that take part in every run: adapters and listeners."""

import json
from pathlib import Path

import torch

from bitlathe._model.skeleton import quiet_transformers
from bitlathe._recipe.record import RECORD_FILE
from bitlathe.testing._bench import (
    Bench,
    contents,
    logits_block_by_block,
    opened,
    require,
    token_rows,
)


def _models(bench: Bench) -> list[str | Path]:
    return [bench.model(), bench.model("mixtral"), *filter(None, [bench.own_model])]


def _its_layers_are_parts_of_the_parameters(bench: Bench) -> None:
    for model, _ in map(opened, _models(bench)):
        for name, spec in model.layout.layers.items():
            whole = model.conversion.state.get(spec.weight.parameter)
            require(
                whole is not None, f"{name} is in {spec.weight.parameter}, which does not exist"
            )
            part = spec.weight.view(whole := torch.empty(whole.shape))  # type: ignore[union-attr]
            require(part.shape == spec.shape, f"{name} has shape {part.shape}, not {spec.shape}")
            shared = part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
            require(shared, f"the slot of {name} copies, so it cannot be written")


def _the_model_still_computes_the_same(bench: Bench) -> None:
    batch = {"input_ids": token_rows(0)[:1]}
    for model, _ in map(opened, _models(bench)):
        with quiet_transformers():
            plain = type(model.skeleton).from_pretrained(model.files.folder, dtype=torch.float32)
        (logits,) = logits_block_by_block(model, [batch], bench.folder)
        expected = plain(**batch).logits
        require(bool(logits.dist(expected) < 1e-3 * expected.norm()), "the logits have changed")


def _whole_runs_succeed(bench: Bench) -> None:
    for model in _models(bench):
        bench.quantize(model)


def _it_adds_only_the_files_that_it_declares(bench: Bench) -> None:
    model, everyone = bench.model(), [p.name for p in bench.catalog.of_kind("listener")]
    heard, unheard = (
        contents(bench.quantize(model)),
        contents(bench.quantize(model, disable=everyone)),
    )
    differing = {
        name for name in heard.keys() | unheard.keys() if heard.get(name) != unheard.get(name)
    }
    differing -= {RECORD_FILE, *bench.plugin.manifest.files}
    require(not differing, f"it writes {json.dumps(sorted(differing))} without declaring that")


ADAPTER = [
    _its_layers_are_parts_of_the_parameters,
    _the_model_still_computes_the_same,
    _whole_runs_succeed,
]
LISTENER = [_it_adds_only_the_files_that_it_declares]
