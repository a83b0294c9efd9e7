"""`grouped_linear` against float64, for any grouping of the rows."""

import functools
import itertools

import numpy as np
import pytest
import torch
import tvm
from support import HOPPER, assert_grouped, encoding, kernels_of, needs_hopper, needs_sanitizer, sanitize

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import GroupedLinear
from tvm_fp8.runtime.grouped_linear import plan_grouped_linear

# Groups, N, K, and how x and w are held. Blocks of 128 rows span two groups where N is 192 or 200.
LAYERS = [
    (8, 328, 272, "row", "row", torch.bfloat16),
    (70, 192, 384, (1, 128), (128, 128), torch.bfloat16),
    (5, 200, 256, torch.bfloat16, (128, 128), torch.float32),
    (33, 72, 48, "tensor", "tensor", torch.float16),
    (3, 37, 100, torch.float32, "row", torch.float32),
    (1, 64, 64, "mx", "mx", torch.float32),
]


def routing(random, groups, rows):
    """Ends of every kind: even, skewed with empty groups, all in one group, and short of the rows."""
    shares = random.dirichlet(np.full(groups, random.choice([0.02, 0.3, 50])))
    shares = np.eye(groups)[random.integers(groups)] if random.random() < 0.15 else shares
    return random.multinomial(rows if random.random() < 0.8 else random.integers(rows + 1), shares).cumsum()


def operands(layer, device):
    groups, n, k, x_as, w_as, _ = layer
    w = fp8.quantize(
        torch.randn(groups, n, k, device=device) * torch.rand(groups, n, 1, device=device), scaling=w_as
    )

    def draw(rows):
        x = torch.randn(rows, k, device=device) * torch.rand(rows, 1, device=device)
        return x.to(x_as) if isinstance(x_as, torch.dtype) else fp8.quantize(x, scaling=x_as)

    return draw, w, torch.randn(groups, n, device=device)


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_seeded_routings(layer, device):
    (draw, w, bias), random = operands(layer, device), np.random.default_rng(layer[0])
    for _ in range(50):
        rows = int(2 ** random.uniform(0, 13 if device == "cuda" else 9))
        x, ends = draw(rows), torch.tensor(routing(random, layer[0], rows), dtype=torch.int32, device=device)
        torch.full((rows, layer[1]), torch.nan, dtype=layer[-1], device=device)  # what the result may reuse
        got = fp8.grouped_linear(x, w, ends, bias, layer[-1])
        assert_grouped(got, x, w, ends, bias)
        assert torch.equal(got, fp8.grouped_linear(x, w, ends, bias, layer[-1]))


def test_empty_groups_between_full_ones_on_any_kind_of_tensor(target):
    w = np.ones((4, 8, 128), np.float32) * np.arange(1, 5, dtype=np.float32)[:, None, None]
    arrays = np.ones((301, 128), np.float32), w, np.array([0, 300, 300, 301], np.int32)
    x, w, ends = arrays if target == "llvm" else (tvm.runtime.tensor(each, tvm.cuda()) for each in arrays)
    got = fp8.grouped_linear(fp8.quantize(x), fp8.quantize(w), ends)
    expected = np.repeat([[256.0] * 8, [512.0] * 8], [300, 1], 0)
    np.testing.assert_allclose(got if target == "llvm" else got.numpy(), expected, rtol=1e-6)


def test_no_rows(device):
    draw, w, bias = operands(LAYERS[0], device)
    ends = torch.zeros(8, dtype=torch.int32, device=device)
    assert fp8.grouped_linear(draw(0), w, ends, bias, torch.bfloat16).shape == (0, 328)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ends": [3, 2, 9]}, r"must rise from 0.*ends\[1\] is 2"),
        ({"ends": [-1, 2, 9]}, r"ends\[0\] is -1"),
        ({"ends": [1, 2, 10]}, "x has only 9 rows"),
        ({"ends": [1, 9]}, r"ends must have the shape \(3,\)"),
        ({"ends": torch.tensor([1, 2, 9])}, "ends is int64"),
        ({"x": torch.ones(1, 9, 16)}, r"x must have the shape \(rows, K\)"),
        ({"x": torch.ones(9, 8)}, "last dimensions must be equal"),
        ({"bias": torch.ones(4)}, r"bias must have the shape \(3, 4\)"),
        ({"w": torch.ones(4, 16)}, r"w must have the shape \(groups, N, K\)"),
        ({"w": torch.ones(1025, 4, 16)}, "1 to 1024 groups"),
    ],
)
def test_bad_arguments_are_named(change, message):
    given = {"x": torch.ones(9, 16), "w": torch.ones(3, 4, 16), "ends": [1, 2, 9]} | change
    given["w"] = fp8.quantize(given["w"])
    if isinstance(given["ends"], list):
        given["ends"] = torch.tensor(given["ends"], dtype=torch.int32)
    with pytest.raises((ValueError, TypeError), match=message):
        fp8.grouped_linear(**given)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [40, 3000])
