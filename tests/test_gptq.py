"""The tuned GPTQ against the textbook one."""

from collections import Counter

import pytest
import tiny
import torch
from outputs import divergence

import bitlathe
from bitlathe._engine import runner
from bitlathe.contracts import GridLimits, Scheme


def textbook_gptq(weight, inputs, scheme, actorder, damp):
    """Algorithm 1 of the paper in float64, with the inverse and no blocking."""
    hessian = inputs.double().T @ inputs.double()
    columns = len(hessian)
    order = torch.arange(columns)
    if actorder != "none":
        order = hessian.diagonal().argsort(descending=True)
    members = order if actorder == "dynamic" else torch.arange(columns)
    groups = scheme.grouped(weight[:, members])
    grid = GridLimits(lowest_zero=1).cover(groups.amin(-1), groups.amax(-1), scheme)
    group_of = members.argsort() // scheme.group_width(columns)

    hessian += damp * hessian.diagonal().mean() * torch.eye(columns)
    upper = torch.linalg.cholesky(torch.linalg.inv(hessian[order][:, order]), upper=True)
    pending, result = weight.double()[:, order], torch.empty_like(weight)
    for step, column in enumerate(order):
        scale, zero = grid.scales[:, group_of[column]], grid.zeros[:, group_of[column]].double()
        code = ((pending[:, step] / scale).round() + zero).clamp(0, scheme.max_code)
        result[:, column] = scale * (code - zero)
        error = (pending[:, step] - result[:, column]) / upper[step, step]
        pending[:, step:] -= error[:, None] * upper[step, step:]
    return result


def layer_inputs(model, names):
    seen = {}
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0].flatten(0, 1)})
        )
    model(tiny.token_rows())
    return seen


@pytest.mark.parametrize(
    ("actorder", "scheme", "block_size", "sequential"),
    [
        ("none", Scheme(4, 32), 128, True),
        ("static", Scheme(4, 32), 24, True),
        ("static", Scheme(2, -1, False), 1, True),
        ("dynamic", Scheme(3, 32, False), 32, True),
        ("static", Scheme(3, 32), 128, False),
    ],
    ids=str,
)
def test_codes_equal_the_textbooks(actorder, scheme, block_size, sequential, llama, run):
    result = run(
        llama,
        algo="gptq",
        observer="minmax",
        format="auto_gptq",
        actorder=actorder,
        bits=scheme.bits,
        group_size=scheme.group_size,
        asym=not scheme.symmetric,
        block_size=block_size,
        true_sequential=sequential,
        damp=0.02,
    )
    source, ours = tiny.build(), bitlathe.load(result.output, device="cpu")
    # In stages, a layer sees all before it quantized; otherwise only the blocks before its own.
    witness = bitlathe.load(result.output, device="cpu")
    if not sequential:
        witness.model.layers[1].load_state_dict(source.model.layers[1].state_dict())
    names = [spec.name for spec, _ in result.plan.quantized if spec.block == "model.layers.1"]
    for name, inputs in layer_inputs(witness, names).items():
        expected = textbook_gptq(source.get_submodule(name).weight, inputs, scheme, actorder, 0.02)
        # A near tie may round either way in float32, and takes the rest of its row with it.
        same_rows = torch.isclose(ours.get_submodule(name).weight, expected, atol=1e-6).all(1)
        assert same_rows.float().mean() > 0.93, name


@pytest.mark.parametrize(("algo", "passes"), [("gptq", 8 + 1), ("lathe", 2 * 8 + 1)])
def test_no_forward_work_is_repeated(algo, passes, llama, run, monkeypatch):
    """One pass per batch and stream, and one to learn the block's structure."""
    counts, apply = Counter(), runner.Runner._apply

    def counted(self, name, *args):
        counts[name] += 1
        return apply(self, name, *args)

    monkeypatch.setattr(runner.Runner, "_apply", counted)
    run(llama, algo=algo)
    assert (
        counts["model.layers.0.self_attn.q_proj"]
        == counts["model.layers.0.mlp.down_proj"]
        == passes
    )
    assert "lm_head" not in counts


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen3_moe", "llava"])
def test_each_algorithm_improves_on_the_last(family, saved, run):
    data = {"dataset": tiny.token_rows(64), "nsamples": 64, "batch_size": 16, "bits": 3}
    rounded = divergence(run(saved(family), bits=3, observer="mse"))
    gptq, lathe = (divergence(run(saved(family), algo=algo, **data)) for algo in ("gptq", "lathe"))
    assert lathe < gptq < rounded


@pytest.mark.parametrize("algo", ["gptq", "lathe"])
def test_eight_tokens_and_no_damping(algo, llama, run):
    result = run(llama, algo=algo, damp=0, dataset=tiny.token_rows(1, 8), nsamples=1, seqlen=8)
    assert any("damping was raised" in message for message in result.notes)
    assert divergence(result) < 1.5 * divergence(run(llama))


def test_duplicate_and_dead_columns(tmp_path, run):
    model = tiny.build()
    model.model.embed_tokens.weight[:, 1] = model.model.embed_tokens.weight[:, 0]
    model.model.layers[0].input_layernorm.weight[:3] = torch.tensor([1.0, 1.0, 0.0])
    result = run(tiny.save(model, tmp_path / "source"), algo="gptq", damp=0, bits=8)
    singular = [layers for message, layers in result.notes.items() if "singular" in message]
    assert singular == [["model.layers.0.self_attn.q_proj"]]
    name = "model.layers.0.self_attn.q_proj.weight"
    dead = bitlathe.load(result.output, device="cpu").get_parameter(name)[:, 2]
    torch.testing.assert_close(dead, model.get_parameter(name)[:, 2], atol=0.005, rtol=0)
