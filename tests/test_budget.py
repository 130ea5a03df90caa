"""A size budget is kept, spent where it helps most, and saved as an ordinary recipe."""

import itertools
import re

import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from outputs import Recorder, divergence, edit_tensors, files

import bitlathe
from bitlathe.errors import PluginError, RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_fisher._knapsack import cheapest

DATA = {"dataset": tiny.token_rows(), "nsamples": 8, "seqlen": 48}


def schemes(result):
    return {spec.name: scheme for spec, scheme in result.plan.quantized}


@given(data=st.data())
def test_the_knapsack_equals_brute_force(data):
    item = st.tuples(st.integers(1, 40), st.integers(0, 100))
    menus = data.draw(st.lists(st.lists(item, min_size=1, max_size=4), min_size=1, max_size=4))
    budget = sum(min(menu)[0] for menu in menus) + data.draw(st.integers(0, 100))
    picked = [menu[pick] for menu, pick in zip(menus, cheapest(menus, budget), strict=True)]
    fitting = [c for c in itertools.product(*menus) if sum(size for size, _ in c) <= budget]
    assert tuple(picked) in fitting
    assert sum(loss for _, loss in picked) == min(sum(loss for _, loss in c) for c in fitting)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
def test_gradients_block_by_block_are_the_whole_models(family, saved, run):
    found, row = {}, tiny.token_rows(1)

    class Spy:
        @hookimpl(tryfirst=True)
        def bitlathe_measure_block(self, gradients):
            found.update(gradients(0))

    run(saved(family), target_bits=4, dataset=row, seqlen=48, max_memory=0, listeners=[Spy()])
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(family))
    with torch.enable_grad():
        logits = model(row).logits[0]
        draws = torch.rand(48, 1, generator=torch.Generator().manual_seed(0))
        labels = torch.searchsorted(logits.detach().softmax(-1).cumsum(-1), draws)[:, 0]
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    assert len(found) >= 8
    for name, gradient in found.items():
        expected = model.get_submodule(name).weight.grad
        assert gradient.dist(expected.T if family == "gpt2" else expected) < 1e-3 * expected.norm()


def test_bits_go_where_they_matter(own_llama, run):
    edit_tensors(own_llama, lambda stored: stored["model.layers.0.mlp.down_proj.weight"].mul_(0.01))
    options = {"format": "compressed_tensors"}
    chosen, uniform = (
        run(own_llama, target_bits=5, **options, **DATA),
        run(own_llama, group_size=32, **options),
    )
    assert 4.9 < chosen.plan.bits_per_weight <= 5 <= uniform.plan.bits_per_weight
    assert schemes(chosen)["model.layers.0.mlp.up_proj"].bits == 2
    assert divergence(chosen) < 0.6 * divergence(uniform)


def test_a_calibrated_run_counts_only_the_error_that_gptq_leaves(own_llama, run):
    def make_channels_alike(stored):
        table = stored["model.embed_tokens.weight"]
        table.copy_(table[:, :1] + 0.05 * table)

    class Spy:
        @hookimpl(tryfirst=True)
        def bitlathe_allocate(self, losses):
            heard.append(max(losses["model.layers.0.self_attn.v_proj"].values()))

    edit_tensors(own_llama, make_channels_alike)
    heard = []
    for algo in ("rtn", "gptq"):
        run(own_llama, algo=algo, target_bits=4, listeners=[Spy()], **DATA)
    assert 0 < heard[1] < 0.2 * heard[0]


def test_a_calibrated_budget_takes_experts(saved, run):
    result = run(
        saved("qwen3_moe"), algo="gptq", format="compressed_tensors", target_bits=5.5, **DATA
    )
    assert 5 < result.plan.bits_per_weight <= 5.5 and len(result.plan.schemes) > 1


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("format", ["auto_round", "auto_gptq", "compressed_tensors"])
def test_readers_load_it_and_its_recipe_repeats(format, family, saved, run, readers):
    result = run(saved(family), format=format, target_bits=5.5, **DATA)
    assert len(result.plan.schemes) > 1 and not result.plan.fused_conflicts
    assert not any(runtime.refusal for runtime in result.plan.runtimes[:2])
    assert readers.fault(result) is None
    repeated = run(saved(family), recipe=result.output)
    assert files(repeated.output)["model.safetensors"] == files(result.output)["model.safetensors"]


