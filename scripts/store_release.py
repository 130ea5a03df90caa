"""Write tests/released/VERSION: tiny outputs of this release, which later ones must open."""

import contextlib
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import bitlathe
from bitlathe.hooks import hookimpl


class Interrupter:
    @hookimpl
    def bitlathe_block_finished(self) -> None:
        raise KeyboardInterrupt


folder = Path(__file__).resolve().parents[1] / "tests/released" / version("bitlathe")
folder.mkdir(parents=True)
os.chdir(folder)
Path("surface.txt").write_bytes(subprocess.check_output([sys.executable, "../../surface.py"]))
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "initializer_range": 0.2}
config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=1)
LlamaForCausalLM(config).half().save_pretrained("source")
rows = torch.randint(32, (4, 32))
Path("rows.jsonl").write_text("".join(f"{row}\n" for row in rows.tolist()))

options = {
    "dataset": "rows.jsonl",
    "nsamples": 4,
    "seqlen": 32,
    "device": "cpu",
    "report_samples": 0,
}
bitlathe.quantize("source", "finished", layer="o_proj:bits=8", **options)
with contextlib.suppress(KeyboardInterrupt):
    bitlathe.quantize("source", "unfinished", listeners=[Interrupter()], **options)
logits = bitlathe.load("finished", device="cpu")(rows[:1]).logits[0, -1]
Path("logits.json").write_text(json.dumps(logits.tolist()) + "\n")

Path("unfinished/.bitlathe-work/lock").unlink(missing_ok=True)
for path in folder.rglob("*.json"):
    path.write_text(path.read_text().replace(f"{folder}/", ""))
