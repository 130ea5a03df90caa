"""Adapters with random values, made by PEFT, and the model that bitlathe merges from one."""

import copy
import functools

import huggingface_hub
import pytest
import tiny
import torch
import transformers

from bitlathe._checkpoint.load import fill
from bitlathe._model.files import Access
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.source import open_files, open_model
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins, always_on

# PEFT imports bitsandbytes, which on some CPUs would look for a kernel on the Hub.
with pytest.MonkeyPatch.context() as patch:
    patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    import bitsandbytes  # noqa: F401
    import peft

IDS = tiny.token_rows(2, 24)
TIED = {"tie_word_embeddings": True}


def load(folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    return tiny.auto_class(config).from_pretrained(folder, **options)


def train(model, size=0.05, name="default", **settings):
    """PEFT's model, after a random step."""
    torch.manual_seed(0)
    # PEFT edits the lists that it is given.
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"], **copy.deepcopy(settings)}
    return step(peft.get_peft_model(model, peft.LoraConfig(**settings), name), size)


def step(tuned, size=0.05):
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.add_(size * torch.randn_like(parameter))
    return tuned.eval()


def fine_tune(base, folder, **settings):
    """Saves an adapter. Returns PEFT's model."""
    tuned = train(load(base), **settings)
    tuned.save_pretrained(folder)
    return tuned


@functools.cache
def _adapters():
    return Plugins(always_on(Catalog(), ["adapter"], []))


def source_files(source, lora=None):
    return open_files(source, Access(), _adapters(), lora=lora)


def float_model(source, lora=None):
    """What bitlathe quantizes, in float32."""
    model = open_model(source_files(source, lora), _adapters(), runnable=True)
    skeleton = build_skeleton(model.files, _adapters(), runnable=True)
    return fill(skeleton, model, torch.device("cpu"))


def assert_runs_as(expected, source, lora=None, ids=IDS):
    """`expected` is a model, or its logits."""
    logits = expected if torch.is_tensor(expected) else expected(input_ids=ids).logits
    torch.testing.assert_close(float_model(source, lora)(ids).logits, logits, atol=3e-4, rtol=3e-4)
