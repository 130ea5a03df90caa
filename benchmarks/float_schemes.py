"""Float types and rounded activations, against llm-compressor on the same tokens.

    python benchmarks/float_schemes.py --wikitext DIR --work DIR [--model MODEL] [--only SCHEME ...]

Finished rows are kept in the work folder, so the same command goes on after an interruption.
"""

import argparse
import json
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

from harness import HERE, environment
from scoring import TEXTS, Scorer, write_texts
from timing import Entry, take_turns

OURS = "bitlathe"
# For each scheme, llm-compressor's recipes and their rough seconds.
PEERS = {
    "NVFP4A16": {"gptq": 170},
    "NVFP4": {"gptq+smoothquant+nvfp4_expanded_imatrix": 500},
    "MXFP4A16": {"gptq+imatrix_mse": 200},
    "W8A8": {"gptq+smoothquant": 200},
}


def command(work: Path, model: str, tokens: Path, out: Path, scheme: str, recipe: str) -> list[str]:
    if recipe == OURS:
        words = [sys.executable, "-m", "bitlathe", "quantize", model, "-o", out, "--device", "cpu"]
        words += ["--dataset", tokens, "--blend", 0, "--scheme", scheme]
    else:
        script = HERE / "peers" / "run_llm_compressor_scheme.py"
        words = [environment(work, "llm-compressor"), script, model, tokens, out, scheme, recipe]
    return list(map(str, words))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS), metavar="SCHEME")
    parser.add_argument("--recipes", nargs="+", help="llm-compressor's, in place of the usual")
    parser.add_argument("--nsamples", type=int, default=32)
    args = parser.parse_args()
    work = args.work.resolve()
    own = work / f"{Path(args.model).name}-{args.nsamples}"
    tokens = write_texts(args.model, args.wikitext, own, args.nsamples)

    for scheme in args.only:
        peers = dict.fromkeys(args.recipes, 200) if args.recipes else PEERS[scheme]
        folders = {recipe: own / f"{scheme}-{recipe}" for recipe in (OURS, *peers)}
        entries = []
        for recipe, folder in folders.items():
            if not (folder / "cost.json").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                words = command(work, args.model, tokens, folder / "out", scheme, recipe)
                entries.append(Entry(words, folder / "log.txt", peers.get(recipe, 170)))
        for entry, cost in take_turns(entries):
            (entry.log.parent / "cost.json").write_text(json.dumps(asdict(cost)))

        scorer, rows = Scorer(args.model, own), {}
        for recipe, folder in folders.items():
            cost = json.loads((folder / "cost.json").read_text())
            rows[recipe] = cost | scorer.score(folder / "out")
            cells = [f"{rows[recipe][text]:.4f}" for text in TEXTS]
            cells += [f"{value:.0f}" for value in cost.values()]
            if recipe != OURS:
                keys = (*TEXTS, "seconds")
                cells.append(", ".join(f"{rows[OURS][k] / rows[recipe][k]:.2f}x" for k in keys))
            print(f"| {scheme} | {recipe} | {' | '.join(cells)} |", flush=True)
        del scorer


if __name__ == "__main__":
    main()
