"""Calibrating on chats that the model writes itself, against the built-in corpus.

python benchmarks/own_text.py --wikitext DIR --work DIR [--model MODEL]
"""

import argparse
import time
from pathlib import Path

import torch
from harness import technical_text, write_rows, write_windows
from scoring import Scorer
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitlathe

ROWS, LENGTH, SCORED_ROWS = 16, 512, 4
QUESTIONS = [
    "Why do the tides follow the moon?",
    "Write a Python function that merges two sorted lists.",
    "Draft an email that asks my landlord to fix a leak.",
    "A train goes 180 km in 2.5 hours. How fast is it? Show your work.",
    "Plan three days in Lisbon for a family.",
    "Tell a short story about a lighthouse keeper.",
    "How does a vaccine work?",
    "Compare renting a home with buying one.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--wikitext", type=Path, required=True)
parser.add_argument("--work", type=Path, required=True)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
args = parser.parse_args()
work = args.work.resolve() / "own-text"
work.mkdir(parents=True, exist_ok=True)
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
torch.manual_seed(0)


def own_chats() -> list[list[int]]:
    """The template is cut where the user's words begin, and the model writes both sides."""
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "CUT"}], tokenize=False)
    start = tokenizer([chat.split("CUT")[0]] * ROWS, return_tensors="pt")
    sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 0.95}
    return model.generate(**start, **sampling, max_length=LENGTH, eos_token_id=[]).tolist()


def answers() -> list[list[int]]:
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    start = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    rows = model.generate(**start, do_sample=True, temperature=0.7, max_new_tokens=256)
    asked = start.input_ids.shape[1]
    is_real = torch.cat([start.attention_mask.bool(), rows[:, asked:] != tokenizer.pad_token_id], 1)
    return [row[real].tolist() for row, real in zip(rows, is_real, strict=True)]


valid = (args.wikitext / "wikitext2-valid.txt").read_text()
write_windows(work / "wikitext.jsonl", args.model, valid, SCORED_ROWS)
write_windows(work / "technical.jsonl", args.model, technical_text()[50_000:], SCORED_ROWS)
write_rows(work / "answers.jsonl", answers())
started = time.perf_counter()
chats = write_rows(work / "chats.jsonl", own_chats())
print(f"Writing {ROWS} x {LENGTH} tokens took {time.perf_counter() - started:.0f} s.")

scorer = Scorer(args.model, work, ["answers", "wikitext", "technical"])
sources = {
    "the built-in corpus": {},
    "its own chats": {"dataset": chats, "blend": 0},
    "half of each": {"dataset": chats, "blend": 0.5},
}
for name, data in sources.items():
    options = {"nsamples": ROWS, "overwrite": True, "quiet": True, "disable": "report"}
    result = bitlathe.quantize(args.model, work / "out", **data, **options)
    cells = [f"{kl:.4f}" for kl in scorer.score(result.output).values()]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
