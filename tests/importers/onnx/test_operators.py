"""What ONNX's node tests leave out: older opsets, free sizes, extreme values and mixed attributes."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from importers.onnx.graphs import assert_agrees, assert_same, compiled, draw, parse
from onnx.reference import ReferenceEvaluator
from support import HOPPER
from torch.nn import functional

import tvm_fp8 as fp8

END = np.iinfo(np.int64).max
PADDINGS = "zeros", "border", "reflection"
SPECIAL = np.float32([[np.nan, 1, -2], [-np.inf] * 3, [np.inf, 0, 3], [-0.5, 2.5, 200]])


def numbered(lines):
    """Several nodes in one model, as compiling takes the time."""
    return " ".join(f"y{i}" for i in range(len(lines))), "\n".join(f"y{i} = {s}" for i, s in enumerate(lines))


def test_nan_and_infinity(target):
    lines = [f"Reduce{name}<axes = [1]>(x)" for name in ("Max", "Min", "Mean", "L2")]
    lines += [
        f"{name}(x)" for name in ("Sign", "Abs", "Round", "Softplus", "IsNaN", "Cast<to = 9>", "HardSigmoid")
    ]
    lines += ["Equal(x, x)", "Not(is_less)"]
    lines += ["ArgMax<axis = 1>(x)", "ArgMin<axis = 1>(x)", "Max(x, one)", "Min(one, x)", "Clip(x, one)"]
    outputs, body = numbered(lines)
    model = parse("float[n, 3] x", outputs, f"is_less = Less(x, one) \n {body}", 17, one=np.float32(1))
    assert_agrees(model, {"x": np.where(SPECIAL == 200, 20, SPECIAL)}, target=target)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"])
def test_every_float16_casts_to_float8_with_and_without_saturation(dtype, target):
    to = {"float8_e4m3fn": 17, "float8_e4m3fnuz": 18, "float8_e5m2": 19, "float8_e5m2fnuz": 20}[dtype]
    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    lines = [f"Cast<to = {to}, saturate = {saturate}>({name})" for name in "xc" for saturate in (0, 1)]
    results = compiled(parse("float16[n] x", *numbered(lines), c=x), target).run(x)
    largest = float(ml_dtypes.finfo(dtype).max)
    expected = x.astype(np.float32).astype(dtype), x.astype(np.float32).clip(-largest, largest).astype(dtype)
    for got, right in zip(results.values(), expected * 2, strict=True):
        assert got.dtype == dtype
        np.testing.assert_array_equal(got.astype(np.float32), right.astype(np.float32))


def test_rounding_to_e8m0(target):
    lines = [f'Cast<to = 24, round_mode = "{mode}">(x)' for mode in ("up", "down", "nearest")]
    x = np.float32([0, 1e-40, 2**-126, 1, 1.01, 1.49, 1.5, 1.99, 3, 3e38, np.nan])
    assert_agrees(parse("float[n] x", *numbered(lines), 24), {"x": x}, target=target)


def test_integers_at_their_limits(target):
    lines = [
        "Div(a, b)",
        "Mod(a, b)",
        "Mod<fmod = 1>(a, b)",
        "Abs(b)",
        "Sign(a)",
        "ReduceMin(a)",
        "Pow(b, e)",
    ]
    model = compiled(parse("int64[n] a, int64[n] b, int64[n] e", *numbered(lines)), target)
    a, b, e = [-END - 1, -7, 7, END, -7], [-1, 2, -2, 3, -7], [101, 62, 3, 39, 0]
    assert [each.tolist() for each in model.run(a, b, e).values()] == [
        [-END - 1, -3, -3, END // 3, 1],
        [0, 1, -1, 1, 0],
        [0, -1, 1, 1, 0],
        [1, 2, 2, 3, 7],
        [-1, -1, 1, 1, -1],
        [-END - 1],
        [-1, 2**62, -8, 3**39, 1],
    ]


def test_slices_of_a_free_size_follow_numpy(target):
    rng, ends = random.Random(0), [0, 1, 2, 5, -1, -2, -5, END, -END]
    cuts = [(rng.choice(ends), rng.choice(ends), rng.choice([1, 1, 2, -1, -3])) for _ in range(16)]
    cuts = [cut for cut in cuts if cut[2] > 0 or cut[0] >= -1]  # ONNX starts no earlier than 0, unlike NumPy
    constants = {f"c{i}{j}": [each] for i, cut in enumerate(cuts) for j, each in enumerate(cut)}
    lines = [f"Slice(x, c{i}0, c{i}1, axis, c{i}2)" for i in range(len(cuts))]
    model = compiled(parse("float[2, n] x", *numbered(lines), axis=[-1], **constants), target)
    given = compiled(
        parse(
            "float[2, n] x, int64[1] a, int64[1] b, int64[1] c", "y", "y = Slice(x, a, b, axis, c)", axis=[1]
        ),
        target,
    )
    for x in (draw(2, 1), draw(2, 4), draw(2, 7)):
        for got, cut in zip(model.run(x).values(), cuts, strict=True):
            assert_same(got, x[:, slice(*cut)], str(cut))
            assert_same(given(x, *([each] for each in cut)), x[:, slice(*cut)], str(cut))


def window_case(seed):
    """The node, its weight, and the same in PyTorch."""
    rng = random.Random(seed)
    kind, rank = ["Conv", "ConvTranspose", "MaxPool", "AveragePool"][seed % 4], rng.choice([1, 2, 2, 3])
    kernel, strides, dilations = (
        [rng.randint(low, high) for _ in range(rank)] for low, high in ((2, 3), (1, 3), (1, 2))
    )
    pads, flag, other = [rng.randint(0, 1) for _ in range(rank)], rng.random() < 0.5, rng.random() < 0.5
    common, w = (
        f"kernel_shape = {kernel}, strides = {strides}, pads = {pads * 2}",
        draw(4, 4 - 2 * flag, *kernel),
    )
    weight, spread = torch.from_numpy(w), f"dilations = {dilations}"
    extra = [rng.randrange(stride) for stride in strides]
    node, name, arguments = {
        "Conv": (
            f"{spread}, group = {1 + flag}>(x, w)",
            "conv{}d",
            (weight, None, strides, pads, dilations, 1 + flag),
        ),
        "ConvTranspose": (
            f"{spread}, group = {1 + flag}, output_padding = {extra}>(x, w)",
            "conv_transpose{}d",
            (weight, None, strides, pads, extra, 1 + flag, dilations),
        ),
        "MaxPool": (
            f"{spread}, ceil_mode = {flag:d}>(x)",
            "max_pool{}d",
            (kernel, strides, pads, dilations, flag),
        ),
        "AveragePool": (
            f"ceil_mode = {flag:d}, count_include_pad = {other and not flag:d}>(x)",
            "avg_pool{}d",
            (kernel, strides, pads, flag, other and not flag),
        ),
    }[kind]
    function = getattr(functional, name.format(rank))
    return (
        f"y = {kind}<{common}, {node}",
        rank,
        w,
        lambda x: function(torch.from_numpy(x), *arguments).numpy(),
    )


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))]
)
def test_windows_over_a_free_size_follow_pytorch(seed, target):
    node, rank, w, function = window_case(seed)
    model = compiled(parse(f"float[n, 4, {'6, ' * (rank - 1)}size] x", "y", node, 22, w=w), target)
    for size in (5, 6, 7):
        x = draw(2, 4, *[6] * (rank - 1), size)
        assert_same(model(x), function(x), node)


def test_resizing_free_sizes_follows_pytorch(target):
    modes = {
        "nearest": 'mode = "nearest", nearest_mode = "floor", coordinate_transformation_mode = "asymmetric"'
    }
    modes |= {"bilinear": 'mode = "linear"', "bicubic": 'mode = "cubic"'}
    lines = [f"Resize<{attributes}>(x, , scales)" for attributes in modes.values()]
    model = compiled(
        parse("float[1, 2, h, w] x", *numbered(lines), scales=np.float32([1, 1, 2, 0.75])), target
    )
    for x in (draw(1, 2, 3, 8), draw(1, 2, 5, 7)):
        for got, mode in zip(model.run(x).values(), modes, strict=True):
            assert_same(
                got,
                functional.interpolate(torch.from_numpy(x), scale_factor=(2, 0.75), mode=mode).numpy(),
                mode,
            )


X = draw(2, 4, 3, 2)
T = torch.from_numpy(X)
ROWS = T.reshape(2, -1)


@pytest.mark.parametrize(
    ("opset", "cases"),
    [
        (
            7,
            {
                "Softmax(x)": ROWS.softmax(1).reshape(X.shape),
                "LogSoftmax<axis = 1>(x)": ROWS.log_softmax(1).reshape(X.shape),
                "Hardmax(x)": (ROWS.amax(1, True) == ROWS).float().reshape(X.shape),
                "Clip<min = -0.5>(x)": T.clamp(-0.5),
                "Slice<starts = [1], ends = [-1], axes = [1]>(x)": T[:, 1:-1],
                "Pad<pads = [0, 0, 0, 1, 0, 0, 0, 2], value = 3.0>(x)": functional.pad(T, (1, 2), value=3),
                "Unsqueeze<axes = [0, 5]>(x)": T[None, ..., None],
                "ReduceSum<axes = [1], keepdims = 0>(x)": T.sum(1),
                "Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)": functional.interpolate(T, scale_factor=(2, 3)),
                "Dropout<ratio = 0.5>(x)": T,
                "LeakyRelu(x)": functional.leaky_relu(T),
                "Elu(x)": functional.elu(T),
                "Selu(x)": functional.selu(T),
                "Softsign(x)": functional.softsign(T),
            },
        ),
        (10, {"Resize(x, scales)": functional.interpolate(T, scale_factor=2)}),
        (
            18,
            {
                "GroupNormalization<num_groups = 2>(x, pair, pair)": functional.group_norm(
                    T, 2, torch.tensor([1.0, 1, 2, 2]), torch.tensor([1.0, 1, 2, 2])
                ),
                "Softmax<axis = 1>(x)": T.softmax(1),
                "MaxRoiPool<pooled_shape = [1, 1]>(x, region)": T[1:, :, 1:].amax((2, 3), True),
                'Einsum<equation = "abij,abkj">(x, x)': torch.einsum("abij,abkj", T, T),
            },
        ),
    ],
)
def test_each_opset_has_its_own_meaning(opset, cases, target):
    constants = {
        "scales": np.float32([1, 1, 2, 2]),
        "pair": np.float32([1, 2]),
        "region": np.float32([[1, 0, 1, 1, 2]]),
    }
    model = compiled(parse("float[n, 4, 3, 2] x", *numbered(list(cases)), opset, **constants), target)
    for got, (line, expected) in zip(model.run(X).values(), cases.items(), strict=True):
        assert_same(got, expected.numpy(), line)


def test_sequences_optionals_branches_and_functions():
    body = """
        parts = SplitToSequence<axis = 1, keepdims = 0>(x)
        first = SequenceAt(parts, zero)
        rest = SequenceErase(parts, zero)
        turned = SequenceInsert(rest, first)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(turned)
        none = SequenceEmpty()
        count = SequenceLength(none)
        pair = SequenceConstruct(x, y)
        both = ConcatFromSequence<axis = 0>(pair)
        maybe = Optional(both)
        has = OptionalHasElement(maybe)
        inner = OptionalGetElement(maybe)
        z = If(has) <
            then_branch = a () => (float[] t) { t = local.Leak<slope = 0.25>(inner) },
            else_branch = b () => (float[] e) { e = Det(x) }
        >
    """
    leak = """
        <domain: "local", opset_import: ["": 21]>
        Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    """
    x = draw(2, 3)
    got = compiled(parse("float[n, 3] x", "y count z", body, functions=leak, zero=0)).run(x)
    both = np.concatenate([x, np.roll(x, -1, 1)])
    assert_same(got["y"], both[2:])
    assert_same(got["z"], np.where(both < 0, both / 4, both))
    assert got["count"] == 0


def test_shapes_that_come_from_an_input_or_from_data(target):
    body = """
        y = Reshape(x, shape)
        positive = Greater(y, zero)
        places = NonZero(positive)
        rows = Transpose(places)
        found = GatherND(y, rows)
        z = Add(found, found)
    """
    model = parse("float[n, 4] x, int64[2] shape", "y places z", body, zero=np.float32(0))
    calls = (
        {"x": x, "shape": np.int64(shape)}
        for x in (draw(3, 4), draw(3, 4) - 9)
        for shape in ([2, -1], [0, 4])
    )
    assert_agrees(model, *calls, target=target)
    with pytest.raises(ValueError, match=r"Reshape node .* as many elements as \(n, 4\)"):
        compiled(model, target)(draw(3, 4), [2**62, 12])


def test_sums_of_float16_are_kept_in_float32(target):
    lines = ["MatMul(x, column)", "ReduceSum(x)", "ReduceMean(x)"]
    model = compiled(parse("float16[n] x", *numbered(lines), column=np.ones(4096, "float16")), target)
    assert [each.item() for each in model.run(np.ones(4096, "float16")).values()] == [4096, 4096, 1]


def test_a_constant_that_the_graph_computes_is_not_quantized():
    model = parse("float[n, 16] x", "y", "waves = Sin(angles) \n y = MatMul(x, waves)", angles=draw(16, 16))
    assert_agrees(model, {"x": draw(3, 16)})


@pytest.mark.parametrize("overlap", [0, 0.3])
def test_suppression_of_random_boxes(overlap):
    limits = {"most": [20], "overlap": np.float32([overlap]), "least": np.float32([-0.5])}
    body = "y = NonMaxSuppression(boxes, scores, most, overlap, least)"
    model = parse("float[2, 30, 4] boxes, float[2, 3, 30] scores", "y", body, **limits)
    assert_agrees(model, {"boxes": draw(2, 30, 4), "scores": draw(2, 3, 30)})


@pytest.mark.slow
def test_sampling_far_outside_an_image(target):
    lines = [
        f'GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {index % 2}>(x, grid)'
        for index, (mode, padding) in enumerate(itertools.product(("linear", "nearest", "cubic"), PADDINGS))
    ]
    x, grid = draw(2, 2, 4, 5), 3 * draw(2, 6, 3, 2)
    results = compiled(parse("float[n, 2, 4, 5] x, float[n, 6, 3, 2] grid", *numbered(lines)), target).run(
        x, grid
    )
    options = itertools.product(("bilinear", "nearest", "bicubic"), PADDINGS)
    for index, (got, (mode, padding)) in enumerate(zip(results.values(), options, strict=True)):
        expected = functional.grid_sample(*map(torch.from_numpy, (x, grid)), mode, padding, bool(index % 2))
        assert_same(got, expected.numpy(), lines[index])


@pytest.mark.slow
def test_random_regions(target):
    lines = [
        f'RoiAlign<coordinate_transformation_mode = "{mode}", output_height = 2, output_width = 3, '
        f"sampling_ratio = {ratio}, spatial_scale = 0.5>(x, rois, images)"
        for mode in ("half_pixel", "output_half_pixel")
        for ratio in (0, 2)
    ]
    corners = 6 * draw(9, 2) + 4
    inputs = {"x": draw(2, 2, 6, 7), "rois": np.hstack([corners, corners + abs(5 * draw(2, 9).T)])}
    model = parse("float[2, 2, 6, 7] x, float[n, 4] rois, int64[n] images", *numbered(lines))
    assert_agrees(model, inputs | {"images": np.arange(9) % 2}, target=target)


def test_ties_and_repeated_indices(target):
    body = """
        top, first = TopK(x, three)
        bottom, second = TopK<axis = 0, largest = 0>(x, three)
        sums = CumSum<reverse = 1, exclusive = 1>(x, zero)
        added = ScatterElements<axis = 1, reduction = "add">(x, x, x)
    """
    model = parse("int32[m, n] x", "top first bottom second sums added", body, three=[3], zero=0)
    assert_agrees(model, {"x": draw(5, 40, dtype="int32")}, target=target)


@pytest.mark.parametrize(("dtype", "name"), [("float32", "float"), ("float64", "double")])
def test_softplus_keeps_its_relative_precision(dtype, name, target):
    x = np.linspace(-80, 200, 5001).astype(dtype)
    got = compiled(parse(f"{name}[n] x", "y", "y = Softplus(x)"), target).run(x)["y"]
    np.testing.assert_allclose(got, np.logaddexp(0, x.astype(float)), 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("opset", [1, 6])
def test_arithmetic_before_opset_7_broadcasts_from_its_axis(opset):
    x, v = draw(2, 3, 3), np.float32([1, 2, 3])
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power}
    functions |= {"Less": np.less, "Greater": np.greater}
    body, expected = [], {}
    for op, function in functions.items():
        for how, attributes, b in ("rows", ", axis = 1", v[:, None]), ("columns", "", v):
            body.append(f"{op}_{how} = {op}<broadcast = 1{attributes}>(x, v)")
            expected[f"{op}_{how}"] = function(x, b)
    hint = "consumed_inputs = [0, 0, 0, 1, 1], " * (opset == 1)
    body += [f"normal = BatchNormalization<{hint}is_test = 1>(x, v, v, v, v)", "leaky = PRelu(x, v)"]
    body += ["kept = Dropout<is_test = 1>(x)", "twice = Add(x, x)", "positive = Relu(x)"]
    by_channel = torch.tensor(x), *[torch.tensor(v)] * 4
    expected["normal"] = torch.nn.functional.batch_norm(*by_channel).numpy()
    expected["leaky"] = torch.prelu(*by_channel[:2]).numpy()
    expected |= {"kept": x, "twice": 2 * x, "positive": x.clip(0)}
    got = compiled(parse("float[n, 3, 3] x", " ".join(expected), "\n".join(body), opset, v=v)).run(x)
    for name, value in expected.items():
        assert_same(got[name], value, name)


@pytest.mark.filterwarnings("error:the import could not be checked")
def test_the_check_takes_a_broadcast_of_opset_6():
    model = parse("float[2, 3, 3] x", "y", "y = Add<broadcast = 1>(x, v)", 6, v=np.float32([1, 2, 3]))
    model.graph.output[0].type.CopyFrom(model.graph.input[0].type)
    assert compiled(model, check=True)(draw(2, 3, 3)).shape == (2, 3, 3)


def test_max_pool_skips_nan_wherever_it_is(target):
    values = np.float32([np.nan, -np.inf, np.finfo("f4").min, 1, 5])
    x = np.stack(np.meshgrid(values, values, values), -1).reshape(-1, 1, 3)
    model = parse("float[n, 1, 3] x", "y", "y = MaxPool<kernel_shape = [3]>(x)")
    got = compiled(model, target)(x)
    assert np.isnan(got[0]).all()  # the evaluator fails on a window that holds nothing else
    assert_same(got[1:], ReferenceEvaluator(model).run(None, {"x": x[1:]})[0])


def test_an_empty_output_needs_no_kernel():
    model = parse("float[2, n] x", "y z", "y = Slice(x, one, one) \n z = Exp(y)", one=[1])
    assert "Fallback" not in str(fp8.explain(compiled(model, HOPPER)))
    assert compiled(model).run(draw(2, 3))["z"].shape == (0, 3)
