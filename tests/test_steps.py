"""Steps rewrite, rescale and tune a model, and an algorithm may start from another's result."""

import json

import pytest
import tiny
import torch
from outputs import Recorder, files, tensors
from strangers import ALGORITHM
from test_cli import cli

import bitlathe
from bitlathe._checkpoint.staging import Staging
from bitlathe.errors import PluginError, RecipeError
from bitlathe.hooks import hookimpl

pytestmark = pytest.mark.usefixtures("outsiders")
DATA = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48, "batch_size": 4}
STEP = """
class Own(Options):
    factor: float = 2.0
    seed: int = 0  # a step's option may have the name of one of the core's

class Plugin(Base):
    @hookimpl
    def HOOK

MANIFEST = StepManifest(**ABOUT, options=Own, calibration="CALIBRATION", changes_output=CHANGES)
"""
SCRAMBLE = """bitlathe_rescale_block(self, block):
        draws = lambda link: torch.rand(len(link.channels), generator=block.generator)
        for link in block.links():
            block.note(f"{link.producer.removeprefix(block.name + '.')} > {len(link.consumers)}")
        return {link: 0.5 + draws(link) for link in block.links()}"""
# Multiplies the values by a factor, and divides the output projection by it.
SHIFT = """bitlathe_rewrite_parameter(self, name, read):
        if ".v_proj." in name or name.endswith("experts.down_proj") or name == "model.norm.weight":
            return read(name) * self.options.factor
        if name.endswith(("o_proj.weight", "lm_head.weight")):
            return read(name) / self.options.factor"""


@pytest.fixture
def step(install):
    def add(hook, calibration="inputs", name="own", changes_output=False):
        code = STEP.replace("HOOK", hook).replace("CALIBRATION", calibration)
        install("step", name, code.replace("CHANGES", str(changes_output)))

    return add


def logit_error(result, family):
    ids = tiny.token_rows(2, 24, seed=3)
    ours = bitlathe.load(result.output, device="cpu")(input_ids=ids).logits
    source = tiny.build(family)(input_ids=ids).logits
    return ((ours - source).norm(dim=-1) / source.norm(dim=-1)).median()


ATTENTION = {"input_layernorm > 3", "self_attn.v_proj > 1"}
DENSE = ATTENTION | {"post_attention_layernorm > 2", "mlp.up_proj > 1"}
# The second norm feeds the router, and each expert's gate and up.
ROUTED = ATTENTION | {"post_attention_layernorm > 9", "mlp.experts.3.up_proj > 1"}


@pytest.mark.parametrize(
    ("family", "links"),
    [
        ("llama", DENSE),
        ("qwen2", DENSE),
        ("gemma3_text", ATTENTION | {"pre_feedforward_layernorm > 2", "mlp.up_proj > 1"}),
        ("gpt2", {"ln_1 > 1", "attn.c_attn > 1", "ln_2 > 1"}),
        ("qwen3_moe", ROUTED),
        ("gpt_oss", ATTENTION | {"post_attention_layernorm > 9"}),
        ("llava", DENSE),
    ],
)
def test_links_are_found_and_folding_changes_no_logit(family, links, step, saved, run):
    step(SCRAMBLE)
    result = run(saved(family), steps=["own"], bits=8, force=True, **DATA)
    assert links <= result.notes.keys()
    assert logit_error(result, family) < 0.02
    before, after = tensors(saved(family)), tensors(result.output)
    first = next(k for k in before if k.endswith(("0.input_layernorm.weight", "0.ln_1.weight")))
    assert not before[first].allclose(after[first], rtol=0.1)


def test_a_reader_loads_a_rescaled_model_whose_experts_stay_in_float(step, saved, run, readers):
    step(SCRAMBLE)
    result = run(saved("qwen3_next"), steps="own", bits=8, ignore="experts", **DATA)
    assert logit_error(result, "qwen3_next") < 0.02
    assert readers.fault(run(saved(), steps="own", **DATA)) is None


def test_rewrites_chain_reach_the_output_and_need_no_data(step, llama, run):
    step(SHIFT, "none")
    result = run(llama, steps=["own", "own:factor=4"], bits=8, ignore="layers.1")
    before, after = tensors(llama), tensors(result.output)
    for name in ("model.norm.weight", "model.layers.1.self_attn.v_proj.weight"):
        assert after[name].equal(8 * before[name])
    assert after["lm_head.weight"].equal(before["lm_head.weight"] / 8)
    assert logit_error(result, "llama") < 0.02 and not result.calibration_tokens
    assert files(run(llama, recipe=result.output).output) == files(result.output)


def test_a_rewrite_reaches_experts_that_stay_in_float(step, saved, run):
    step(SHIFT, "none")
    with pytest.raises(RecipeError, match="'own' would move this model's outputs"):
        run(saved("qwen3_moe"), steps="own", ignore="experts")
    output = run(saved("qwen3_moe"), steps="own", ignore="experts", force=True).output
    name = "model.layers.0.mlp.experts.2.down_proj.weight"
    assert tensors(output)[name].equal(2 * tensors(saved("qwen3_moe"))[name])


def test_a_rewrite_may_not_part_tied_weights(step, saved, run):
    step(SHIFT, "none")
    with pytest.raises(PluginError, match="differently, and this model ties them"):
        run(saved(tie_word_embeddings=True), steps="own")


