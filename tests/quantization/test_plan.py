"""The planner alone, with a study whose answers are known, and then under the four entry points."""

import random

import numpy as np
import pytest
import torch
from support import python
from tiny_models import tiny

import tvm_fp8 as fp8
from tvm_fp8.importers.torch.export import MainOutput, import_torch
from tvm_fp8.importers.torch.sources import open_source
from tvm_fp8.model.importing import Data, import_program
from tvm_fp8.quantization.layers import LayerSpec
from tvm_fp8.quantization.plan import make_plan
from tvm_fp8.quantization.recipe import NAMED, scheme_of
from tvm_fp8.quantization.study import Study
from tvm_fp8.quantization.weights import Prequantized


class Additive(Study):
    """A model whose error is the sum of its quantized layers' costs. A cost of None is never reached."""

    def __init__(self, costs):
        super().__init__()
        self.costs, self.runs = costs, 0

    def can_measure(self, spec):
        return spec.name in self.costs

    def largest_inputs(self, specs):
        return [self.costs[spec.name] and spec.shape[1] for spec in specs]

    def sensitivities(self, layers):
        return {name: cost for name, cost in self.costs.items() if cost is not None}

    def _measure_quality(self, layers):
        self.runs += 1
        return {"kl_divergence": sum(self.costs[layer.spec.name] for layer in layers)}


def test_the_first_reason_that_holds_is_the_one_reported():
    flags = {"is_head": True, "is_shared": True}
    specs = [
        LayerSpec("skip.a", obstacle="it has hooks", **flags),
        LayerSpec("skip.b", **flags),
        LayerSpec("c", **flags),
        LayerSpec("d", is_shared=True),
        LayerSpec("e"),
    ]
    plan = make_plan(fp8.Recipe(exclude="skip.*"), specs)
    assert [layer.reason.split()[-1] for layer in plan[:4]] == ["hooks", "'skip.*'", "alone", "weight"]
    assert [layer.scheme for layer in plan] == [None] * 4 + [scheme_of(fp8.Recipe())]
    with_head = make_plan(fp8.Recipe(exclude="skip.*", head=True), specs)
    assert [bool(layer.scheme) for layer in with_head] == [False, False, True, True, True]


def test_a_stored_layer_keeps_its_scheme_and_scale():
    stored = Prequantized(scheme_of(NAMED["static"]), fp8.quantize(np.ones((2, 2), np.float32)), 0.25)
    (layer,) = make_plan(fp8.Recipe(), [LayerSpec("head", is_head=True, stored=stored)], Additive({}))
    assert (layer.scheme, layer.input_scale) == (stored.scheme, 0.25)


def test_layers_of_one_name_share_the_larger_static_scale():
    specs = [LayerSpec("a", (1, 448)), LayerSpec("b", (1, 112)), LayerSpec("a", (1, 896))]
    plan = make_plan(NAMED["static"], specs, Additive({"a": 1, "b": 1}))
    assert [layer.input_scale for layer in plan] == [2, 0.25, 2]


def test_what_was_not_measured_stays_wide_where_a_promise_needs_it():
    specs = [LayerSpec(name, (1, 1)) for name in ("seen", "unknown", "unreached")]
    costs = {"seen": 1, "unreached": None}
    assert all(layer.scheme for layer in make_plan(fp8.Recipe(), specs, Additive(costs)))
    plan = make_plan(fp8.Recipe(), specs, Additive(costs), budget=2)
    assert [layer.reason for layer in plan] == ["", *["its error could not be measured"] * 2]
    plan = make_plan(NAMED["static"], specs[:2], Additive(costs))
    assert [layer.reason for layer in plan] == ["", "its input was not calibrated"]
    with pytest.raises(ValueError, match="never reaches unreached"):
        make_plan(NAMED["static"], specs, Additive(costs))


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_keeps_the_fewest_layers_in_few_runs(seed):
    draw = random.Random(seed)
    costs = {f"layer{index}": draw.random() for index in range(draw.randint(1, 60))}
    budget, study = draw.uniform(min(costs.values()), 1.2 * sum(costs.values())), Additive(costs)
    plan = make_plan(fp8.Recipe(), [LayerSpec(name) for name in costs], study, budget)
    cheapest = sorted(costs, key=costs.get)
    fit = np.searchsorted(np.cumsum([costs[name] for name in cheapest]), budget, "right")
    assert {layer.spec.name for layer in plan if layer.scheme} == set(cheapest[:fit])
    assert study.quality(plan)["kl_divergence"] <= budget and study.runs <= len(costs).bit_length() + 1


def test_the_planner_needs_no_torch():
    code = """
from tvm_fp8 import Recipe
from tvm_fp8.quantization.plan import LayerSpec, make_plan
print(make_plan(Recipe(), [LayerSpec("a")])[0].scheme == make_plan(Recipe(), [LayerSpec("b")])[0].scheme)
"""
    assert python(code, without=["torch"]).stdout == "True\n"


IDS = torch.randint(99, (4, 24), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny("square").save_pretrained(path := tmp_path_factory.mktemp("original"))
    return path


@pytest.fixture(scope="module")
def imported():
    source = open_source(tiny("square"), None)
    return import_torch(source, MainOutput(source))


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        (fp8.Recipe(head=True), {}),
        (fp8.Recipe(weights=(128, 128), activations=(1, 128), exclude=["*mlp*", "*lm_head*"]), {}),
        (fp8.Recipe(weights="tensor", activations="tensor", static=True, head=True), {"calibration": IDS}),
        (fp8.Recipe(activations=None), {"calibration": IDS, "budget": 0.001}),
    ],
    ids=["head", "exclude", "static", "budget"],
)
def test_the_four_entry_points_follow_one_plan(recipe, options, folder, imported, tmp_path):
    def lines(report, names=None):
        weighted = (layer for layer in report.layers if layer.shape)
        return {
            (names or {}).get(x.name, x.name): (x.quantized, x.note, x.shape, x.bytes_after) for x in weighted
        }

    expected = fp8.torch.quantize_(tiny("square"), recipe, **options)
    assert len(expected.layers) == 8 and any(layer.quantized for layer in expected.layers)
    assert fp8.torch.quantize_checkpoint(folder, tmp_path / "out", recipe, **options) == expected
    compiled = import_program(folder, recipe, Data(**options, check=False), progress=False).program.report
    assert lines(compiled) == lines(expected)
    if "budget" in options:  # which quantize_module does not take
        assert any("kept as it is" in layer.note for layer in expected.layers)
        return
    data = {"calibration": [(IDS, torch.ones_like(IDS))]} if options else {}
    report = fp8.quantize_module(imported.module, recipe, **data)[1]
    assert lines(report, imported.naming.layers) == lines(expected)


def test_a_graphs_static_scale_covers_every_layer_that_shares_the_weight():
    module, x = (
        torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(2))),
        torch.ones(2, 16),
    )
    module[0].weight = module[1].weight = torch.nn.Parameter(4 * torch.eye(16))
    model = fp8.compile_model(module, "static", "llvm", example_inputs=x, calibration=x, progress=False)
    torch.testing.assert_close(model(x), 16 * x)
