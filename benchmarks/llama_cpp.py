"""Our GGUF files against llama-quantize's with an importance matrix, by llama-perplexity.

    python benchmarks/llama_cpp.py --wikitext DIR --work DIR [--model MODEL] [--only ROW ...]

llama.cpp's programs must be on PATH. Finished steps are kept in the work folder.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from harness import technical_text
from scoring import write_texts
from timing import measure

BUDGET = "budget"
"""As large as llama.cpp's Q4_K_M."""
ROWS = ["Q4_K_M", "Q3_K_M", BUDGET]
WINDOWS = ["-c", 512, "-t", os.cpu_count()]


class Bench:
    def __init__(self, model: str, wikitext: Path, work: Path) -> None:
        self.model, self.work, self.valid = model, work, wikitext / "wikitext2-valid.txt"
        self.tokens = write_texts(model, wikitext, work)
        self.texts = {"wikitext": wikitext / "wikitext2-test.txt", "technical": work / "text.txt"}
        self.texts["technical"].write_text(technical_text())
        self.source, _ = self.quantize("F16", "--scheme", "F16")

    def once(self, name: str, *words: object) -> float:
        """Run a command unless it has run before, and return its seconds."""
        cost = self.work / f"{name}.json"
        if not cost.exists():
            measured = measure(list(map(str, words)), self.work / f"{name}.log")
            cost.write_text(json.dumps(asdict(measured)))
        return json.loads(cost.read_text())["seconds"]

    def quantize(self, name: str, *flags: object) -> tuple[Path, float]:
        words = [sys.executable, "-m", "bitlathe", "quantize", self.model, "-o", self.work / name]
        seconds = self.once(name, *words, "--device", "cpu", "--report-samples", 0, *flags)
        return next((self.work / name).glob("*.gguf")), seconds

    def theirs(self, mix: str) -> tuple[Path, float]:
        matrix, path = self.work / "imatrix.gguf", self.work / f"theirs-{mix}.gguf"
        words = ["llama-imatrix", "-m", self.source, "-f", self.valid, *WINDOWS, "--chunks", 32]
        seconds = self.once("imatrix", *words, "--no-ppl", "-o", matrix)
        words = ["llama-quantize", "--imatrix", matrix, self.source, path, mix]
        return path, seconds + self.once(path.stem, *words)

    def score(self, name: str, path: Path) -> list[float]:
        scores = []
        for text, file in self.texts.items():
            words = ["llama-perplexity", "-f", file, *WINDOWS, "--chunks", 8]
            words += ["--kl-divergence-base", self.work / f"{text}.logits"]
            self.once(f"source-{text}", *words, "-m", self.source)
            kept = self.work / f"{name}-{text}.txt"
            if not kept.exists():
                words += ["--kl-divergence", "-m", path]
                log = subprocess.check_output(list(map(str, words)), stderr=subprocess.STDOUT)
                kept.write_bytes(log)
            scores.append(float(re.search(rb"Mean +KLD: +(\S+)", kept.read_bytes())[1]))
        return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--only", nargs="+", default=ROWS, metavar="ROW")
    args = parser.parse_args()
    work = args.work.resolve() / f"gguf-{Path(args.model).name}"
    bench = Bench(args.model, args.wikitext.resolve(), work)

    for row in args.only:
        theirs, their_seconds = bench.theirs("Q4_K_M" if row == BUDGET else row)
        budget = ["--format", "gguf", "--target-size", theirs.stat().st_size]
        flags = budget if row == BUDGET else ["--scheme", row]
        ours, our_seconds = bench.quantize(row, "--dataset", bench.tokens, *flags)
        figures = []
        for name, path, seconds in ((theirs.stem, theirs, their_seconds), (row, ours, our_seconds)):
            figures.append([path.stat().st_size / 1e6, seconds, *bench.score(name, path)])
            print("| {} | {:.2f} | {:.0f} | {:.4f} | {:.4f} |".format(name, *figures[-1]))
        ratios = (f"{own / other:.3f}x" for other, own in zip(*figures, strict=True))
        print(f"| ratio | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
