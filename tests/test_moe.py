import json

import pytest
import tiny
import torch
from outputs import edit_tensors, packed_layers, tensors

import bitlathe
from bitlathe_gptq import _solve

LEAVES = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("family", "format", "mixture", "leaves", "router"),
    [
        ("qwen3_moe", "auto_round", "mlp", LEAVES, "gate"),
        ("mixtral", "auto_round", "block_sparse_moe", LEAVES, "gate"),
        ("mixtral", "compressed_tensors", "block_sparse_moe", ("w1", "w2", "w3"), "gate"),
        ("granitemoe", "auto_round", "block_sparse_moe", LEAVES, "router.layer"),
    ],
)
def test_names_on_disk(family, format, mixture, leaves, router, saved, run):
    output, prefix = run(saved(family), format=format).output, f"model.layers.1.{mixture}"
    experts = {name for name in packed_layers(output) if name.startswith(prefix)}
    assert experts == {f"{prefix}.experts.{e}.{leaf}" for e in range(4) for leaf in leaves}
    key = f"{prefix}.{router}.weight"
    assert torch.equal(tensors(output)[key], tensors(saved(family))[key])
    assert f'"{prefix}.{router}"' in (output / "config.json").read_text()


def test_a_fused_source_gives_the_same_experts(saved, run, tmp_path):
    fused = tiny.save(tiny.build("qwen3_moe"), tmp_path / "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors(fused)
    outputs = [tensors(run(source, algo="gptq").output) for source in (fused, saved("qwen3_moe"))]
    torch.testing.assert_close(*outputs, atol=0, rtol=0)


def test_shared_experts_are_quantized_and_their_gate_is_not(saved):
    plan = bitlathe.plan(saved("qwen3_next"))
    layers = {layer.spec.name.removeprefix("model.layers.0.mlp."): layer for layer in plan.layers}
    assert layers["shared_expert.gate_proj"].scheme
    assert layers["shared_expert_gate"].reason == layers["gate"].reason == "a router or expert gate"


@pytest.mark.parametrize(
    "options", [{"algo": "gptq"}, {"algo": "lathe"}, {"algo": "autoround", "iters": 4}]
)
def test_an_expert_without_tokens_is_rounded_and_reported(options, run, tmp_path):
    model = tiny.build("gpt_oss")
    model.model.layers[0].mlp.router.bias[3] = -1e4
    source = tiny.save(model, tmp_path / "source")
    result = run(source, **options)
    idle = "model.layers.0.mlp.experts.3"
    report = json.loads((result.output / "bitlathe.json").read_text())["report"]
    assert report["tokens_per_expert"][idle] == 0
    assert sum(report["tokens_per_expert"].values()) == 2 * 2 * 8 * 48  # blocks, choices, tokens
    (rounded,) = (layers for note, layers in report["notes"].items() if "without data" in note)
    assert rounded == [f"{idle}.{leaf}" for leaf in LEAVES]
    ours = bitlathe.load(result.output, device="cpu").model.layers[0].mlp.experts.down_proj[3]
    original = model.model.layers[0].mlp.experts.down_proj[3]
    assert (ours - original).norm() < 0.12 * original.norm()


def test_the_number_of_sweeps_does_not_grow_with_the_experts(saved, run, monkeypatch):
    sweeps, sweep = [], _solve._sweep
    monkeypatch.setattr(_solve, "_sweep", lambda *args: sweeps.append(len(args[1])) or sweep(*args))
    for experts in (8, 128):
        sweeps.clear()
        run(saved("qwen3_moe", num_experts=experts, num_hidden_layers=1), algo="gptq")
        assert sweeps == [1, 1, experts, experts]


def test_one_expert_left_in_float_on_insistence(saved, run, readers):
    result = run(saved("granitemoe"), ignore=["layers.0.*.experts.2"], force=True)
    stored = tensors(result.output)["model.layers.0.block_sparse_moe.experts.2.down_proj.weight"]
    fused = tensors(saved("granitemoe"))["model.layers.0.block_sparse_moe.output_linear.weight"]
    assert torch.equal(stored, fused[2])
    assert readers.fault(result) is None


def test_without_the_adapter_the_plan_says_what_is_missed(saved):
    notes = bitlathe.plan(saved("mixtral"), disable=["moe"]).notes
    assert any("no installed adapter describes them" in note for note in notes)


def test_a_missing_expert_is_an_error(run, tmp_path):
    source = tiny.save(tiny.build("qwen3_moe"), tmp_path / "source")
    edit_tensors(source, lambda stored: stored.pop("model.layers.1.mlp.experts.2.up_proj.weight"))
    with pytest.raises(bitlathe.errors.ModelError, match=r"layers\.1\.mlp\.experts"):
        run(source)
