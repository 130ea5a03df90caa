"""Each step before `rtn` and before `lathe`, at three schemes.

    python benchmarks/steps.py MODEL --wikitext DIR --work DIR [--schemes ...] [--algos ...]

Defaults are chosen by the validation columns, and the manual gives the others. Finished rows are
kept in the work folder.
"""

import argparse
import json
import shutil
from itertools import product
from pathlib import Path

from harness import technical_text, write_windows
from scoring import Scorer

import bitlathe

SAMPLES = 8
STEPS = ["none", "awq", "smoothquant", "rotate"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--wikitext", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--schemes", nargs="+", default=["W4A16", "W8A8", "NVFP4"])
    parser.add_argument("--algos", nargs="+", default=["rtn", "lathe"])
    parser.add_argument("--steps", nargs="+", default=STEPS, help="join several with +")
    args = parser.parse_args()
    work = args.work.resolve() / f"steps-{Path(args.model).name}"
    work.mkdir(parents=True, exist_ok=True)

    valid, test = (
        (args.wikitext / f"wikitext2-{part}.txt").read_text() for part in ("valid", "test")
    )
    technical = technical_text()
    tokens = write_windows(work / "calibration.jsonl", args.model, valid, SAMPLES)
    texts = {
        "wikitext": (test, 4),
        "technical": (technical, 4),
        "wikitext validation": (valid[len(valid) // 2 :], 2),
        "technical validation": (technical[len(technical) // 2 :], 2),
    }
    for name, (text, count) in texts.items():
        write_windows(work / f"{name}.jsonl", args.model, text, count)
    scorer = Scorer(args.model, work, list(texts))

    for scheme, algo, step in product(args.schemes, args.algos, args.steps):
        if (algo, step) == ("lathe", "awq"):
            step = "awq:clip=false"  # lathe chooses its own clipping
        row = work / f"{scheme} {algo} {step}.json"
        if not row.exists():
            output = row.with_suffix(".out")
            options = {"scheme": scheme, "algo": algo, "steps": step.split("+")}
            options |= {"format": "compressed_tensors", "force": True, "disable": "report"}
            if bitlathe.plan(args.model, **options).recipe.nsamples:
                options |= {"dataset": tokens, "blend": 0, "nsamples": SAMPLES}
            bitlathe.quantize(args.model, output, quiet=True, overwrite=True, **options)
            row.write_text(json.dumps(scorer.score(output)))
            shutil.rmtree(output)
        cells = " | ".join(f"{kl:.4f}" for kl in json.loads(row.read_text()).values())
        print(f"| {scheme} | {algo} | {step} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
