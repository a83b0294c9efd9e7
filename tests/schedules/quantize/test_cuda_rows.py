"""The GPU's row kernel, with a formula before it, and with a scale that is found, given, or not needed."""

import math

import pytest
import torch
from support import FORMATS, HOPPER, assert_same_floats, blocks_per_sm, encoding, kernels_of, torch_quantize

from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import CastRows, Quantize
from tvm_fp8.schedules.core.formula import GPU_OPERATIONS, OPERATIONS, Draft, Source


def formula_of(write, k, dtype="float32"):
    draft = Draft()
    write(draft, draft.load(Source("x", dtype, k)))
    return draft.formula()


@pytest.mark.parametrize("k", [11008, 14336, 16384])
def test_two_blocks_of_long_rows_share_an_sm(k, tmp_path):
    op, target = Quantize(k, "bfloat16", encoding()), resolve_target(HOPPER)
    for_many_rows = op.variants(target)[-1]
    (code,) = kernels_of(build(op.function([for_many_rows]), target), "sm_90a", tmp_path)
    assert blocks_per_sm(code, for_many_rows.knobs["threads"]) >= 2


def layer_norm(draft, x):
    k = draft.steps[x].source.width
    normal = draft.normalize(draft.do("add", x, draft.load(Source("residual", "float16", k))), 1e-5, True)
    draft.do("multiply", normal, draft.load(Source("weight", "float32", k, is_shared=True)), dtype="bfloat16")


def gelu(draft, x):
    draft.activate("gelu", x)


def one_plus(name):
    return lambda draft, x: draft.do("add", draft.number(1), draft.do(name, x))


def run(op, variant, target=None, **inputs):
    """Gives the outputs, which have a spare row that must stay as it was."""
    m = len(inputs["x"])
    spare = {
        name: torch.ones(shape, device="cuda").to(getattr(torch, dtype))
        for name, (shape, dtype) in op.operands(m + 1).items()
        if name in op.outputs
    }
    tensors = inputs | {name: each[:m] for name, each in spare.items()}
    build(op.function([variant]), target or resolve_target("cuda"))(*map(tensors.get, op.unit_operands))
    assert all((each[m:].float() == 1).all() for each in spare.values())
    return [tensors[name].cpu() for name in spare]


def test_a_gpu_takes_short_ways_that_leave_the_key_alone():
    def names(write, operations):
        return [step.op for step in formula_of(write, 8).steps_with(operations).values()]

    assert names(gelu, GPU_OPERATIONS) == ["load", "gelu"]
    assert formula_of(gelu, 8).key == "multiply+erf+add" and "erf" in names(gelu, OPERATIONS)
    assert names(one_plus("tanh"), GPU_OPERATIONS) == ["load", "one_plus_tanh"]
    assert names(one_plus("exp"), GPU_OPERATIONS) == ["load", "number", "exp", "add"]


def test_a_warp_takes_a_narrow_row_with_no_barrier(tmp_path):
    op = Quantize(768, "bfloat16", encoding(), formula_of(layer_norm, 768, "bfloat16"), keeps_values=True)
    target = resolve_target(HOPPER)
    (code,) = kernels_of(build(op.function(op.variants(target)[-1:]), target), "sm_90a", tmp_path)
    assert "BAR" not in code and code.count("LDG.E") == code.count("LDG.E.128") > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("write", "reference", "allowed"),
    [
        (gelu, lambda x: x / 2 * torch.erfc(-x / math.sqrt(2)), lambda x: 2**-21 * x.abs() + 2**-126),
        (one_plus("erf"), lambda x: torch.erfc(-x), lambda _: 2**-20),
        (one_plus("tanh"), lambda x: 1 + x.tanh(), lambda _: 2**-21),
    ],
)
def test_each_short_way_against_float64(write, reference, allowed):
    """Over every 256th float32."""
    x = torch.arange(-(2**31), 2**31, 256, device="cuda").int().view(torch.float32).view(-1, 1024)
    op = CastRows(1024, "float32", None, formula_of(write, 1024), keeps_values=True)
    (got,), x = run(op, op.variants(resolve_target("cuda"))[-1], x=x), x.cpu().double()
    assert torch.equal(got.isnan(), x.isnan())
    assert ((got - reference(x)).abs() <= allowed(x))[x.isfinite()].all()
    assert got[x == math.inf] == reference(x[x == math.inf]) and got[x == -math.inf] == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_a_static_scale_gives_the_codes_of_a_division(name):
    op, dtype = CastRows(1032, "float32", encoding(name, "tensor")), getattr(torch, name)
    x = torch.randint(-(2**31), 2**31, (301, 1032)).int().view(torch.float32)
    x[0, :4] = torch.tensor([0.0, -0.0, math.inf, -math.inf])
    kernel = build(op.function(op.variants(resolve_target("cuda"))), resolve_target("cuda"))
    ties = torch.arange(256, dtype=torch.uint8).view(dtype).float().unfold(0, 2, 1).mean(1)
    for scale in torch.tensor([1e-41, 3e-20, 0.0123, 1.0, 7e19, 3e38]).split(1):
        x[1, : len(ties)], got = ties * scale, torch.empty(x.shape, dtype=dtype, device="cuda")
        kernel(x.cuda(), scale.cuda(), got)
        limit = torch.finfo(dtype).max
        assert_same_floats(got.float().cpu(), (x / scale.expand_as(x)).clamp(-limit, limit).to(dtype).float())


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "arch"), [(8, None), (768, None), (1000, None), (4104, None), (1000, "sm_80")])
def test_a_norm_in_every_config(k, arch, older_gpu):
    formula, target = formula_of(layer_norm, k, "bfloat16"), older_gpu(arch)
    shapes = {"x": (133, torch.bfloat16), "residual": (133, torch.float16), "weight": (1, torch.float32)}
    inputs = {name: torch.randn(m, k, dtype=dtype, device="cuda") + 1 for name, (m, dtype) in shapes.items()}
    x, residual, weight = (each.cpu().double() for each in inputs.values())
    expected = torch.nn.functional.layer_norm(x + residual, [k], weight[0])
    alone = CastRows(k, "bfloat16", None, formula, keeps_values=True)
    op = alone if arch else Quantize(k, "bfloat16", encoding(), formula, keeps_values=True)
    for variant in op.candidates(target):
        *quantized, values = run(op, variant, target, **inputs)
        torch.testing.assert_close(values.double(), expected, rtol=2**-8, atol=2**-18)
        for got, wanted in zip(quantized, torch_quantize(values), strict=False):
            assert torch.equal(got.float(), wanted.float())
