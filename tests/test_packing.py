"""The packers' bytes, against the formats' own definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from outputs import tensors

from bitlathe import hooks
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import Grid, GridLimits, QuantizedWeight, Scheme, pack_bits, unpack_bits
from bitlathe_auto_awq import tensors as awq

CONFIGS = [
    ("auto_gptq", {"checkpoint_format": "gptq"}),
    ("auto_gptq", {"checkpoint_format": "gptq_v2"}),
    ("auto_round", {"packing_format": "auto_round"}),
    ("auto_round", {"packing_format": "auto_round:auto_gptq"}),
    ("auto_round", {"packing_format": "auto_round:auto_awq"}),
    ("auto_awq", {}),
    ("compressed_tensors", {}),
    ("gguf", {}),
]


@given(bits=st.integers(1, 8), data=st.data())
def test_the_bit_stream_is_least_significant_first(bits, data):
    values = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=100))
    words = pack_bits(torch.tensor([values], dtype=torch.uint8), bits)
    stream = sum(value << (place * bits) for place, value in enumerate(values))
    expected = [(stream >> start) & 0xFFFFFFFF for start in range(0, len(values) * bits, 32)]
    assert [word & 0xFFFFFFFF for word in words[0].tolist()] == expected
    assert unpack_bits(words, bits, len(values))[0].tolist() == values


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_unpack_inverts_pack_for_all_that_a_packer_declares(name, config):
    packer = Catalog().get("packer", name)
    plugins, able = Plugins([packer]), packer.capabilities(config)
    limits = GridLimits(lowest_zero=able.lowest_zero)
    only_symmetric = config.get("packing_format") == "auto_round:auto_gptq"  # or it is refused
    symmetry = st.just(True) if only_symmetric or not able.asymmetric else st.booleans()

    @given(
        scheme=st.builds(
            Scheme,
            st.sampled_from(able.bits),
            st.sampled_from(able.group_sizes or [-1, 8, 32]),
            symmetry,
        ),
        rows=st.integers(1, 5).map(lambda n: n * able.shape_multiples[0]),
        columns=st.sampled_from([32, 64, 96]),
        regroup=st.booleans(),
        seed=st.integers(0, 2**16),
    )
    def check(scheme, rows, columns, regroup, seed):
        torch.manual_seed(seed)
        size, top = (rows, scheme.groups(columns)), scheme.max_code + 1
        span = (
            (scheme.midpoint, scheme.midpoint + 1) if scheme.symmetric else (able.lowest_zero, top)
        )
        grid = Grid(limits.round_scales(torch.randn(size)), torch.randint(*span, size).byte())
        index = torch.randperm(columns) % size[1] if regroup and able.group_index else None
        weight = QuantizedWeight(torch.randint(top, (rows, columns)).byte(), grid, scheme, index)
        shared = {"shape": (rows, columns), "scheme": scheme, "config": config}

        packed = plugins.call(hooks.bitlathe_pack, weight=weight, limits=limits, config=config)
        specs = plugins.call(hooks.bitlathe_describe_tensors, limits=limits, **shared)
        assert {k: (t.shape, t.dtype) for k, t in packed.items()} == {
            k: (spec.shape, spec.dtype) for k, spec in specs.items()
        }
        back = plugins.call(hooks.bitlathe_unpack, tensors=packed, **shared)
        assert torch.equal(back.codes, weight.codes)
        assert torch.equal(back.dequantize(), weight.dequantize())

    check()


@pytest.mark.parametrize(
    ("bits", "words"),
    [
        (2, [0x55555555]),
        (3, [0xDB6DB6DB, 0xB6DB6DB6, 0x6DB6DB6D]),
        (4, [0x77777777]),
        (8, [0x7F7F7F7F]),
    ],
)
def test_symmetric_gptq_zero_words(bits, words, llama, run):
    stored = tensors(run(llama, format="auto_gptq", bits=bits).output)
    row = stored["model.layers.0.mlp.up_proj.qzeros"][0].tolist()
    assert [word & 0xFFFFFFFF for word in row] == words * (len(row) // len(words))


def test_the_awq_nibble_order():
    codes = torch.arange(8, dtype=torch.uint8)[:, None]
    weight = QuantizedWeight(codes, Grid(torch.ones(8, 1), codes), Scheme(4, -1, False))
    assert awq.pack(weight)["qweight"].item() == 0x75316420
