"""Real models' shapes, with every width and the sequences' length divided by 32.

The numbers of batches, experts and runs of columns are the real ones, and bytes shrink by 32^2.
Groups keep a real size, so that scales keep their share of the bytes.
"""

from collections import Counter

import pytest
import tiny
from outputs import Recorder

from bitlathe import hooks
from bitlathe._engine import runner, samples, stacks
from bitlathe.contracts import _panels
from bitlathe_gptq import _batches, _hessian, _solve

SCALE = 32
GB = 1e9 / SCALE**2
COMMON = {"head_dim": 4, "num_hidden_layers": 2, "num_key_value_heads": 8}
SHAPES = {
    "8B": {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 32},
    "70B": {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 64},
    "30B-A3B": {
        "family": "qwen3_moe",
        "hidden_size": 64,
        "moe_intermediate_size": 24,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
}
ELEMENT_COUNTS = [
    (_batches, "_CUDA_BATCH_ELEMENTS"),
    (_panels, "_LARGEST_JOINED"),
    (_panels, "_JOINED_ELEMENTS"),
]


def scale_down_constants(monkeypatch):
    bands, solve = _hessian._bands, _solve._solve_alike

    def scaled_bands(size):
        return [(start // SCALE, stop // SCALE) for start, stop in bands(size * SCALE)]

    for module, name in ELEMENT_COUNTS:
        monkeypatch.setattr(module, name, getattr(module, name) // SCALE**2)
    monkeypatch.setattr(stacks, "_TRIFLING_HEIGHT", stacks._TRIFLING_HEIGHT // SCALE)
    monkeypatch.setattr(samples, "_WORTHWHILE_TOKENS", (512 // SCALE, 2048 // SCALE))
    monkeypatch.setattr(_hessian, "_bands", scaled_bands)
    monkeypatch.setattr(_solve, "_solve_alike", lambda *a: solve(*a[:-2], a[-2] // SCALE, a[-1]))


@pytest.fixture
def quantize(run, tmp_path, monkeypatch):
    scale_down_constants(monkeypatch)

    def on_the_card(shape, algo, config=None, **options):
        config = COMMON | SHAPES[shape] | (config or {})
        model = tiny.build(**config, vocab_size=128_256 // SCALE).bfloat16()
        data = {"dataset": tiny.token_rows(128, 64), "nsamples": 128, "seqlen": 2048 // SCALE}
        options |= {} if algo == "rtn" else data
        options |= {
            "group_size": -1 if shape == "30B-A3B" else 64,
            "format": "compressed_tensors",
            "force": True,
        }
        options |= {"iters": 2} if algo == "autoround" else {}
        return run(tiny.save(model, tmp_path / "source"), algo=algo, device="cuda", **options)

    return on_the_card


@pytest.mark.parametrize(
    ("shape", "algo", "free", "has_bfloat16"),
    [
        ("8B", "lathe", 15, False),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [
                ("8B", "lathe", 15, True),
                ("8B", "lathe", 79, True),
                ("8B", "gptq", 79, True),
                ("8B", "autoround", 15, True),
                ("8B", "autoround", 79, True),
                ("70B", "lathe", 23, True),
                ("70B", "gptq", 23, True),
                ("30B-A3B", "lathe", 23, True),
                ("30B-A3B", "lathe", 79, True),
                ("30B-A3B", "rtn", 23, True),
                ("30B-A3B", "autoround", 23, True),
            ]
        ),
    ],
)
def test_it_fits_and_the_plan_knows_the_peak(shape, algo, free, has_bfloat16, card, quantize):
    card.reset(free * GB, has_bfloat16)
    plan = quantize(shape, algo, listeners=[heard := Recorder()]).plan
    assert not any("ran out of memory" in notice for notice in heard.notices)
    assert plan.peak_device_memory / GB == pytest.approx(card.peak / GB, rel=0.2)


@pytest.mark.long
def test_lathe_takes_each_batch_through_a_block_once_for_each_model(quantize, monkeypatch):
    units, call = [], runner.Runner.call
    monkeypatch.setattr(runner.Runner, "call", lambda *a: units.append(a[1]) or call(*a))
    quantize("8B", "lathe")
    assert units.count("model.layers.1") == 2 * 16 + 1  # and one to trace it


@pytest.mark.parametrize(
    "algo",
    [
        "lathe",
        *(pytest.param(algo, marks=pytest.mark.long) for algo in ("rtn", "gptq", "autoround")),
    ],
)
def test_more_experts_cost_few_more_launches_and_waits(algo, card, quantize):
    def cost_of_a_block(experts):
        marks = []

        class Marker:
            @hooks.hookimpl(tryfirst=True)
            def bitlathe_quantize_block(self):
                marks.append(Counter(card.counts))

        quantize("30B-A3B", algo, {"num_experts": experts}, listeners=[Marker()])
        return marks[1] - marks[0]

    few, many = cost_of_a_block(16), cost_of_a_block(128)
    assert many["launches"] <= min(1.5 * few["launches"], 30_000)
    assert many["waits"] <= min(1.5 * few["waits"], 300)
