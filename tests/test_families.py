"""Every supported family runs block by block exactly, and reloads through a real reader."""

from collections import defaultdict

import pytest
import tiny
import torch
from outputs import packed_layers, tensors
from readers import ROOT

import bitlathe
from bitlathe._evaluate import block_by_block
from bitlathe._plan.job import prepare_job

MULTIMODAL = ["gemma3", "llava", "qwen2_5_vl", "qwen3_vl_moe", "idefics3"]
FAMILIES = [*tiny.TEXT_FAMILIES, "gpt2", *MULTIMODAL]
FORMATS = ["auto_round", "auto_gptq", "compressed_tensors"]


@pytest.mark.parametrize("family", FAMILIES)
def test_block_by_block_equals_the_models_own_forward(family, saved, tmp_path):
    batches = [{"input_ids": tiny.token_rows(2, 24)}, {"input_ids": tiny.token_rows(2, 24, seed=1)}]
    batches += [tiny.image_batch(family)] if family in MULTIMODAL else []
    model = prepare_job(saved(family), {"algo": "gptq"}, runnable=True).model
    whole = tiny.build(family)
    ours = list(block_by_block(model, batches, torch.device("cpu"), tmp_path, defaultdict(list)))
    for logits, batch in zip(ours, batches, strict=True):
        torch.testing.assert_close(
            logits, whole(**batch, use_cache=False).logits, atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_it_exactly_when_the_plan_says_so(family, format, saved, run, readers):
    algo = "lathe" if format == "auto_round" else "rtn"
    result = run(saved(family), algo=algo, format=format, force=True)
    verdict = result.plan.runtimes[0]
    fault = readers.fault(result)
    assert (fault is None) == (verdict.refusal is None), fault or verdict.refusal

    rows = [line.split("|") for line in (ROOT / "docs/models.md").read_text().splitlines()]
    (row,) = (cells for cells in rows if len(cells) > 4 and f"`{family}`" in cells[1])
    documented = row[2 + FORMATS.index(format)].strip()
    borrowed = "AutoRoundConfig" in verdict.usage
    assert documented == ("no" if fault else "through auto-round" if borrowed else "yes")


@pytest.mark.parametrize("family", MULTIMODAL)
def test_towers_and_projectors_stay_as_they_are(family, saved, run):
    result = run(saved(family))
    source, output = tensors(saved(family)), tensors(result.output)
    towers = [name for name in source if any(w in name for w in ("vis", "projector", "connector"))]
    assert towers and all(torch.equal(source[name], output[name]) for name in towers)
    assert len(packed_layers(result.output)) == (32 if family == "qwen3_vl_moe" else 14)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "granitemoe", "mixtral", "llava"])
def test_load_at_8_bits_is_close_to_the_source(family, saved, run):
    ids = tiny.token_rows(2, 24)
    loaded = bitlathe.load(run(saved(family), bits=8).output, device="cpu")(input_ids=ids).logits
    source = tiny.build(family)(input_ids=ids).logits
    assert 0 < ((loaded - source).norm(dim=-1) / source.norm(dim=-1)).median() < 0.02
