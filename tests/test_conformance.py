"""Every first-party plugin passes its suite, and wrong ones fail it."""

import pytest
from strangers import ALGORITHM

from bitlathe._plugins.discovery import Catalog
from bitlathe.errors import PluginError
from bitlathe.testing import checks

OBSERVER = """
class Plugin(Base):
    @hookimpl
    def bitlathe_observe(self, weight, scheme, limits):
        low, high = scheme.grouped(weight).aminmax(dim=-1)
        return FAULT

MANIFEST = ObserverManifest(**ABOUT)
"""
PACKER = """
from bitlathe_auto_awq import MANIFEST as ORIGINAL
from bitlathe_auto_awq._packer import AutoAwq

class Plugin(AutoAwq):
    @hookimpl
    def bitlathe_write_config(self, plan):
        return super().bitlathe_write_config(plan) | {"quant_method": "own"}

    @hookimpl
    def bitlathe_read_config(self, document):
        return super().bitlathe_read_config(document | {"quant_method": "awq"})

able = dataclasses.replace(ORIGINAL.capabilities, FAULT)
MANIFEST = dataclasses.replace(ORIGINAL, **ABOUT, quant_method="own", capabilities=able)
"""
ADAPTER = """
class Plugin(Base):
    @hookimpl
    def bitlathe_describe_model(self, layout):
        spec = next(iter(layout.layers.values()))
        FAULT

MANIFEST = AdapterManifest(**ABOUT)
"""
LISTENER = """
class Plugin(Base):
    @hookimpl
    def bitlathe_checkpoint_staged(self, folder):
        FAULT

MANIFEST = ListenerManifest(**ABOUT)
"""
# This makes the KL about 1.7 times plain rounding's.
NOISE = (
    "for n, r in results.items(): results[n] = QuantizedWeight.nearest(block.layers[n].weight + "
    "0.85 * (block.layers[n].weight - r.dequantize()).flip(0), r.grid, r.scheme)"
)
SWEEP = "installed number type"
TAKE_ANY_TYPE = [p for p in Catalog().plugins if p.kind in ("algorithm", "observer", "step")]
CODE = {
    "algorithm": ALGORITHM,
    "observer": OBSERVER,
    "packer": PACKER,
    "adapter": ADAPTER,
    "listener": LISTENER,
}


@pytest.mark.parametrize("plugin", Catalog().plugins, ids=lambda plugin: plugin.name)
def test_first_party_plugins(plugin):
    suite = checks(plugin.name)
    assert len(suite) > 2
    for title, check in suite.items():
        if SWEEP not in title or plugin.name == "lathe":
            check()


@pytest.mark.long
@pytest.mark.parametrize("plugin", TAKE_ANY_TYPE, ids=lambda plugin: plugin.name)
def test_first_party_plugins_on_every_kind_of_number_type(plugin):
    (check,) = (check for title, check in checks(plugin.name).items() if SWEEP in title)
    check()


@pytest.mark.parametrize(
    ("kind", "fault", "title", "words"),
    [
        ("algorithm", "", "its manifest", "imports torch"),
        ("algorithm", "", "its options", "no description"),
        ("algorithm", "result.codes.random_(4)", "it does about as well", "its KL is"),
        ("algorithm", NOISE, "it does about as well", "its KL is"),
        ("algorithm", "layer.weight.mul_(2)", "it does about as well", "original weight"),
        ("algorithm", "result.codes[0].random_(16)", "it resumes", "bytes differ"),
        ("observer", "GridLimits().cover(low, high, scheme)", "its grids", "negative scales"),
        ("observer", "limits.cover(4 * low, 4 * high, scheme)", "its grids", "times min-max"),
        ("packer", "bits=(4, 8)", "every declared", "8 bit.* does not unpack"),
        ("packer", "group_index=True", "every declared", "does not unpack"),
        ("packer", "scale_dtype='float32'", "every declared", "does not unpack"),
        ("packer", "shape_multiples=(4, 32)", "every declared", "packer 'own' failed"),
        ("packer", "mixed_schemes=True", "its checkpoints", "faulty checkpoint"),
        ("adapter", "spec.shape = 3, 4", "its layers", "has shape"),
        (
            "adapter",
            "spec.weight = Slot(spec.weight.parameter, torch.clone)",
            "its layers",
            "copies",
        ),
        ("adapter", "layout.model.model.norm.variance_epsilon = 1", "the model still", "changed"),
        ("listener", "(folder / 'extra').touch()", "it adds only", "extra"),
    ],
)
def test_wrong_plugins_fail(kind, fault, title, words, install):
    install(kind, "own", CODE[kind].replace("FAULT", fault))
    (check,) = (check for name, check in checks("own").items() if name.startswith(title))
    with pytest.raises((AssertionError, PluginError), match=words):
        check()


def test_a_packer_that_decodes_through_another_table_fails(install):
    other = """
    @hookimpl
    def bitlathe_unpack(self, tensors, shape, scheme, config):
        class Warped(QuantizedWeight):
            def dequantize(self):
                return super().dequantize() * (1 + self.codes % 2 / 4)

        return Warped(**vars(tensors_of_awq.unpack(tensors, shape, scheme)))

able ="""
    code = PACKER.replace("\nable =", other).replace(", FAULT", "")
    install("packer", "own", "from bitlathe_auto_awq import tensors as tensors_of_awq\n" + code)
    with pytest.raises(PluginError, match="does not unpack to what was packed"):
        checks("own")["every declared scheme unpacks exactly"]()
