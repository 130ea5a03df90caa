"""The examples do what they say, from outside."""

import pytest
import tiny
import torch
from outputs import divergence, edit_tensors

import bitlathe
from bitlathe.testing import checks

pytestmark = pytest.mark.usefixtures("outsiders")
DATA = {"dataset": tiny.token_rows(64), "nsamples": 64, "seqlen": 48, "batch_size": 16}


@pytest.mark.parametrize("name", ["hqq", "codebook", "balance", "descent", "tiled"])
def test_it_conforms(name):
    for title, check in checks(name).items():
        if "installed number type" not in title:
            check()


@pytest.mark.long
@pytest.mark.parametrize("name", ["hqq", "balance", "descent"])
def test_it_serves_every_kind_of_number_type(name):
    (check,) = (check for title, check in checks(name).items() if "installed number type" in title)
    check()


def test_lathe_is_clearly_better_than_rounding_on_a_vendors_table(llama, run):
    plain = run(llama, format="codebook")
    assert str(plain.plan.main_scheme) == "4 bit nf4, groups of 64"
    assert divergence(run(llama, algo="lathe", format="codebook", **DATA)) < 0.7 * divergence(plain)


def test_the_table_is_the_published_one():
    from bitlathe_codebook import NF4

    assert NF4.levels[:2] == pytest.approx([-1, -0.6961928], abs=1e-6)
    assert NF4.levels[7:9] == pytest.approx([0, 0.0795803], abs=1e-6)


def test_hqq_lowers_its_norm_in_every_layer(llama, run):
    options = {"format": "codebook", "number_type": "affine"}
    tuned, plain = (
        bitlathe.load(run(llama, algo=algo, **options).output, device="cpu").state_dict()
        for algo in ("hqq", "rtn")
    )
    for name, weight in tiny.build().named_parameters():
        if "proj" in name:
            assert torch.dist(tuned[name], weight, 0.7) < torch.dist(plain[name], weight, 0.7)


def test_balancing_helps_where_a_few_inputs_are_large(own_llama, run):
    def enlarge(stored):
        for name in stored:
            if name.endswith("layernorm.weight"):
                stored[name][:3] *= 8

    edit_tensors(own_llama, enlarge)
    assert divergence(run(own_llama, steps="balance", **DATA)) < 0.8 * divergence(run(own_llama))
