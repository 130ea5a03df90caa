"""One real model, from the Hub to other projects' readers."""

from itertools import islice

import pytest
import torch
import transformers

import bitlathe
from bitlathe._data.batches import Encoder
from bitlathe._data.sources import DataSource
from bitlathe._plan.job import prepare_job

MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 0.2), ({"algo": "gptq", "format": "auto_gptq", "actorder": "dynamic"}, 0.4)],
    ids=["defaults", "gptq"],
)
def test_smollm2(options, most, tmp_path, readers):
    result = bitlathe.quantize(MODEL, tmp_path, nsamples=4, quiet=True, device="cpu", **options)
    assert len(result.plan.quantized) == 210
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = torch.tensor(
        [tokenizer("The lathe is a machine tool that turns a piece of wood.").input_ids]
    )
    assert readers.fault(result, ids) is None
    assert bitlathe.evaluate(tmp_path, nsamples=2, device="cpu").kl_divergence < most


def test_the_built_in_corpus_fills_the_gpu_default():
    job = prepare_job(MODEL, {}, runnable=False)
    job.model.files.download(weights=False)
    sequences = Encoder(job.model, job.plugins, False).sequences(DataSource(), 2048)
    assert [s["input_ids"].numel() for s in islice(sequences, 128)] == [2048] * 128
