"""FP8_DYNAMIC by rounding on a random model of 4 GB, against llm-compressor's data-free path.

python benchmarks/fp8_streaming.py --work DIR
"""

import argparse
import shutil
import sys
from pathlib import Path

import torch
from harness import HERE, environment
from safetensors.torch import load_file
from synthetic import write_model, write_tokens
from timing import Entry, take_turns

import bitlathe

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", type=Path, required=True)
work = parser.parse_args().work.resolve()
model = write_model(work / "model-4gb", blocks=32, hidden=2048, inner=8192, vocabulary=32000)
for shard in Path(model).glob("*.safetensors"):  # so that both start from a warm page cache
    for tensor in load_file(shard).values():
        torch.sum(tensor)

outputs = {name: work / f"fp8-{name}" for name in ("bitlathe", "llm-compressor")}
ours = [sys.executable, "-m", "bitlathe", "quantize", model, "-o", outputs["bitlathe"]]
ours += ["--algo", "rtn", "--scheme", "FP8_DYNAMIC", "--device", "cpu", "--report-samples", 0]
theirs = [environment(work, "llm-compressor"), HERE / "peers" / "run_llm_compressor_scheme.py"]
theirs += [model, "-", outputs["llm-compressor"], "FP8_DYNAMIC", "data_free"]
entries = []
for (name, output), words in zip(outputs.items(), (ours, theirs), strict=True):
    shutil.rmtree(output, ignore_errors=True)
    entries.append(Entry(list(map(str, words)), work / f"{name}.log", rough_seconds=40))
costs = {entry.log.stem: cost for entry, cost in take_turns(entries)}

tokens = write_tokens(work / "random-tokens.jsonl", 1, 128)
scores = bitlathe.compare(list(outputs.values()), source=model, dataset=tokens, seqlen=128)
for name, quality in zip(outputs, scores, strict=True):
    cost = costs[name]
    print(f"| {name} | {cost.seconds:.0f} | {cost.peak_mb:.0f} | {quality.kl_divergence:.5f} |")
