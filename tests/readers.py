"""Other projects' readers, each in a process of its own."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch

import bitlathe

ROOT = Path(__file__).resolve().parents[1]
# With GPTQModel installed, auto-round would borrow its kernels; apart, they are two witnesses.
READERS = {
    "auto_round": (Path(sys.executable), "auto_round.inference.convert_model"),
    "compressed_tensors": (Path(sys.executable), "compressed_tensors"),
    "gptqmodel": (ROOT / ".venv-gptqmodel/bin/python", "gptqmodel"),
    "both": (ROOT / ".venv-gptqmodel/bin/python", "gptqmodel"),
}


class Readers:
    def __init__(self, folder):
        self._folder, self._processes = folder, {}

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.communicate()

    def load(self, reader, folder, ids, as_auto_round=False):
        if reader not in self._processes:
            python, module = READERS[reader]
            if not python.exists():
                pytest.fail(f"{python} is missing: run the tests with `make test`")
            with (self._folder / f"{reader}.log").open("w") as log:
                self._processes[reader] = subprocess.Popen(
                    [python, ROOT / "tests/reader_process.py", module],
                    env={
                        **os.environ,
                        "TORCH_COMPILE_DISABLE": "1",
                        "EXTRA_SITE": site.getsitepackages()[0] * (reader == "both"),
                    },
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=self._folder,
                    text=True,
                )
        process, reply = self._processes[reader], self._folder / "reply.pt"
        reply.unlink(missing_ok=True)
        request = {"folder": str(folder), "input_ids": ids.tolist(), "reply": str(reply)}
        print(
            json.dumps({**request, "as_auto_round": as_auto_round}), file=process.stdin, flush=True
        )
        assert process.stdout.readline(), (self._folder / f"{reader}.log").read_text()[-2000:]
        return torch.load(reply)

    def fault(self, result, ids=None):
        """Load the result as its run says to. None if that gives our dequantized model's logits."""
        ids = tiny.token_rows(2, 24, seed=9) if ids is None else ids
        usage = next(r.usage for r in result.plan.runtimes if r.name == "transformers")
        borrowed = "AutoRoundConfig" in usage
        reader = "auto_round" if "auto-round" in usage.rpartition("#")[2] else result.format
        if "gptqmodel" in usage.rpartition("#")[2]:
            reader = "both" if reader == "auto_round" else "gptqmodel"
        reply = self.load(reader, result.output, ids, as_auto_round=borrowed)
        if problem := reply.get("error") or reply["missing_keys"]:
            return str(problem)[-1500:]
        expected = bitlathe.load(result.output, device="cpu")(input_ids=ids).logits
        errors = (reply["logits"] - expected).norm(dim=-1) / expected.norm(dim=-1)
        # Readers compute in 16 bits, which can flip a random router's choice for a few tokens.
        error = errors.quantile(0.75)
        is_bfloat16 = "bfloat16" in (result.output / "config.json").read_text()
        limit = 0.03 if is_bfloat16 or reader in ("gptqmodel", "both") else 0.01
        return None if error < limit else f"the logits are off by {error:.4f}"
