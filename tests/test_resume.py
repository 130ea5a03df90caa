"""An interrupted run goes on to the same bytes, and a finished one is never harmed."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
from outputs import Recorder, edit_json, edit_tensors, files

import bitlathe
from bitlathe._checkpoint.shards import Shards
from bitlathe.errors import ModelError, OutOfMemoryError, OutputError, PluginError
from bitlathe.hooks import hookimpl

ALGORITHMS = [
    {"algo": "rtn"},
    {"algo": "gptq", "actorder": "dynamic", "format": "auto_gptq", "group_size": 32},
    {"algo": "lathe", "lm_head": True},
    {"algo": "autoround", "iters": 4, "norm_bias_tuning": True},
    {"algo": "autoround", "iters": 4, "warm_start": True, "format": "compressed_tensors"},
]


def interrupt(run, model, output, after=1, **options):
    with pytest.raises(KeyboardInterrupt):
        run(model, output, listeners=[Recorder(after)], **options)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("options", ALGORITHMS, ids=str)
def test_the_same_command_resumes_to_the_same_bytes(options, family, saved, run, tmp_path):
    model = saved(family, **tiny.SERVED, num_hidden_layers=3)
    output, heard = tmp_path / "out", Recorder()
    interrupt(run, model, output, 2, **options)
    assert [path.name for path in output.iterdir()] == [".bitlathe-work"]
    run(model, output, listeners=[heard], **options)
    assert heard.resumed[:3] == [True, True, False]
    assert files(output) == files(run(model, **options).output)
    assert not (output / ".bitlathe-work").exists()


def test_scoring_an_unfinished_run_says_so(llama, run, tmp_path):
    interrupt(run, llama, tmp_path / "out")
    with pytest.raises(ModelError, match="is unfinished"):
        bitlathe.evaluate(tmp_path / "out")


@pytest.mark.parametrize(
    ("error", "ours", "words"),
    [
        (
            OSError(errno.ENOSPC, "No space left on device"),
            OutputError,
            "No space left.*same command",
        ),
        (MemoryError(), OutOfMemoryError, "--max-memory"),
    ],
)
def test_a_failure_in_the_middle_of_a_write(error, ours, words, llama, run, tmp_path, monkeypatch):
    write = Shards.write

    def failing(self, name, tensor, start=0):
        if name == "model.layers.1.mlp.up_proj.scales":
            write(self, name, tensor[:1] + 1)
            raise error
        write(self, name, tensor, start)

    with monkeypatch.context() as patch:
        patch.setattr(Shards, "write", failing)
        with pytest.raises(ours, match=words):
            run(llama, tmp_path / "out", algo="gptq")
    resumed = run(llama, tmp_path / "out", algo="gptq")
    assert files(resumed.output) == files(run(llama, algo="gptq").output)


def test_a_plugins_exception_is_named_and_survivable(llama, run, tmp_path):
    with pytest.raises(PluginError, match=r"listener Recorder.*ZeroDivisionError"):
        run(llama, tmp_path / "out", listeners=[Recorder(1, ZeroDivisionError())])
    assert files(run(llama, tmp_path / "out").output) == files(run(llama).output)


def test_a_crash_at_every_step_of_replacing_an_output(llama, run, tmp_path, monkeypatch):
    """config.json is absent, or else belongs to a whole checkpoint: the old or the new."""
    old, new = run(llama, bits=8, format="auto_gptq").output, files(run(llama).output)
    replace = Path.replace
    for fatal in range(1, 100):
        output, calls = shutil.copytree(old, tmp_path / f"try-{fatal}"), iter(range(1, 100))

        def crashing(self, target, calls=calls, fatal=fatal):
            replace(self, target)
            if next(calls) == fatal:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", crashing)
            try:
                run(llama, output, overwrite=True)
                break
            except KeyboardInterrupt:
                visible = {k: v for k, v in files(output).items() if not k.startswith(".")}
                assert "config.json" not in visible or visible in (files(old), new)
        run(llama, output, overwrite=True)
        assert files(output) == new
    assert fatal > 10


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"bits": 3}, r"bits \(was 4, now 3\)"),
        ({"damp": 0.5}, r"damp \(was 0.01, now 0.5\)"),
        ({"ignore": ["mlp"]}, "rules"),
        ({"dataset": tiny.token_rows(seed=1)}, "the calibration data"),
        ({}, "the model"),
    ],
)
def test_stale_state_is_refused_saying_what_changed(change, words, own_llama, run, tmp_path):
    output = tmp_path / "out"
    interrupt(run, own_llama, output, algo="gptq")
    before = files(output)
    if not change:
        edit_tensors(own_llama, lambda stored: stored["model.norm.weight"].add_(1))
    with pytest.raises(OutputError, match=f"changed since: {words}"):
        run(own_llama, output, algo="gptq", **change)
    assert files(output) == before
    run(own_llama, output, algo="gptq", overwrite=True, **change)
    assert files(output) == files(run(own_llama, algo="gptq", **change).output)


def test_an_upgrade_costs_no_finished_block(llama, run, tmp_path):
    interrupt(run, llama, tmp_path / "out")
    state, heard = tmp_path / "out/.bitlathe-work/state.json", Recorder()
    edit_json(state, lambda stored: stored["provenance"]["versions"].update(torch="2.8"))
    run(llama, tmp_path / "out", listeners=[heard])
    assert heard.resumed == [True, False]
    assert any("differ in versions" in notice for notice in heard.notices)


def test_state_of_another_version_is_refused(llama, run, tmp_path):
    interrupt(run, llama, tmp_path / "out")
    edit_json(tmp_path / "out/.bitlathe-work/state.json", lambda state: state.update(version=99))
    with pytest.raises(OutputError, match="version 99"):
        run(llama, tmp_path / "out")


def test_a_finished_output_and_unrelated_files_are_safe(llama, run, tmp_path):
    output = tmp_path / "out"
    output.mkdir()
    (output / "notes.txt").write_text("mine")
    before = files(run(llama, output).output)
    with pytest.raises(OutputError, match="--overwrite"):
        run(llama, output, bits=8)
    assert files(output) == before
    run(llama, output, bits=8, overwrite=True)
    assert (output / "notes.txt").read_text() == "mine"

    (tmp_path / "other").mkdir()
    (tmp_path / "other/tokenizer.json").write_text("mine")
    with pytest.raises(OutputError, match=r"already holds tokenizer\.json"):
        run(llama, tmp_path / "other")


def test_the_source_is_never_touched(own_llama, run, tmp_path):
    before = files(own_llama)
    (tmp_path / "link").symlink_to(own_llama)
    for output in (own_llama, own_llama / "inside", tmp_path / "link"):
        with pytest.raises(OutputError, match="source model's folder"):
            run(own_llama, output, overwrite=True)
    run(own_llama, algo="lathe")
    assert files(own_llama) == before


def test_a_second_run_into_the_same_folder_is_refused(llama, run, tmp_path):
    class Intruder:
        @hookimpl
        def bitlathe_block_finished(self):
            with pytest.raises(OutputError, match="Another run"):
                run(llama, tmp_path / "out", overwrite=True)

    assert files(run(llama, tmp_path / "out", listeners=[Intruder()]).output) == files(
        run(llama).output
    )


def test_the_disk_is_checked_first(llama, run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(OutputError, match="Cannot write"):
        run(llama, tmp_path / "file/out")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    heard = Recorder()
    with pytest.raises(OutputError, match=r"needs .* which has 1\.0 kB free"):
        run(llama, listeners=[heard])
    assert heard.resumed == []


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.long)])
def test_kill_9_at_random_moments(kills, saved, run, tmp_path):
    model, rng = saved(num_hidden_layers=8), random.Random(0)
    data = tmp_path / "rows.jsonl"
    data.write_text("\n".join(json.dumps(row) for row in tiny.token_rows().tolist()))
    script = (
        "import bitlathe, json, sys; bitlathe.quantize(*sys.argv[1:3], **json.loads(sys.argv[3]))"
    )
    landed = attempts = 0
    while landed < kills:
        options = {
            "device": "cpu",
            "report_samples": 0,
            **ALGORITHMS[(landed + 2) % len(ALGORITHMS)],
        }
        if options["algo"] != "rtn":
            options |= {"dataset": str(data), "nsamples": 8, "seqlen": 48, "blend": 0.25}
        started = time.monotonic()
        expected = files(run(model, **options).output)
        duration = time.monotonic() - started

        output = tmp_path / f"killed-{(attempts := attempts + 1)}"
        words = [sys.executable, "-u", "-c", script, model, output, json.dumps(options)]
        with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
            assert any(line.startswith("Block 1 ") for line in process.stdout)
            time.sleep(rng.uniform(0, duration))
            os.kill(process.pid, signal.SIGKILL)
        if (output / ".bitlathe-work/state.json").exists():
            landed += 1
            bitlathe.quantize(model, output, quiet=True, **options)
        assert {k: v for k, v in files(output).items() if not k.startswith(".")} == expected


@pytest.mark.parametrize("damaged", ["mlp.up_proj.qweight", "input_layernorm.weight", "header"])
def test_damaged_working_files_are_noticed_and_done_again(damaged, saved, run, tmp_path):
    model, output, heard = saved(num_hidden_layers=3), tmp_path / "out", Recorder()
    interrupt(run, model, output, 2, algo="gptq")
    zero_out(output, "header" if damaged == "header" else f"model.layers.0.{damaged}")
    run(model, output, algo="gptq", listeners=[heard])
    assert heard.resumed == [damaged == "header", True, False]
    assert files(output) == files(run(model, algo="gptq").output)


def test_damage_during_a_run_is_noticed(llama, run, tmp_path):
    class BadDisk:
        @hookimpl
        def bitlathe_block_finished(self):
            zero_out(tmp_path / "out", "model.layers.0.mlp.up_proj.qweight")

    with pytest.raises(OutputError, match="changed on disk: run the same command"):
        run(llama, tmp_path / "out", listeners=[BadDisk()])
    assert files(run(llama, tmp_path / "out").output) == files(run(llama).output)


def zero_out(output, name):
    with (output / ".bitlathe-work/checkpoint/model.safetensors").open("rb+") as file:
        size = int.from_bytes(file.read(8), "little")
        spans = {
            key: entry.get("data_offsets") for key, entry in json.loads(file.read(size)).items()
        }
        first, last = spans.get(name, (-size, 0))
        file.seek(8 + size + first)
        file.write(bytes(last - first))


def test_a_child_that_is_forked_after_a_run_can_run_too(llama, tmp_path):
    script = """
import multiprocessing, sys, torch, bitlathe
options = dict(algo="autoround", warm_start=True, iters=2, nsamples=2, seqlen=128, quiet=True)
def run(name):
    torch.ones(1 << 20).cumsum(0).exp()  # which starts OpenMP's threads
    bitlathe.quantize(sys.argv[1], f"{sys.argv[2]}/{name}", report_samples=0, **options)
run("parent")
child = multiprocessing.get_context("fork").Process(target=run, args=["child"])
child.start()
child.join()
sys.exit(child.exitcode)
"""
    env = os.environ | {"OMP_NUM_THREADS": "2", "NUMBA_NUM_THREADS": "2"}
    subprocess.run(
        [sys.executable, "-c", script, llama, tmp_path], env=env, check=True, timeout=300
    )
    assert bitlathe.verify(tmp_path / "child").problems == []