def test_the_network_runs_what_the_checkpoint_holds(step, saved, run):
    step(SCRAMBLE)
    step(
        "bitlathe_tune_model(self, network): "
        "torch.seen = dict(network.forward([3], network.floats))",
        name="b",
    )
    options = {"algo": "autoround", "iters": 3, "norm_bias_tuning": True, "lm_head": True}
    output = run(saved("qwen3_moe"), steps=["own", "b"], **options, **DATA).output
    expected = bitlathe.load(output, device="cpu")(DATA["dataset"]).logits[3]
    torch.testing.assert_close(vars(torch).pop("seen")[3], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("moment", ["a block", "the tuned grids", "a damaged journal"])
def test_steps_resume_to_the_same_bytes(moment, step, saved, run, tmp_path, monkeypatch):
    step(SHIFT, "none", changes_output=True)
    model, output = saved("qwen3_moe"), tmp_path / "out"
    options = {"algo": "lathe", "steps": ["own", "balance", "distill:passes=1"], **DATA}
    write, written = Staging.write_weights, []

    def crashing(self, unit, weights):
        write(self, unit, weights)
        written.append(unit)
        if len(written) == (3 if moment == "the tuned grids" else 2):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Staging, "write_weights", crashing)
        run(model, output, **options)
    if moment == "a damaged journal":
        (output / ".bitlathe-work/blocks/00000-rescalings.pt").write_bytes(b"")
    run(model, output, listeners=[heard := Recorder()], **options)
    assert heard.resumed == [moment != "a damaged journal", moment == "the tuned grids"]
    assert files(output) == files(run(model, **options).output)


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("rescale_block(self, block): return {block.links()[0]: torch.ones(3)}", "one scale for"),
        ("rescale_block(self, block): return {block.links()[0]: -torch.ones(64)}", "positive"),
        (
            "rescale_block(self, block): link = block.links()[0]; "
            "return {dataclasses.replace(link, consumers=link.consumers[:1]): 2 * torch.ones(64)}",
            "its scales change the output",
        ),
        ("rewrite_parameter(self): return torch.ones(3)", "must keep its shape"),
        (
            "tune_model(self, network): network.keep(lambda block: dataclasses.replace("
            "network.floats(block), scales=dict.fromkeys(network.schemes, torch.ones(1, 1))), 1)",
            "wrong shape",
        ),
        ("tune_model(self): 1 / 0", "ZeroDivisionError"),
        ("notice(self): ...", "none of a step's hooks"),
    ],
)
def test_a_wrong_step_is_named(hook, words, step, llama, run):
    step(f"bitlathe_{hook}")
    with pytest.raises(PluginError, match=f"step 'own' .*{words}"):
        run(llama, steps="own", **DATA)


def test_the_command_line(llama):
    words = ["plan", llama, "--algo", "rtn", "--step", "balance:strength=0.5", "--step", "distill"]
    assert "Step      balance strength=0.5\nStep      distill passes=2" in cli(*words).stdout
    refusals = {"balance:rounds=1": "rounds", "balance:strength": "a=1,b=2", "nosuch": "No step"}
    for given, cause in refusals.items():
        assert cause in cli("plan", llama, "--step", given).stderr


@pytest.mark.parametrize("name", ["step", "steps", "start", "number_type"])
def test_a_later_flag_gives_way_to_a_plugins_option(name, install, llama):
    install("algorithm", "own", ALGORITHM.replace("FAULT", "").replace("shrink", name))
    flag = "--" + name.replace("_", "-")
    plan = json.loads(cli("plan", llama, "--algo", "own", flag, "0.5", "--json").stdout)
    assert plan["recipe"]["options"][name] == 0.5
    assert bitlathe.plan(llama, algo="own", **{name: 0.5}).recipe.options[name] == 0.5
    assert "Step      balance" in cli("plan", llama, "--step", "balance").stdout
    assert bitlathe.plan(llama, algo="autoround", start="gptq").recipe.start == "gptq"


def test_an_algorithm_refines_anothers_result(llama, run):
    def weights(result):
        return files(result.output)["model.safetensors"]

    first = run(llama, algo="gptq", damp=0.1)
    options = {"algo": "autoround", "start": "gptq", "damp": 0.1}
    assert weights(run(llama, iters=0, **options)) == weights(first)
    refined = run(llama, iters=20, **options)
    assert weights(refined) != weights(first)
    assert weights(run(llama, recipe=refined.output, dataset=tiny.token_rows())) == weights(refined)
    with pytest.raises(RecipeError, match="'gptq' refines no other's result"):
        bitlathe.plan(llama, algo="gptq", start="rtn")


def test_gradients_go_through_the_code_between_blocks(llama, run):
    found, row = {}, tiny.token_rows(1)

    def put_code_between(model):
        model.model.layers[0].register_forward_hook(lambda _, __, output: 3 * output.tanh())

    class Spy:
        @hookimpl
        def bitlathe_describe_model(self, layout):
            put_code_between(layout.model)

        @hookimpl(tryfirst=True)
        def bitlathe_measure_block(self, gradients):
            found.update(gradients(0))

    run(llama, target_bits=4, dataset=row, seqlen=48, max_memory=0, listeners=[Spy()])
    put_code_between(model := tiny.build().requires_grad_())
    with torch.enable_grad():
        logits = model(row).logits[0]
        draws = torch.rand(48, 1, generator=torch.Generator().manual_seed(0))
        labels = torch.searchsorted(logits.detach().softmax(-1).cumsum(-1), draws)[:, 0]
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    for name, gradient in found.items():
        expected = model.get_submodule(name).weight.grad
        assert gradient.dist(expected) < 1e-3 * expected.norm(), name
    assert len(found) == 14
