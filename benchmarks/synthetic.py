"""Llama checkpoints with random weights, written a block at a time, and random tokens."""

import json
from pathlib import Path

import torch
from harness import write_rows
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def write_model(folder: Path, blocks: int, hidden: int, inner: int, vocabulary: int = 4096) -> str:
    if (folder / "config.json").exists():
        return str(folder)
    heads = max(hidden // 128, 4)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=inner,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        architectures=["LlamaForCausalLM"],
        dtype="bfloat16",
    )
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in LlamaForCausalLM(config).state_dict().items()}
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        n: f"part-{n.split('.')[2] if '.layers.' in n else 'rest'}.safetensors" for n in shapes
    }
    for file in dict.fromkeys(files.values()):
        torch.manual_seed(0)
        own = {name: shape for name, shape in shapes.items() if files[name] == file}
        save_file(
            {name: _random(shape) for name, shape in own.items()}, folder / file, {"format": "pt"}
        )
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
    _byte_tokenizer().save_pretrained(folder)  # peers insist on one
    config.save_pretrained(folder)
    return str(folder)


def write_tokens(path: Path, count: int, length: int) -> Path:
    rows = torch.randint(4096, (count, length), generator=torch.Generator().manual_seed(0))
    return write_rows(path, rows.tolist())


def _byte_tokenizer() -> PreTrainedTokenizerFast:
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="</s>")


def _random(shape: torch.Size) -> torch.Tensor:
    return (
        torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=0.02)
    ).bfloat16()
