"""Other projects' readers, each in a process of its own."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch

import bitlathe
from bitlathe._checkpoint.load import materialize
from bitlathe._checkpoint.verify import open_to_run
from bitlathe._model.files import Access

ROOT = Path(__file__).resolve().parents[1]
# With GPTQModel installed, auto-round would borrow its kernels; apart, they are two witnesses.
GPTQMODEL_PYTHON = ROOT / ".venv-gptqmodel/bin/python"
_NO_EXPERTS = r"^missing keys:( \S+\.experts\.\w+)+$"
_NO_ROUTER = r"^missing keys:( \S+\.(gate|router)\.weight)+$"
_NOT_MERGED = "issues during automatic conversion of the weights"
_SILENT = "missing keys", "the logits are off"
STOP_KEY = "transformers_weights"
# For each reason that a packer gives for transformers' refusal, how an unstopped load fails.
SYMPTOMS = {
    "does not load packed experts": r"^missing keys:.*\.experts\.\w+",
    "no route to packed experts": r"^missing keys:( \S+\.(experts|\w+_linear)\.\w+)+$|off by",
    "fails as it sets up": "init_weight.*object has no attribute 'weight'",
    "cannot merge packed experts": _NO_EXPERTS,
    "cannot merge float experts": f"{_NOT_MERGED}|{_NO_EXPERTS}",
    "one symmetric scheme for all experts": _NOT_MERGED,
    "ignores rotations at run time": "the logits are off by",
    "drops the global scale": "the logits are off by",
    "cannot decode": f"{_NOT_MERGED}|{_NO_EXPERTS}|the logits are off by",
    "fails on packed embeddings": "'Embedding' object has no attribute 'weight'|is not an nn.Param",
    "does not load a packed router": _NO_ROUTER,
    "does not replace layers of class": r"^missing keys:( \S+\.weight)+$",
    "packed output layer or router": rf"^missing keys: lm_head\.weight$|{_NO_ROUTER}",
    "does not handle Conv1D": r"^missing keys:( \S+\.c_\w+\.weight)+$",
    "fails to set up Conv1D": r"c_proj\.weight.*Linear' object has no attribute 'weight'",
    "loads only Linear layers": r"replace_with_awq_linear.*'has_been_replaced'",
    # A layer of another width has other shapes; a float one is left with a random group index.
    "one scheme, on the same layers": r"ignore_mismatched_sizes|^missing keys: \S+g_idx|ret_idx",
    "does not replace layers like": r"^missing keys:( \S+\.weight)+$",
    "auto-round does not build": r"^missing keys:.*\.weight",
    "it cannot build": f"{_NOT_MERGED}|you can only have one to many",
    "forces 16 bits": "to have the same dtype",
    "leaves the buffer": "the logits are off by",
    "reads the weight of a packed layer": "object has no attribute 'weight'",
    "needs scales for the activations": r"^missing keys:( \S+\.scales)+$",
    "only if they are packed": r"^missing keys:( \S+\.experts\.\d+\.\S+)+$",
    "GPTQModel needs a group size": r"only supports `.*` group_size",
    "its kernels need a group size": r"only supports `.*` group_size|qGroupSize|data_type \+ str"
    r"|^missing keys:",
    "4-bit kernel needs --group-size": "expect qGroupSize to be",
}


def transformers_verdict(result):
    return next(runtime for runtime in result.plan.runtimes if runtime.name == "transformers")


def _as_batch(ids):
    return ids if isinstance(ids, dict) else {"input_ids": ids}


def expected_logits(output, ids, runtime):
    """Ours, with the experts' inputs in float if the plan says that the runtime leaves them so."""
    checkpoint = open_to_run(output, Access())
    if "it leaves the experts' inputs in float" in runtime.remarks:
        inputs = checkpoint.rounding.inputs
        checkpoint.rounding.inputs = {k: site for k, site in inputs.items() if ".experts." not in k}
    return materialize(checkpoint, torch.device("cpu"))(**_as_batch(ids), use_cache=False)[0]


@contextmanager
def without_the_stop(output):
    """Take the key that makes transformers raise out of config.json, for a while."""
    path = output / "config.json"
    text = path.read_text()
    path.write_text(json.dumps({k: v for k, v in json.loads(text).items() if k != STOP_KEY}))
    try:
        yield
    finally:
        path.write_text(text)


def llama_cpp(program, *words):
    """Run one of llama.cpp's programs. Returns all that it prints."""
    if not shutil.which(program):
        pytest.skip("llama.cpp is not on PATH")
    done = subprocess.run(
        [program, *words],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=120,
    )
    assert done.returncode == 0, done.stdout[-2000:]
    return done.stdout


