"""Our Q4_0 beside llama.cpp's own, by llama.cpp's measure. Its programs must be on PATH.

python benchmarks/llama_cpp.py --wikitext DIR --work DIR
"""

import argparse
import re
import subprocess
from dataclasses import replace
from pathlib import Path

from run import MODEL

import bitlathe
from bitlathe._model.tensor_files import SafetensorsFile
from bitlathe_gguf._container import write

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
args = parser.parse_args()
(work := args.work.resolve()).mkdir(parents=True, exist_ok=True)


def output_of(*words):
    done = subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True)
    return done.stdout, done.stderr


# The built-in corpus calibrates ours, so WikiText is out of domain for it.
options = {"effort": "quick", "overwrite": True, "quiet": True}
plan = bitlathe.quantize(MODEL, work / "gguf", format="gguf", **options).plan
unquantized = replace(plan, layers=[replace(layer, scheme=None) for layer in plan.layers])
source = SafetensorsFile(plan.source_folder / "model.safetensors")
write(unquantized, source, original := work / "original.gguf", round_tables=False)
output_of("llama-quantize", original, theirs := work / "theirs.gguf", "Q4_0")

text = ["-f", args.wikitext / "wikitext2-test.txt", "-c", 512, "--chunks", 8]
scoring = ["llama-perplexity", *text, "--kl-divergence-base", work / "logits.bin"]
print(re.findall("Final estimate.*", "".join(output_of(*scoring, "-m", original)))[0], "(source)")
for path in (theirs, ours := work / "gguf/model.gguf"):
    log = "".join(output_of(*scoring, "--kl-divergence", "-m", path))
    figures = re.findall(r"Mean +(?:PPL\(Q\) +:|KLD:).*", log)
    print(path.name, f"{path.stat().st_size / 1e6:.2f} MB", *(" ".join(f.split()) for f in figures))
greedy = ["-p", "A lathe is a machine that", "-n", 40, "--temp", 0, "-no-cnv"]
print(output_of("llama-completion", "-m", ours, *greedy)[0])
