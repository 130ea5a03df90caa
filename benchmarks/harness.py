"""What the benchmarks share: environments, commands and texts."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
TORCH = "torch==2.13.0"
REQUIREMENTS = {
    "auto-round": "auto-round==0.16.1",
    "llm-compressor": "llmcompressor==0.15.0",
    "gptqmodel": "gptqmodel==7.6.0",
    "bitlathe": f"--editable={HERE.parent}",
}


def environment(work: Path, tool: str) -> Path:
    """The Python of an environment that holds only this tool, made on first use."""
    folder = work / "envs" / tool
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([TORCH], [TORCH, REQUIREMENTS[tool]]):
            subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return python


def command(
    work: Path, tool: str, model: str, tokens: Path, out: Path, scheme: tuple[int, int], extra: str
) -> list[str]:
    """The command that has one tool quantize `model` to (bits, group size) on `tokens`."""
    python, (bits, group_size) = environment(work, tool), scheme
    if tool != "bitlathe":
        script = HERE / "peers" / f"run_{tool.replace('-', '_')}.py"
        words = [python, script, model, tokens, out, bits, group_size]
    else:
        rows = tokens.read_text().splitlines()
        words = [python, "-m", "bitlathe", "quantize", model, "-o", out, "--dataset", tokens]
        words += ["--bits", bits, "--group-size", group_size, "--device", DEVICE, "--blend", 0]
        words += ["--nsamples", len(rows), "--seqlen", len(json.loads(rows[0])["input_ids"])]
    return [*map(str, words), *extra.split()]


def technical_text() -> str:
    """Out-of-domain text that every Python ships: its language reference."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


def general_text() -> str:
    """The first rows of bitlathe's built-in corpus, with chats as plain text."""
    packed = (HERE.parent / "core/src/bitlathe/_data/corpus.jsonl.gz").read_bytes()
    rows = map(json.loads, gzip.decompress(packed).splitlines()[:100])
    parts = (row.get("messages") or [{"content": row["text"]}] for row in rows)
    return "\n\n".join(turn["content"] for turns in parts for turn in turns)


def write_windows(path: Path, model: str, text: str, count: int, length: int = 512) -> Path:
    """Write the first `count` windows of `text` as rows of token ids."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text[: count * length * 10], add_special_tokens=False, verbose=False).input_ids
    if len(ids) < count * length:
        raise SystemExit(f"the text for {path.name} is shorter than {count} x {length} tokens")
    return write_rows(path, [ids[i * length : (i + 1) * length] for i in range(count)])


def write_rows(path: Path, rows: list[list[int]]) -> Path:
    """Write rows of token ids, one to a line."""
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path
