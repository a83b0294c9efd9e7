"""On a GPU, a real model's layer runs our kernels alone: no slice, cast or copy lies between them."""

import pytest
import torch
from support import HOPPER
from tiny_models import tiny
from tvm import ir

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.model.importing import Data, import_program
from tvm_fp8.quantization.recipe import NAMED
from tvm_fp8.relax import graph
from tvm_fp8.relax.lower import lower
from tvm_fp8.tuning.tasks import _Collector

RECIPES = NAMED | {
    "attention": fp8.Recipe(attention=True),
    "block": fp8.Recipe(weights=(16, 128), activations=(1, 128)),  # a taller block keeps tiny layers apart
}
LETTERS = {
    "Attention": "A",
    "Linear": "L",
    "Quantize": "Q",
    "CastRows": "C",
    "Rotary": "R",
    "StoreHeads": "S",
}
# From one attention up to the next, in an encoder or GPT-2. Llama adds R for its rotary embedding.
LAYERS = {
    **dict.fromkeys(("rowwise", "block", "mx"), "A Q L Q L Q L Q L"),
    "static": "A C L C L C L C L",
    "weight-only": "A L C L L C L",
    "attention": "A Q L Q L Q L Q L S S S",
}
QUICK = ("llama", "rowwise"), ("bert", "static"), ("gpt2", "weight-only")


def kernels(mod):
    """In the order of their calls: a letter for each of ours, and the names of TVM's."""
    collector = _Collector((), [])
    with collector.in_use():
        main = lower(mod, resolve_target(HOPPER))[0]["main"]
    ours = {f"tvm_fp8_kernel{nth}": type(op).__name__ for nth, (op, _) in enumerate(collector.wanted)}
    for call in graph.bindings_of(main).values():
        if isinstance(call, ir.Call) and isinstance(call.op, ir.GlobalVar):
            yield call.op.name_hint
        elif name := isinstance(call, ir.Call) and ours.get(getattr(call.op, "global_symbol", "")):
            yield LETTERS[name]


@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [
        pytest.param(architecture, recipe, marks=() if (architecture, recipe) in QUICK else pytest.mark.slow)
        for architecture in ("bert", "vit", "gpt2", "llama", "qwen")
        for recipe in LAYERS
    ],
)
def test_a_layer_runs_only_our_kernels(architecture, recipe):
    batch = torch.randn(2, 3, 16, 16) if architecture == "vit" else torch.randint(99, (2, 9))
    data = Data(calibration=[batch] if recipe == "static" else None, check=False, dtype="bfloat16")
    program = import_program(tiny(architecture), RECIPES[recipe], data, progress=False).program
    names = list(kernels(program.for_target(resolve_target(HOPPER))[0]))
    first, second = (nth for nth, name in enumerate(names) if name == "A")
    expected = LAYERS[recipe]
    if architecture in ("llama", "qwen"):
        expected = expected.replace("L S", "L R S") + " R" * (recipe != "attention")
    assert " ".join(names[first:second]) == expected
    assert not [name for name in names[second:] if "reshape" in name and not name.startswith("fused")]
