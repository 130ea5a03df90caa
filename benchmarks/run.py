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

from harness import HERE, command
from scoring import write_texts
from timing import Entry, take_turns

MODEL = "HuggingFaceTB/SmolLM2-135M"
GROUP_SIZE = 64
TUNED = "--algo autoround --no-amp"
WARM = f"{TUNED} --warm-start --iters 100"
BLEND = "--blend 0.25"  # the default, which the other rows turn off
# It takes twice the sequences. The file has 32, and built-in text makes up the rest.
BEST = f"--effort best --nsamples 64 {BLEND}"

# The rows of one heat take turns on the CPU. name: (tool, bits, further arguments, rough seconds)
HEATS = [
    {
        "auto-round 4": ("auto-round", 4, "", 800),
        "autoround 4": ("bitlathe", 4, TUNED, 600),
        "lathe 4": ("bitlathe", 4, "--algo lathe", 140),
        "default 4": ("bitlathe", 4, BLEND, 140),
        "best 4": ("bitlathe", 4, BEST, 340),
    },
    {
        "llm-compressor 4": ("llm-compressor", 4, "", 210),
        "GPTQModel 4": ("gptqmodel", 4, "", 280),
        "gptq 4": ("bitlathe", 4, "--algo gptq", 100),
        "gptq minmax 4": ("bitlathe", 4, "--algo gptq --observer minmax", 100),
    },
    {
        "auto-round 3": ("auto-round", 3, "", 1200),
        "lathe 3": ("bitlathe", 3, "--algo lathe", 160),
        "best 3": ("bitlathe", 3, BEST, 340),
    },
    {
        "auto-round alg_ext 4": ("auto-round", 4, "alg_ext", 1300),
        "autoround warm 4": ("bitlathe", 4, WARM, 550),
    },
    {
        "auto-round alg_ext 2": ("auto-round", 2, "alg_ext", 1300),
        "autoround warm 2": ("bitlathe", 2, WARM, 550),
        "best 2": ("bitlathe", 2, BEST, 1100),
    },
]
ROWS = [name for heat in HEATS for name in heat]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    args = parser.parse_args()
    work = args.work.resolve()
    tokens = write_texts(MODEL, args.wikitext, work)

    for heat in HEATS:
        entries, rows = [], {}
        for name, (tool, bits, extra, seconds) in heat.items():
            folder = work / "rows" / name.replace(" ", "-")
            if name not in args.only or (folder / "cost.json").exists():
                continue
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            words = command(work, tool, MODEL, tokens, folder / "out", (bits, GROUP_SIZE), extra)
            entries.append(Entry(words, log := work / f"{folder.name}.log", seconds))
            rows[log] = folder, {"name": name, "tool": tool, "bits": bits}
        for entry, cost in take_turns(entries):
            folder, row = rows[entry.log]
            (folder / "cost.json").write_text(json.dumps(row | asdict(cost)))
            print(f"{row['name']}: {cost.seconds:.0f} s, {cost.peak_mb:.0f} MB", flush=True)
    subprocess.run([sys.executable, HERE / "report.py", MODEL, work], check=True)


if __name__ == "__main__":
    main()