def test_the_users_rules_and_runtimes_win(llama, served_llama, run):
    rules = {"layer": ["layers.0.mlp:bits=2"], "ignore": ["o_proj"], "group_size": 32}
    chosen = schemes(run(llama, target_bits=6, **rules, **DATA))
    assert chosen["model.layers.0.mlp.up_proj"].bits == 2 and len(chosen) == 12
    assert {scheme.group_size for scheme in chosen.values()} == {32}
    narrow = run(served_llama, target_bits=6, format="compressed_tensors", runtime="sglang", **DATA)
    assert {scheme.bits for scheme in narrow.plan.schemes} == {4, 8}


def test_an_impossible_budget_names_the_smallest(llama, run):
    with pytest.raises(RecipeError, match="smallest possible") as refusal:
        bitlathe.plan(llama, target_size="10kB")
    bits, size = re.search(r"-bits (\S+), or --target-size (\S+)\.", str(refusal.value)).groups()
    assert {scheme.bits for scheme in run(llama, target_bits=bits, **DATA).plan.schemes} == {2}
    output = run(llama, target_size=size, **DATA).output
    assert (output / "model.safetensors").stat().st_size <= float(size.removesuffix("MB")) * 1e6
    with pytest.raises(RecipeError, match="smallest possible"):
        bitlathe.plan(llama, target_bits=float(bits) - 0.02)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_bits": 4, "bits": 4}, "only one of"),
        ({"runtime": "vLLM"}, "need --target-bits"),
        ({"target_bits": 4, "runtime": "llama.cpp"}, "not among"),
        ({"target_bits": 4, "layer": "layers:bits=4,group_size=32"}, "nothing to choose"),
    ],
)
def test_refusals(options, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, **options)


def test_a_resumed_run_does_not_measure_again(llama, run, tmp_path):
    options, heard = {"algo": "lathe", "target_bits": 3.5}, Recorder()
    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path / "out", listeners=[Recorder(1)], **options)
    with pytest.raises(bitlathe.BitlatheError, match=r"budget \(was 3.5 bits.*, now 4 bits.*\)"):
        run(llama, tmp_path / "out", algo="lathe", target_bits=4)
    resumed = run(llama, tmp_path / "out", listeners=[heard], **options)
    assert not any("Measuring" in notice for notice in heard.notices)
    assert files(resumed.output) == files(run(llama, **options).output)


def test_an_allocator_that_overspends_is_caught(install, llama, run):
    code = """
class Plugin(Base):
    @hookimpl
    def bitlathe_measure_block(self):
        return {}

    @hookimpl
    def bitlathe_allocate(self, choices):
        return [max(choice.sizes, key=choice.sizes.get) for choice in choices]

MANIFEST = AllocatorManifest(**ABOUT)
"""
    install("allocator", "greedy", code)
    with pytest.raises(PluginError, match=r"allocator 'greedy'.*over the budget"):
        run(llama, target_bits=4, allocator="greedy", **DATA)


def test_the_measuring_outlives_an_interrupt_in_the_first_block(llama, run, tmp_path):
    class CtrlC:
        @hookimpl(tryfirst=True)
        def bitlathe_quantize_block(self):
            raise KeyboardInterrupt

    options, heard = {"target_bits": 3.5, **DATA}, Recorder()
    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path / "out", listeners=[CtrlC()], **options)
    resumed = run(llama, tmp_path / "out", listeners=[heard], **options)
    assert not any("Measuring" in notice for notice in heard.notices)
    assert files(resumed.output) == files(run(llama, **options).output)
