import json
import os
import subprocess
import sys

import pytest
import tiny
import torch
from outputs import edit_tensors
from typer.testing import CliRunner

import bitlathe
from bitlathe._cli.app import build_app
from bitlathe._cli.habits import translate_flags
from bitlathe.errors import ModelError


def cli(*words):
    return CliRunner().invoke(build_app(), translate_flags([str(word) for word in words]))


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


def test_plan_as_json(served_llama):
    plan = json.loads(cli("plan", served_llama, "--layer", "mlp:bits=8", "--json").stdout)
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

    monkeypatch.setattr("bitlathe._jobs.quantize.quantize_blocks", interrupted)
    done = cli("quantize", llama, "-o", tmp_path / "out", "--algo", "rtn")
    assert done.exit_code == 130 and "same command" in done.stderr


def test_an_auto_round_command_line(llama, tmp_path):
    words = f"--model {llama} --output_dir={tmp_path}/a_b --scheme W3A16G32 --iters 2 --nsamples 2"
    more = "--ignore_layers layers.0.mlp,o_proj --batch_size 2 --seqlen 32 --device_map cpu --json"
    done = cli("quantize", *words.split(), *more.split())
    result = json.loads(done.stdout)
    recipe = result["plan"]["recipe"]
    assert result["output"] == f"{tmp_path}/a_b"
    assert (recipe["algorithm"], recipe["bits"], recipe["group_size"]) == ("autoround", 3, 32)
    assert len(result["weight_errors"]) == 14 - 3 - 2
    assert "W4A16" in cli("plan", llama, "--scheme", "W4A4").stderr


def test_convert_then_compare_as_json(llama, run, tmp_path):
    fine, coarse, other = run(llama, bits=8).output, run(llama, bits=2).output, tmp_path / "other"
    converted = json.loads(
        cli("convert", fine, "-o", other, "--format", "auto_gptq", "--json").stdout
    )
    assert converted["format"] == json.loads(cli("verify", other, "--json").stdout)["format"]
    words = ["eval", fine, other, coarse, "--nsamples", 2, "--seqlen", 32]
    first, second, third = (
        row["kl_divergence"] for row in json.loads(cli(*words, "--json").stdout)
    )
    assert first == second < third / 10
    assert f"{third:.4f}" in cli(*words).stdout
    assert {"kind": "packer", "name": "gguf"}.items() <= next(
        row for row in json.loads(cli("plugins", "--json").stdout) if row["name"] == "gguf"
    ).items()


def test_shell_completion():
    asked = {
        "_BITLATHE_COMPLETE": "complete_bash",
        "COMP_WORDS": "bitlathe plan --act",
        "COMP_CWORD": "2",
    }
    command = [sys.executable, "-m", "bitlathe"]
    assert subprocess.check_output(command, env=os.environ | asked, text=True).split() == [
        "--actorder"
    ]


def test_a_local_harness_task(llama, run, tmp_path):
    rows = [{"question": f"{n} + 1 =", "choices": [str(n + 1), "x"], "label": 0} for n in range(4)]
    (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (path := tmp_path / "sums.yaml").write_text(json.dumps(task))
    output = run(llama).output
    done = cli("eval", output, "--tasks", path, "--json")
    assert done.exit_code == 0, done.stderr

    model, tokenizer, right = bitlathe.load(output, device="cpu"), tiny.tokenizer(), 0
    for row in rows:
        logits = model(torch.tensor([tokenizer(row["question"] + " ").input_ids])).logits[0, -1]
        right += int(logits[tokenizer.convert_tokens_to_ids(row["choices"])].argmax()) == 0
    assert json.loads(done.stdout)[0]["tasks"]["sums"]["acc"] == right / 4
    assert "no effect with --tasks" in cli("eval", output, "--tasks", path, "--seqlen", 8).stderr


def test_other_habits():
    words = ["--device_map", "1", "--fp_layers", "", "--format=gguf:q8_0,auto_gptq", "--", "--a_b"]
    assert translate_flags(words) == [
        "--device",
        "cuda:1",
        "--format",
        "gguf,auto_gptq",
        "--scheme=W8A16",
        "--",
        "--a_b",
    ]


def test_checking_a_plugin(install):
    assert cli("plugins", "check", "minmax").exit_code == 0
    install("observer", "idle", "Plugin = Base\nMANIFEST = ObserverManifest(**ABOUT)")
    done = cli("plugins", "check", "idle")
    assert done.exit_code == 1 and "does not implement bitlathe_observe" in done.stdout


@pytest.mark.parametrize("module", ["typer", "torch._C", "transformers"])
def test_ctrl_c_during_the_imports_shows_no_traceback(module, llama, tmp_path):
    script = f"""
import os, runpy, signal, sys
class CtrlC:
    def find_spec(self, name, *_):
        if name == {module!r}:
            os.kill(os.getpid(), signal.SIGINT)
sys.meta_path.insert(0, CtrlC())
runpy.run_module("bitlathe", run_name="__main__")
"""
    command = [sys.executable, "-c", script, "quantize", llama, "-o", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


def test_the_plan_names_the_data_and_checks_it(llama, tmp_path):
    path = tmp_path / "rows.jsonl"
    missing = cli("plan", llama, "--dataset", path)
    assert missing.exit_code == 1 and "does not exist" in missing.stderr
    path.write_text('{"text": "a"}')
    assert f"tokens of {path}" in cli("plan", llama, "--dataset", path).stdout


@pytest.mark.parametrize(
    ("flag", "name", "advice"),
    [
        ("--format", "awq", " Did you mean 'auto_awq'?"),
        ("--format", "compressed-tensor", " Did you mean 'compressed_tensors'?"),
        ("--format", "bnb", ""),
        ("--algo", "nosuch", ""),
    ],
)
def test_advice_on_an_unknown_plugin(flag, name, advice, llama):
    assert cli("plan", llama, flag, name).stderr.endswith(f").{advice}\n")


@pytest.mark.parametrize("flag", ["--scheme", "--bits", "--format", "--output"])
def test_a_flag_with_one_value_is_refused_twice(flag, llama, tmp_path):
    done = cli("quantize", llama, "-o", tmp_path / "out", flag, "4", flag, "8")
    assert done.exit_code == 2 and "given twice" in " ".join(done.stderr.replace("│", "").split())


@pytest.mark.parametrize(
    ("platform", "folder", "word"),
    [
        ("linux", "my out", "'my out/model.gguf'"),
        ("win32", r"C:\models\out", r"C:\models\out/model.gguf"),
        ("win32", r"C:\R&D\my out", r'"C:\R&D\my out/model.gguf"'),
    ],
)
def test_a_usage_line_quotes_a_path_as_the_systems_shell_does(platform, folder, word, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    runtime = bitlathe.contracts.Runtime("Some", None, "run {shell_folder}/model.gguf {{}}")
    assert runtime.usage_for(folder) == f"run {word} {{}}"


def test_the_summary_gives_a_containers_real_size(llama, run):
    result = run(llama, format="gguf")
    assert result.plan.output_bytes == (result.output / "model.gguf").stat().st_size
