import pytest
import tiny
import torch
from outputs import Recorder, divergence, files

from bitlathe.contracts import Sample
from bitlathe.hooks import hookimpl
from bitlathe_gptq import solver
from bitlathe_lathe import solver as lathe
from bitlathe_lathe._two_sided import _Band

DATA = {"dataset": tiny.token_rows(16), "nsamples": 16, "batch_size": 8}


def test_without_repair_it_is_gptq_where_no_residual_is_seen(saved, run):
    model = saved("gemma3_text")  # it normalises each branch before adding it
    plain, unrepaired = run(model, algo="gptq", damp=0), run(model, algo="lathe", repair=0, damp=0)
    assert files(plain.output)["model.safetensors"] == files(unrepaired.output)["model.safetensors"]


def textbook_target(weight, samples, repair, damp):
    parts = vars(samples[0]).items()
    joined = {
        k: torch.cat([vars(s)[k] for s in samples]).double() for k, v in parts if v is not None
    }
    sample, weight = Sample(**joined), weight.double()
    inputs, missing = sample.inputs, (sample.reference_inputs - sample.inputs) @ weight.T
    if sample.residual is not None:
        after = sample.reference_residual + sample.reference_inputs @ weight.T
        sizes = after.square().mean(1, keepdim=True).sqrt()
        inputs, missing = (
            inputs / sizes,
            (missing + sample.reference_residual - sample.residual) / sizes,
        )
    hessian = inputs.T @ inputs
    shares = hessian.diagonal().sqrt()
    hessian += torch.diag(damp * hessian.diagonal().mean() * shares / shares.mean())
    return weight + repair * missing.T @ inputs @ hessian.inverse()


def test_the_targets_follow_the_formula(saved, run, monkeypatch):
    samples, found, add, solve = [], [], lathe._Drift.add, solver.solve

    def seen(self, sample):
        samples.append(sample)
        add(self, sample)

    def checked(block, groups, targets, factor):
        weight = solver.stack_weights(groups)[0]
        repair = 0.3 if block.name.endswith(".0") else 0.6
        expected = textbook_target(weight, samples, repair, 0.2)
        found.append((targets[0], expected.float(), weight, samples[0].residual is not None))
        samples.clear()
        return solve(block, groups, targets, factor)

    monkeypatch.setattr(lathe._Drift, "add", seen)
    monkeypatch.setattr(solver, "solve", checked)
    run(saved(num_hidden_layers=3), algo="lathe", repair=0.3, bits=3)
    assert [has_residual for *_, has_residual in found] == [False, True] * 6
    for target, expected, weight, _ in found[1:]:  # the first stage inherits no error
        assert torch.dist(target, expected) < 0.01 * torch.dist(weight, expected)


def test_a_turn_takes_the_best_targets_given_the_rows_that_are_done():
    generator = torch.Generator().manual_seed(0)
    gradients, errors = (torch.randn(40, 12, generator=generator) for _ in range(2))
    band, errors = _Band(gradients.T @ gradients, errors[:12], 0), errors[:12]
    hessian = band.lower @ band.lower.T
    best = torch.linalg.solve(hessian[:8, :8], hessian[:8, 8:] @ errors[band.rows[8:]])
    torch.testing.assert_close(band.shift(0, 8, errors), best, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "options", "most"),
    [
        ("llama", {"bits": 3}, 1),
        ("llama", {"scheme": "NVFP4A16"}, 1),
        ("gpt2", {"asym": True}, 1),
        ("qwen3_moe", {}, 1.15),  # most of its error is the experts', which are rounded as before
    ],
)
def test_weighing_the_outputs_helps(family, options, most, saved, run):
    plain, both = (
        divergence(run(saved(family), algo="lathe", two_sided=flag, **options, **DATA))
        for flag in (False, True)
    )
    assert both < most * plain


def test_output_hessians_follow_a_steps_rescaling(llama, run):
    seen = []

    class Spy:
        @hookimpl(tryfirst=True)
        def bitlathe_quantize_block(self, block):
            name = f"{block.name}.mlp.up_proj"
            (hessian,), weight = block.output_hessians[name], block.layers[name].weight
            seen.append(hessian.diagonal())
            seen.append(weight)

    for steps in ([], ["smoothquant"]):
        run(llama, algo="lathe", two_sided=True, steps=steps, listeners=[Spy()])
    (diagonal, weight), (rescaled_diagonal, rescaled) = seen[:2], seen[4:6]
    shrunk = (weight / rescaled)[:, 0]  # by row, up to the first column's own factor
    assert shrunk.std() > 0.01 * shrunk.mean()
    ratios = rescaled_diagonal / diagonal / shrunk.square()
    assert ratios.std() < 1e-3 * ratios.mean()


def test_weighing_the_outputs_resumes_to_the_same_bytes(llama, run, tmp_path):
    options = {"algo": "lathe", "two_sided": True}
    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path / "out", listeners=[Recorder(stop_after=1)], **options)
    assert files(run(llama, tmp_path / "out", **options).output) == files(
        run(llama, **options).output
    )


@pytest.mark.parametrize("algo", ["gptq", "lathe"])
def test_experts_that_are_solved_in_parts_come_out_the_same(algo, saved, run, monkeypatch):
    together = run(saved("qwen3_moe"), algo=algo)
    monkeypatch.setattr("bitlathe_gptq._batches._CPU_PART_ELEMENTS", 1)
    apart = run(saved("qwen3_moe"), algo=algo)
    assert divergence(apart) == pytest.approx(divergence(together), rel=0.02)
