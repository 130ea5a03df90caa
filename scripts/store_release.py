"""Write tests/released/VERSION: this release's outputs and plugins, for later ones to run."""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import bitlathe
from bitlathe.hooks import hookimpl

ROOT = Path(__file__).resolve().parents[1]
KEPT_PLUGINS = [
    "plugins/lathe",
    "observers/mse",
    "packers/compressed_tensors",
    "packers/gguf",
    "plugins/moe",
    "plugins/report",
    "plugins/fisher",
    "plugins/distill",
    "plugins/lora",
    "plugins/encoders",
    *(path.relative_to(ROOT) for path in ROOT.glob("examples/*")),
]


class Interrupter:
    @hookimpl
    def bitlathe_block_finished(self) -> None:
        raise KeyboardInterrupt


folder = ROOT / "tests/released" / version("bitlathe")
folder.mkdir(parents=True)
os.chdir(folder)
Path("surface.txt").write_bytes(subprocess.check_output([sys.executable, "../../surface.py"]))
Path("positions.txt").write_bytes(
    subprocess.check_output([sys.executable, "../../surface.py", "positions"])
)
for plugin in KEPT_PLUGINS:
    unwanted = shutil.ignore_patterns("__pycache__", "README.md")
    shutil.copytree(ROOT / plugin, Path("plugins", Path(plugin).name), ignore=unwanted)
with open("plugins.sha256", "w") as listing:
    for path in sorted(path for path in Path("plugins").rglob("*") if path.is_file()):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        print(digest, path.relative_to("plugins"), file=listing)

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