def gguf_file(folder):
    (path,) = folder.glob("*.gguf")
    return path


def llama_cpp_error(output, prompt, scratch):
    """How far llama.cpp's logits after `prompt` are from ours, as a share of their norm."""
    saving = ["--save-logits", "--logits-output-dir", scratch]
    path = output if output.is_file() else gguf_file(output)
    llama_cpp("llama-debug", "-m", path, "-p", prompt, "-c", "256", "-t", "1", *saving)
    ids = np.fromfile(scratch / f"llamacpp-{path.stem}-tokens.bin", np.int32)
    theirs = torch.from_numpy(np.fromfile(scratch / f"llamacpp-{path.stem}.bin", np.float32))
    ours = bitlathe.load(output, device="cpu")(torch.tensor(ids)[None].long()).logits[0, -1]
    return theirs.dist(ours) / ours.norm()


def logit_error(logits, expected):
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    # Readers compute in 16 bits, which can flip a random router's choice for a few tokens.
    return float(errors.quantile(0.75))


class Readers:
    def __init__(self, folder):
        self._folder, self._processes = folder, {}

    def close(self):
        for process in self._processes.values():
            process.kill()
            process.communicate()

    def _log(self, packages):
        return self._folder / f"{packages}.log"

    def _start(self, packages):
        names = packages.split()
        python = GPTQMODEL_PYTHON if "gptqmodel" in names else Path(sys.executable)
        if not python.exists():
            pytest.fail(f"{python} is missing: run the tests with `make test`")
        needs_both = "gptqmodel" in names and "auto-round" in names
        environment = {
            **os.environ,
            "CUDA_VISIBLE_DEVICES": "",
            "TORCH_COMPILE_DISABLE": "1",
            "EXTRA_SITE": site.getsitepackages()[0] if needs_both else "",
        }
        with self._log(packages).open("w") as log:
            return subprocess.Popen(
                [python, ROOT / "tests/reader_process.py", *names],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self._folder,
                text=True,
            )

    def load(self, usage, ids):
        """Run a usage line as it is printed, with only the packages that it says to install."""
        call, _, packages = usage.rpartition("  # pip install ")
        if packages not in self._processes:
            self._processes[packages] = self._start(packages)
        process, reply = self._processes[packages], self._folder / "reply.json"
        reply.unlink(missing_ok=True)
        inputs = {name: tensor.tolist() for name, tensor in _as_batch(ids).items()}
        request = {"call": call, "inputs": inputs, "reply": str(reply)}
        print(json.dumps(request), file=process.stdin, flush=True)
        assert process.stdout.readline(), self._log(packages).read_text()[-2000:]
        return json.loads(reply.read_text())

    def fault(self, result, ids=None, rounding=0.0):
        """Load the result as its run says to. None if that gives our dequantized model's logits.

        `rounding` is how far the reader's own arithmetic may move them, beyond the usual.
        """
        ids = tiny.token_rows(2, 24, seed=9) if ids is None else ids
        runtime = transformers_verdict(result)
        reply = self.load(runtime.usage_for(str(result.output)), ids)
        if "error" in reply:
            return reply["error"][-1500:]
        if reply["missing_keys"]:
            return f"missing keys: {' '.join(reply['missing_keys'])}"
        expected = expected_logits(result.output, ids, runtime)
        error = logit_error(torch.tensor(reply["logits"]), expected)
        is_bfloat16 = "bfloat16" in (result.output / "config.json").read_text()
        is_bfloat16 |= "'bfloat16'" in runtime.usage and "auto-round" in runtime.usage
        limit = 0.03 if is_bfloat16 or "gptqmodel" in runtime.usage else 0.01
        return None if error < limit + rounding else f"the logits are off by {error:.4f}"

    def check_verdict(self, result, ids=None, rounding=0.0):
        """The result loads if its plan says so. Otherwise it raises, and for the plan's reason."""
        refusal, fault = transformers_verdict(result).refusal, self.fault(result, ids, rounding)
        if refusal is None:
            assert fault is None, fault
            return
        assert fault, f"it loads, though the plan says: {refusal}"
        assert not fault.startswith(_SILENT), f"nothing stops a wrong load: {fault}"
        if STOP_KEY in fault:
            assert refusal in fault
            with without_the_stop(result.output):
                fault = self.fault(result, ids, rounding)
            assert fault, f"it would load, though the plan says: {refusal}"
        (symptom,) = (symptom for reason, symptom in SYMPTOMS.items() if reason in refusal)
        assert re.search(symptom, fault, re.DOTALL), f"predicted: {refusal}\ngot: {fault}"
