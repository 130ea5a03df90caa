import torch
from outputs import files

from bitlathe.contracts import Sample
from bitlathe_gptq import solver
from bitlathe_lathe import solver as lathe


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
