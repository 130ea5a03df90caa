"""One real model, from the Hub to other projects' readers."""

from itertools import islice

import torch
import transformers

import bitlathe
from bitlathe._data.batches import Encoder
from bitlathe.contracts import DataSource
from bitlathe.testing._bench import opened

MODEL = "HuggingFaceTB/SmolLM2-135M"


def test_smollm2(tmp_path, readers):
    formats = "auto_round,auto_gptq"
    options = {"nsamples": 4, "report_samples": 0, "quiet": True, "device": "cpu"}
    result = bitlathe.quantize(MODEL, tmp_path, format=formats, **options)
    assert len(result.plan.quantized) == 210
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.output)
    ids = torch.tensor([tokenizer("The lathe is a machine tool that turns wood.").input_ids])
    assert [readers.fault(each, ids) for each in (result, *result.others)] == [None, None]
    assert bitlathe.evaluate(result.output, nsamples=1, device="cpu").kl_divergence < 0.2


def test_the_built_in_corpus_fills_the_gpu_default():
    sequences = Encoder(*opened(MODEL, runnable=False)).sequences(DataSource(), 2048)
    assert [s["input_ids"].numel() for s in islice(sequences, 128)] == [2048] * 128
