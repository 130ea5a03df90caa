"""Tiny models, and quiet runs on them."""

import itertools
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import bitlathe
from bitlathe._data.batches import Batch
from bitlathe._engine.network import Network
from bitlathe._engine.world import Machine, World
from bitlathe._model.files import Access, Location, ModelFiles, list_folder
from bitlathe._model.model import Model
from bitlathe._model.skeleton import quiet_transformers
from bitlathe._model.source import open_model
from bitlathe._plan.memory import default_memory
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins, always_on
from bitlathe.contracts import Result

_LENGTH = 64
# What the plugin under test is paired with, if that is installed.
_PARTNERS = {"algorithm": "rtn", "packer": "auto_round"}
_KEYWORDS = {
    "algorithm": "algo",
    "packer": "format",
    "observer": "observer",
    "allocator": "allocator",
    "step": "steps",
}


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)


def token_rows(seed: int) -> torch.Tensor:
    return torch.randint(256, (8, _LENGTH), generator=torch.Generator().manual_seed(seed))


class Bench:
    def __init__(self, plugin: Plugin, folder: Path, own_model: str | None) -> None:
        self.plugin, self.folder, self.own_model = plugin, folder, own_model
        self.catalog, self._numbers = Catalog(), itertools.count()

    def model(self, family: str = "llama", width: int = 64) -> Path:
        config = transformers.AutoConfig.for_model(
            family,
            **dict.fromkeys(("hidden_size", "intermediate_size"), width),
            **dict.fromkeys(("num_hidden_layers", "num_attention_heads", "num_key_value_heads"), 2),
            **({"num_local_experts": 4} if family == "mixtral" else {}),
            vocab_size=288,
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        for parameter in (p for p in model.parameters() if p.ndim > 1):
            parameter.normal_(std=0.7 / width**0.5)
        symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
        backend = Tokenizer(models.BPE({s: n for n, s in enumerate(symbols)}, [("a", "b")]))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        folder = self.folder / f"model-{next(self._numbers)}"
        with quiet_transformers():
            model.save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        return folder

    def quantize(self, model: str | Path, output: Path | None = None, **options: Any) -> Result:
        """With the plugin under test, and with no listener but that one."""
        for kind, preferred in _PARTNERS.items():
            names = [plugin.name for plugin in self.catalog.working(kind)]
            partner = preferred if preferred in names or not names else names[0]
            options.setdefault(
                _KEYWORDS[kind], self.plugin.name if kind == self.plugin.kind else partner
            )
        if self.plugin.kind in _KEYWORDS:
            options.setdefault(_KEYWORDS[self.plugin.kind], self.plugin.name)
        users = [self.catalog.get("algorithm", options["algo"])]
        users += [self.plugin] if options.get("steps") else []
        if "target_bits" in options or any(p.manifest.calibration != "none" for p in users):
            options |= {"dataset": token_rows(0), "blend": 0}
            options |= {"nsamples": 8, "seqlen": _LENGTH, "batch_size": 4}
        others = [p.name for p in self.catalog.of_kind("listener") if p != self.plugin]
        options.setdefault("disable", others)
        output = output or self.folder / f"output-{next(self._numbers)}"
        return bitlathe.quantize(model, output, quiet=True, device="cpu", force=True, **options)


def opened(location: Location, *, runnable: bool = True) -> tuple[Model, Plugins]:
    """A model as every installed adapter describes it."""
    adapters = Plugins(always_on(Catalog(), ["adapter"], []))
    model = open_model(ModelFiles(location, Access()), adapters, runnable=runnable)
    model.files.download(weights=runnable)
    return model, adapters


def logits_block_by_block(model: Model, batches: list[Batch], spill: Path) -> list[torch.Tensor]:
    machine = Machine(World(torch.device("cpu")), default_memory(), spill)
    return list(Network(model, batches, machine).forward())


def divergence(result: Result) -> float:
    rows = token_rows(1)
    return bitlathe.evaluate(
        result.output, dataset=rows, seqlen=_LENGTH, device="cpu"
    ).kl_divergence


def contents(result: Result) -> dict[str, bytes]:
    return {name: (result.output / name).read_bytes() for name in list_folder(result.output)}