def test_one_cuda_graph_serves_any_ends_even_bad_ones(rows):
    (draw, w, bias), random = operands(LAYERS[0], "cuda"), np.random.default_rng(0)
    x, ends = draw(rows), torch.zeros(8, dtype=torch.int32, device="cuda")
    fp8.grouped_linear(x, w, ends, bias, torch.bfloat16)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = fp8.grouped_linear(x, w, ends, bias, torch.bfloat16)
    for given in (routing(random, 8, rows), [5, 2, -(2**31), 9, 30, 7, 2**31 - 1, 0], [-3] * 8):
        ends.copy_(torch.tensor(given))
        graph.replay()
        assert_grouped(got, x, w, ends.clamp(0, rows).cummax(0).values, bias)


@pytest.mark.parametrize("layer", LAYERS[:3], ids=str)
def test_the_tuners_candidates(layer, device, target):
    (draw, w, bias), random = operands(layer, device), np.random.default_rng(0)
    resolved, ends = resolve_target(target), torch.zeros(layer[0], dtype=torch.int32, device=device)
    every = plan_grouped_linear(draw(1), w, ends, bias, layer[-1])[0].candidates(resolved)
    for variant in every[:: -max(1, len(every) // (6 if device == "cuda" else 1))]:
        kernel = None
        for rows in (3, 700):
            x, ends = draw(rows), torch.tensor(routing(random, layer[0], rows), device=device).int()
            op, _, inputs = plan_grouped_linear(x, w, ends, bias, layer[-1])
            kernel = kernel or build(op.function([variant]), resolved)
            out = torch.full((rows + 3, op.n), torch.nan, dtype=layer[-1], device=device)
            kernel(*(tensor.value for tensor in inputs.values()), out[:rows])
            assert_grouped(out[:rows], x, w, ends, bias)
            assert out[rows:].isnan().all()


def test_explain_and_tune_know_it(tmp_path):
    draw, w, _ = operands(LAYERS[4], "cpu")
    arguments = draw(6), w, torch.tensor([1, 4, 6], dtype=torch.int32)
    (choice,) = fp8.explain(fp8.grouped_linear, *arguments)
    assert "3 groups" in choice.kernel and choice.schedule.startswith("cpu_grouped")
    (result,) = fp8.tune(
        functools.partial(fp8.grouped_linear, *arguments), "llvm", tmp_path, 2, progress=False
    )
    assert "grouped linear" in str(result)
    assert_grouped(fp8.grouped_linear(*arguments, records=tmp_path), *arguments)


def test_every_kind_of_operand_has_a_hopper_kernel():
    scaled = [encoding(scaling=each) for each in ("tensor", "row", (1, 128), (128, 128), "mx")]
    for x, w, k in itertools.product([*scaled, "bfloat16", "float16", "float32"], scaled, (64, 256, 4096)):
        assert GroupedLinear(256, k, x, w, None, "float32", groups=8).variants(resolve_target(HOPPER))


@pytest.mark.parametrize(
    ("target", "x", "w"),
    [
        (HOPPER, encoding(scaling=(1, 128)), encoding(scaling=(128, 128))),
        ({"kind": "cuda", "arch": "sm_89"}, encoding(), encoding()),
        pytest.param(HOPPER, encoding(), encoding(), marks=pytest.mark.slow),
        pytest.param(HOPPER, "bfloat16", encoding(), marks=pytest.mark.slow),
        pytest.param(HOPPER, "bfloat16", "bfloat16", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_it_passes_the_cuda_compiler(target, x, w, tmp_path):
    op, resolved = GroupedLinear(1536, 2048, x, w, None, "bfloat16", groups=128), resolve_target(target)
    variants = op.variants(resolved)
    assert len(kernels_of(build(op.function(variants), resolved), target["arch"], tmp_path)) == len(variants)


@pytest.mark.gpu
@pytest.mark.slow
@needs_hopper
@needs_sanitizer
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("mode", ["row", "block", "mma"])
def test_clean_under_the_sanitizer(tool, mode):
    sanitize(tool, "sanitized_experts.py", mode)
