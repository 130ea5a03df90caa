"""One real model, from the Hub to other projects' readers."""

from itertools import islice

import torch
import transformers
from readers import logit_error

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
    # Over thirty blocks, bfloat16 alone moves the logits about as far as the usual limit allows.
    model = bitlathe.load(result.output, device="cpu")
    exact = model(ids).logits
    rounding = logit_error(model.bfloat16()(ids).logits.float(), exact)
    assert [readers.fault(each, ids, rounding) for each in (result, *result.others)] == [None] * 2
    assert bitlathe.evaluate(result.output, nsamples=1, device="cpu").kl_divergence < 0.2


def test_the_built_in_corpus_fills_the_gpu_default():
    sequences = Encoder(*opened(MODEL, runnable=False)).sequences(DataSource(), 2048)
    assert [s["input_ids"].numel() for s in islice(sequences, 128)] == [2048] * 128
