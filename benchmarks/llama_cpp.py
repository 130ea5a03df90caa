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

from harness import general_text, technical_text, write_windows
from timing import measure
from transformers import AutoTokenizer

BUDGET = "budget"
"""As large as llama.cpp's Q4_K_M."""
ROWS = ["Q4_K_M", "Q3_K_M", BUDGET]
WINDOWS = ["-c", 512, "-t", os.cpu_count()]


class Bench:
    def __init__(self, model: str, wikitext: Path, work: Path, general: int) -> None:
        self.model, self.work, self.tag = model, work, f"general-{general}"
        work.mkdir(parents=True, exist_ok=True)
        self.tokens, self.text = self.write_calibration(wikitext, general)
        self.texts = {"wikitext": wikitext / "wikitext2-test.txt", "technical": work / "text.txt"}
        self.texts["technical"].write_text(technical_text())
        self.source, _ = self.quantize("F16", "--scheme", "F16")

    def write_calibration(self, wikitext: Path, general: int) -> tuple[Path, Path]:
        """32 windows, as tokens for us and as text for llama.cpp."""
        tokens, text = (self.work / f"{self.tag}.{suffix}" for suffix in ("jsonl", "txt"))
        valid, lines = (wikitext / "wikitext2-valid.txt").read_text(), []
        for source, count in ((valid, 32 - general), (general_text(), general)):
            lines += write_windows(tokens, self.model, source, count).read_text().splitlines(True)
        tokens.write_text("".join(lines))
        ids = [token for line in lines for token in json.loads(line)["input_ids"]]
        # It drops a last window that is not full, so more text follows.
        text.write_text(AutoTokenizer.from_pretrained(self.model).decode(ids) + valid[-1000:])
        return tokens, text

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
        matrix, path = (self.work / f"{n}-{self.tag}.gguf" for n in ("imatrix", f"theirs-{mix}"))
        words = ["llama-imatrix", "-m", self.source, "-f", self.text, *WINDOWS, "--chunks", 32]
        seconds = self.once(matrix.stem, *words, "--no-ppl", "-o", matrix)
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
    parser.add_argument("--general", type=int, default=8, help="windows of the built-in corpus")
    args = parser.parse_args()
    work = args.work.resolve() / f"gguf-{Path(args.model).name}"
    bench = Bench(args.model, args.wikitext.resolve(), work, args.general)

    for row in args.only:
        theirs, their_seconds = bench.theirs("Q4_K_M" if row == BUDGET else row)
        budget = ["--format", "gguf", "--target-size", theirs.stat().st_size]
        flags = budget if row == BUDGET else ["--scheme", row]
        own = f"{row}-{bench.tag}"
        ours, our_seconds = bench.quantize(own, "--dataset", bench.tokens, "--blend", "0", *flags)
        figures = []
        for name, path, seconds in ((theirs.stem, theirs, their_seconds), (own, ours, our_seconds)):
            figures.append([path.stat().st_size / 1e6, seconds, *bench.score(name, path)])
            print("| {} | {:.2f} | {:.0f} | {:.4f} | {:.4f} |".format(name, *figures[-1]))
        ratios = (f"{own / other:.3f}x" for other, own in zip(*figures, strict=True))
        print(f"| ratio | {' | '.join(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
