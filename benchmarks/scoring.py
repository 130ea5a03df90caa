"""KL divergence from the source, measured the same way for every tool's checkpoint."""

import json
from collections.abc import Collection
from pathlib import Path

import torch
from harness import technical_text, write_windows
from transformers import AutoModelForCausalLM

import bitlathe

TEXTS = {"wikitext": "WikiText-2", "technical": "Technical text"}


def write_texts(model: str, wikitext: Path, work: Path, nsamples: int = 32) -> Path:
    """Write the token rows to score on, and return the file of those to calibrate on."""
    work.mkdir(parents=True, exist_ok=True)
    valid, test = ((wikitext / f"wikitext2-{part}.txt").read_text() for part in ("valid", "test"))
    write_windows(work / "wikitext.jsonl", model, test, 8)
    write_windows(work / "technical.jsonl", model, technical_text(), 8)
    return write_windows(work / "calibration.jsonl", model, valid, nsamples)


class Scorer:
    def __init__(self, model: str, work: Path, texts: Collection[str] = TEXTS) -> None:
        lines = {text: (work / f"{text}.jsonl").read_text().splitlines() for text in texts}
        self._windows = {k: [json.loads(row)["input_ids"] for row in v] for k, v in lines.items()}
        source = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self._expected = {text: list(self._predictions(source, text)) for text in texts}

    def score(self, checkpoint: Path) -> dict[str, float]:
        """The mean per token on each text, with the weights dequantized to float32."""
        model, scores = bitlathe.load(checkpoint, device="cpu"), {}
        for text in self._windows:
            pairs = zip(self._expected[text], self._predictions(model, text), strict=True)
            scores[text] = float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean())
        return scores

    @torch.no_grad()
    def _predictions(self, model, text):
        for ids in self._windows[text]:
            yield model(torch.tensor([ids])).logits[0].log_softmax(-1)
