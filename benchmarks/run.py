"""Run the peers and bitlathe on the same tokens, score the checkpoints, and draw the result.

    python benchmarks/run.py --wikitext DIR --work DIR

`--wikitext` holds wikitext2-valid.txt and wikitext2-test.txt. Finished rows are kept in the work
folder, so the same command goes on after an interruption.
"""

import argparse
import json
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from harness import HERE, command, measure
from scoring import write_texts

MODEL = "HuggingFaceTB/SmolLM2-135M"
GROUP_SIZE = 64
TUNED = "--algo autoround --no-amp"

# name: (tool, bits, further arguments)
ROWS = {
    "auto-round 4": ("auto-round", 4, ""),
    "llm-compressor 4": ("llm-compressor", 4, ""),
    "GPTQModel 4": ("gptqmodel", 4, ""),
    "auto-round alg_ext 4": ("auto-round", 4, "alg_ext"),
    "auto-round 3": ("auto-round", 3, ""),
    "gptq 4": ("bitlathe", 4, "--algo gptq"),
    "gptq minmax 4": ("bitlathe", 4, "--algo gptq --observer minmax"),
    "autoround 4": ("bitlathe", 4, TUNED),
    "auto-round alg_ext 2": ("auto-round", 2, "alg_ext"),
    "lathe 4": ("bitlathe", 4, "--algo lathe"),
    "lathe 3": ("bitlathe", 3, "--algo lathe"),
    "autoround warm 4": ("bitlathe", 4, f"{TUNED} --warm-start --iters 100"),
    "autoround warm 2": ("bitlathe", 2, f"{TUNED} --warm-start --iters 100"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW")
    args = parser.parse_args()
    work = args.work.resolve()
    tokens = write_texts(MODEL, args.wikitext, work)

    for name in args.only:
        tool, bits, extra = ROWS[name]
        folder = work / "rows" / name.replace(" ", "-")
        if (folder / "cost.json").exists():
            continue
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        words = command(work, tool, MODEL, tokens, folder / "out", (bits, GROUP_SIZE), extra)
        cost = measure(words, work / f"{folder.name}.log")
        row = {"name": name, "tool": tool, "bits": bits, **asdict(cost)}
        (folder / "cost.json").write_text(json.dumps(row))
        print(f"{name}: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB", flush=True)
    subprocess.run([sys.executable, HERE / "report.py", MODEL, work], check=True)


if __name__ == "__main__":
    main()
