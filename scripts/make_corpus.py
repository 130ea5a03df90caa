"""Sample the built-in calibration corpus from an Apache-2.0 model.

    python scripts/make_corpus.py core/src/bitlathe/_data/corpus.jsonl.gz

Rows are prose, chat, code and maths. Every row is model-generated from the prompts below.
"""

import argparse
import gzip
import json
import random
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

TOPICS = """volcanoes, the printing press, coral reefs, inflation, jazz, the Roman Senate, vaccines,
black holes, chess, sourdough bread, the Silk Road, contract law, glaciers, bird migration, opera,
the French Revolution, photosynthesis, cricket, suspension bridges, sleep, Buddhism, the Moon,
trade unions, antibiotics, coffee farming, the Ottoman Empire, electric cars, honey bees, cinema,
plate tectonics, insurance, the Olympic Games, typography, DNA, the Amazon River, elections,
railways, Stoicism, wind power, the Maya, dentistry, football, radio, libraries, deserts, taxes,
Japanese gardens, encryption, the immune system, sailing, Impressionism, container shipping, wolves,
the Cold War, semiconductors, language learning, earthquakes, marathons, city planning, poetry,
West African music, diabetes, telescopes, central banks, pottery, the Vikings, databases, monsoons,
copyright, video games, the Mughal Empire, nuclear fission, wine, adoption, computer networks"""
TASKS = """merge two sorted lists, parse a CSV file, reverse a linked list, count word frequencies,
retry a failed request, validate an email address, find the shortest path in a graph, cache results,
multiply two matrices, walk a directory tree, format a date, implement a stack,
search a sorted array,
read a configuration file, remove duplicate records, compute a moving average, limit a request rate,
manage a bank account, tokenize an arithmetic expression, balance brackets, run tasks in parallel,
encode run lengths, list prime numbers, serve a to-do list over HTTP, traverse a binary tree"""
LANGUAGES = "Python, Python, JavaScript, TypeScript, C, C++, Java, Rust, Go, Bash, SQL, Ruby"
SPOKEN = "French, German, Spanish, Italian, Portuguese"
CONCEPTS = """the chain rule, Bayes' theorem, eigenvalues, modular arithmetic, geometric series,
the Pythagorean theorem, induction, standard deviation, complex numbers, logarithms, limits,
integration by parts, the binomial theorem, groups, linear regression, prime factorization"""
PEOPLE = "a pilot, an old tailor, two sisters, a detective, a nurse, a robot, a farmer, a student"

PROMPTS = {
    "prose": [
        "Write an encyclopedia article about {topic}, with names and dates.",
        "Write a newspaper report about {topic}, with quotations.",
        "Write a short story with dialogue about {person} and {topic}.",
        "Write the introduction of a research paper on {topic}.",
        "Write a personal blog post about {topic}.",
        "Write an opinion column that links {topic} and {other}.",
        "Write a biography of {person} who became famous for work on {topic}.",
        "Write a page of a technical manual related to {topic}.",
        "Write three paragraphs in {spoken} about {topic}.",
    ],
    "chat": [
        "Can you explain {topic} to me like I'm twelve?",
        "What are common misconceptions about {topic}?",
        "I have to give a talk on {topic} tomorrow. Help me plan it!",
        "Compare {topic} and {other} in a table.",
        "Draft an email to {person} asking for advice about {topic}.",
        "Give me five quiz questions about {topic}, with answers, as JSON.",
    ],
    "code": [
        "Write a {language} program to {task}.",
        "Write {language} code to {task}, with unit tests.",
        "Write the README of a {language} library that can {task}.",
        "Show how to {task} in {language}, with error handling and comments.",
    ],
    "maths": [
        "Solve {a}x + {b} = {c} step by step, then check the answer.",
        "Explain {concept} with a worked example, using LaTeX.",
        "State and prove a result about {concept}.",
        "A shop sells {a} boxes at ${b} each and has costs of ${c}. Work out its profit margin.",
        "Differentiate and integrate f(x) = {a}x^3 - {b}x + {c}. Show each step.",
        "A bag has {a} red and {b} blue balls. What is the chance of drawing two red ones?",
    ],
}
SHARES = {"prose": 0.42, "chat": 0.22, "code": 0.2, "maths": 0.16}


def draw_prompt(rng: random.Random) -> tuple[str, str]:
    def pick(choices: str) -> str:
        return " ".join(rng.choice(choices.split(",")).split())

    kind = rng.choices(list(SHARES), list(SHARES.values()))[0]
    return kind, rng.choice(PROMPTS[kind]).format(
        topic=pick(TOPICS),
        other=pick(TOPICS),
        task=pick(TASKS),
        language=pick(LANGUAGES),
        spoken=pick(SPOKEN),
        concept=pick(CONCEPTS),
        person=pick(PEOPLE),
        a=rng.randint(2, 19),
        b=rng.randint(3, 99),
        c=rng.randint(100, 999),
    )


@torch.inference_mode()
def sample(model: Any, tokenizer: Any, prompts: list[str], limit: int) -> Iterator[tuple[int, str]]:
    """Yield (prompt index, answer). Finished rows leave the batch, which `generate` cannot do."""
    chats = [
        [{"role": "system", "content": "Answer in detail."}, {"role": "user", "content": prompt}]
        for prompt in prompts
    ]
    batch = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    ids, mask, cache = batch["input_ids"], batch["attention_mask"], None
    rows = torch.arange(len(prompts))
    answers: list[list[int]] = [[] for _ in prompts]
    for _ in range(limit):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        out = model(ids, mask, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        cache = out.past_key_values
        logits, candidates = out.logits[:, -1].float().topk(50)
        ids = candidates.gather(1, torch.multinomial((logits / 0.9).softmax(-1), 1))
        alive = (ids[:, 0] != tokenizer.eos_token_id).nonzero()[:, 0]
        if len(alive) == 0:
            break
        if len(alive) < len(rows):
            cache.batch_select_indices(alive)
            ids, mask, rows = ids[alive], mask[alive], rows[alive]
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        for row, token in zip(rows.tolist(), ids[:, 0].tolist(), strict=True):
            answers[row].append(token)
    yield from enumerate(tokenizer.batch_decode(answers))


def is_repetitive(text: str) -> bool:
    words = text.split()
    runs = list(zip(words, words[1:], words[2:], words[3:], strict=False))
    compressed = len(zlib.compress(text.encode())) / len(text.encode())
    return len(set(runs)) < 0.8 * len(runs) or compressed < 0.27


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--tokens", type=int, default=310_000)
    args = parser.parse_args()

    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    rows: list[dict[str, Any]] = []
    total = 0
    while total < args.tokens:
        kinds, prompts = zip(*(draw_prompt(rng) for _ in range(128)), strict=True)
        for index, answer in sample(model, tokenizer, list(prompts), limit=320):
            if len(answer) < 200 or is_repetitive(answer):
                continue
            if kinds[index] == "chat":
                turns = [("user", prompts[index]), ("assistant", answer)]
                row: dict[str, Any] = {"messages": [{"role": r, "content": c} for r, c in turns]}
            else:
                row = {"text": f"{prompts[index]}\n{answer}" if kinds[index] == "maths" else answer}
            rows.append({"kind": kinds[index], **row})
            total += len(tokenizer(answer)["input_ids"])
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        args.output.write_bytes(gzip.compress(lines.encode(), mtime=0))
        print(f"{len(rows)} rows, {total} tokens", flush=True)


if __name__ == "__main__":
    main()
