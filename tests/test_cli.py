import json
import subprocess
import sys

import pytest
from outputs import edit_tensors
from typer.testing import CliRunner

from bitlathe._cli.app import build_app
from bitlathe.errors import ModelError


def cli(*words):
    return CliRunner().invoke(build_app(), [str(word) for word in words])


@pytest.mark.parametrize("words", [["--help"], ["quantize", "--help"], ["plugins"]], ids=str)
def test_help_and_plugins_import_no_torch(words):
    command = [sys.executable, "-X", "importtime", "-m", "bitlathe", *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "bitlathe._cli.app" in imported
    assert not imported & {"torch", "transformers", "numba", "numpy"}
    assert ("gptq" if words != ["--help"] else "quantize") in done.stdout
    assert "\N{HORIZONTAL ELLIPSIS}" not in done.stdout


def test_quantize_then_eval_generate_and_verify(llama, tmp_path):
    output = tmp_path / "[bold]my out"
    flags = [
        "--algo",
        "GPTQ",
        "--nsamples",
        4,
        "--seqlen",
        64,
        "--no-true-sequential",
        "--damp",
        0.05,
    ]
    done = cli(
        "quantize", llama, "-o", output, *flags, "--asym", "--ignore", "layers.0", "--device", "cpu"
    )
    assert done.exit_code == 0, done.output
    for expected in (
        "4 bit asymmetric, groups of 64",
        "damp=0.05",
        "true_sequential=False",
        "256 tokens in 4 sequences of the built-in corpus",
        "Block 2 of 2, 0:00:00 left",
        f"from_pretrained('{output}'",
        f"bitlathe eval '{output}'",
    ):
        assert expected in done.stdout
    assert "KL divergence" in cli("eval", output, "--nsamples", 2, "--seqlen", 64).stdout
    assert cli("generate", output, "Hello", "--max-new-tokens", 8).stdout.strip()
    assert "Sound: 7 layers packed as auto_round" in cli("verify", output).stdout

    edit_tensors(output, lambda stored: stored.pop("model.norm.weight"))
    faulty = cli("verify", output)
    assert faulty.exit_code == 1 and "model.norm.weight is missing" in faulty.stderr


def test_plan_as_json(llama):
    plan = json.loads(cli("plan", llama, "--layer", "mlp:bits=8", "--json").stdout)
    groups = [(g["scheme"] and g["scheme"]["bits"], len(g["layers"])) for g in plan["groups"]]
    assert groups == [(4, 8), (8, 6), (None, 1)]
    assert plan["patterns"] == [{"pattern": "mlp", "matches": 6}]
    assert [runtime["loads"] for runtime in plan["runtimes"]] == [True] * 3


def test_a_plan_with_problems_is_shown_and_fails(llama):
    done = cli("plan", llama, "--ignore", "k_proj")
    assert done.exit_code == 1 and "qkv_proj" in done.stdout
    assert cli("plan", llama, "--ignore", "k_proj", "--force").exit_code == 0


def test_errors_go_to_stderr_without_a_traceback(tmp_path):
    done = cli("quantize", tmp_path, "-o", tmp_path / "out")
    assert (done.exit_code, done.stdout) == (1, "")
    assert done.stderr == f"Error: {tmp_path} has no config.json: pass a transformers model.\n"
    assert isinstance(cli("quantize", tmp_path, "-o", "out", "--debug").exception, ModelError)


def test_ctrl_c_says_how_to_resume(llama, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bitlathe._engine.run.quantize_blocks", interrupted)
    done = cli("quantize", llama, "-o", tmp_path / "out", "--algo", "rtn")
    assert done.exit_code == 130 and "same command" in done.stderr
