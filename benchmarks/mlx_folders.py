"""Our MLX folder against mlx_lm.convert's, both at 4 bits in groups of 64.

python benchmarks/mlx_folders.py --wikitext DIR --work DIR
"""

import argparse
import shutil
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from run import MODEL
from scoring import Scorer, write_texts
from timing import measure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
args = parser.parse_args()
work = args.work.resolve() / "mlx"
tokens = write_texts(MODEL, args.wikitext, work)
source = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
commands = {
    "mlx_lm": ["mlx_lm", "convert", "--hf-path", source, "-q", "--mlx-path"],
    "bitlathe": [
        "bitlathe",
        "quantize",
        MODEL,
        "--format",
        "mlx",
        "--dataset",
        tokens,
        "--blend=0",
        "-o",
    ],
}
costs = {}
for name, words in commands.items():
    shutil.rmtree(work / name, ignore_errors=True)
    whole = [sys.executable, "-m", *words, work / name]
    costs[name] = measure(list(map(str, whole)), work / f"{name}.log")

scorer = Scorer(MODEL, work)
for name, cost in costs.items():
    size = (work / name / "model.safetensors").stat().st_size / 1e6
    scores = " | ".join(f"{kl:.4f}" for kl in scorer.score(work / name).values())
    print(f"| {name} | {size:.2f} | {cost.seconds:.0f} | {scores} |")
