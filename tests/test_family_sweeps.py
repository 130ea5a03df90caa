"""Every family of the sweep against the runtimes: what the plan says is what happens."""

import re
from collections import defaultdict

import pytest
import server_code
import sweep
import tiny
from readers import ROOT

import bitlathe
from bitlathe.errors import ModelError, RecipeError
from bitlathe_serving.rules import fused_names

pytestmark = pytest.mark.long
FAMILIES = [name for name, how in sweep.listed().items() if how in (sweep.WHOLE, sweep.PARTLY)]
# compressed_tensors runs alone, since it also packs the shapes that the others leave in float.
RUNS = ["auto_round,auto_gptq,auto_awq", "compressed_tensors"]
# Their attention scores are large even with random weights, so 16 bits move the logits further.
ROUNDING = {"cpmant": 0.05} | {name: 0.02 for name in FAMILIES if name.startswith("gemma4")}
# SGLang merges these only in a model that is not quantized.
MERGED_IN_FLOAT = {"fused_qkvbfg_a_proj", "fused_fg_b_proj"}
# Sets that no table of the servers shows under the names that the tiny model stores.
NOT_IN_TABLES = {
    "inkling_text": "the published models name these layers otherwise",
    "minicpm3": "they stay apart, and one scheme for both does no harm",
    "moss_transcribe_diarize": "vLLM finds the class of its language model at run time",
    "zaya": "vLLM merges them by a loop in its loader",
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def source(family, tmp_path_factory):
    return tiny.save(sweep.build(family), tmp_path_factory.mktemp(family))


@pytest.mark.parametrize("formats", RUNS)
def test_transformers_does_what_the_plan_says(formats, family, source, run, readers):
    result = run(source, format=formats, force=True, disable="report")
    for each in (result, *result.others):
        readers.check_verdict(each, rounding=ROUNDING.get(family, 0))


@pytest.mark.parametrize("format", ["gguf", "mlx"])
def test_a_family_that_a_formats_page_lacks_is_not_said_to_load(format, family, source):
    try:
        plan = bitlathe.plan(source, format=format, algo="rtn")
    except (ModelError, RecipeError):
        return
    config = plan.layout.model.config
    listed = re.findall(r"`([\w-]+)`", (ROOT / f"docs/{format}.md").read_text())
    is_listed = {family, config.model_type, config.get_text_config().model_type} & set(listed)
    assert is_listed or all(runtime.refusal for runtime in plan.runtimes)


def servers_sets(server, architecture, layers):
    """The server's sets of several layers, each with the name of its fused module."""
    sets = defaultdict(set)
    for fused, part in server_code.fused_parts(server, architecture):
        for spec in layers:
            for name in spec.spellings:
                if name.endswith(f".{part}"):
                    sets[name.removesuffix(part) + fused].add(spec)
    named = [(name.rpartition(".")[2], members) for name, members in sets.items()]
    return [(name, own) for name, own in named if len(own) > 1 and name not in MERGED_IN_FLOAT]


def test_the_fused_sets_are_the_servers(family, source):
    plan = bitlathe.plan(source, format="compressed_tensors", algo="rtn")
    architecture = type(plan.layout.model).__name__
    layers = [own.spec for own in plan.layers if own.spec.block and not own.spec.is_expert]
    served = [name for name in server_code.SERVERS if server_code.model_files(name, architecture)]
    theirs = [each for server in served for each in servers_sets(server, architecture, layers)]
    for fused, members in theirs:
        if not all(spec.float_reason for spec in members):
            assert len({spec.fused_into for spec in members}) == 1, f"{fused} is fused"
            names = {name.rpartition(".")[2] for spec in members for name in fused_names(spec)}
            assert fused in names, f"the layers of {fused} are fused as {names}"

    if not served or server_code.is_generic(architecture) or family in NOT_IN_TABLES:
        return
    ours = defaultdict(set)
    for spec in layers:
        if spec.fused_into and not spec.float_reason:
            ours[spec.fused_into].add(spec)
    for fused, members in ours.items():
        is_theirs = any(len(members & own) > 1 for _, own in theirs)
        assert len(members) == 1 or is_theirs, f"no server fuses {fused}"
