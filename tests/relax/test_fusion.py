"""On a GPU our kernels take in their neighbours, and agree with TVM's own operators."""

import numpy as np
import pytest
import torch
import tvm
from support import HOPPER, kernels_of, relax_module, run_relax, torch_quantize, variable
from tvm import relax, tirx
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.relax import graph
from tvm_fp8.relax.regions import regions_of

K = 272


def weight(*shape, dtype="float32"):
    random = np.random.default_rng([*shape, weight.count])
    weight.count += 1
    return relax.const((random.standard_normal(shape) / shape[-1] ** (len(shape) / 2 - 0.5)).astype(dtype))


def emit(expr):
    return relax.BlockBuilder.current().emit(expr)


def layer(x, n=K, bias=False):
    """As the torch importer writes it."""
    *leading, k = emit(x).ty.shape.values
    y = R.linear(R.reshape(x, (-1, k)), weight(n, int(k)))
    return emit(R.reshape(weight(n) + y if bias else y, (*leading, n)))


def llama(x):
    normal = emit(weight(K) * (x * R.rsqrt(R.mean(x * x, [-1], keepdims=True) + relax.const(1e-5))))
    gate = layer(normal, 400)
    return x + layer(emit(gate * R.sigmoid(gate) * layer(normal, 400)))


def bert(x):
    normal = emit(R.nn.layer_norm(x + x, weight(K), weight(K), -1))
    return normal + layer(emit(R.nn.gelu(layer(normal, 400, bias=True))), bias=True)


def split_by_hand(x):
    halves = emit(R.split(layer(emit(R.nn.rms_norm(x, weight(K), -1)), 800), 2, -1))
    return layer(emit(R.nn.gelu_tanh(halves[1]) * halves[0]))


def gate_with_biases_and_a_factor(x):
    return emit(R.nn.silu(layer(x, bias=True)) * layer(x, bias=True)) * x


def half_needed_elsewhere(x):
    gate = layer(x)
    return R.concat([R.nn.silu(gate) * layer(x), gate], -1)


def unequal_parts(x):
    y = layer(x, 800)
    return R.strided_slice(y, [2], [0], [400]) * R.strided_slice(y, [2], [8], [408])


def one_value_for_each_row(x):
    largest = emit(R.max(x, -1, keepdims=True))
    return layer(emit(x / largest)) * largest


def product_needed_elsewhere(x):
    y = layer(x)
    return R.nn.relu(y) + R.nn.softmax(y)


def not_along_rows(x):
    return layer(emit(x - R.mean(x, [1], keepdims=True))) + R.sum(x, [0])


def odd_columns(x):
    return layer(emit(R.exp(R.strided_slice(x, [2], [3], [259]))))


def slice_of_a_computed_value(x):
    y = emit(R.tanh(x))
    return layer(emit(R.strided_slice(y, [2], [0], [136]) * R.strided_slice(y, [2], [136], [K])))


def narrowed_at_the_end(x):
    return R.astype(emit(R.nn.relu(layer(x))), "float16")


def widened_at_the_end(x):
    half = emit(R.astype(x, "float16"))
    return R.astype(emit(R.nn.relu(R.matmul(half, weight(K, K, dtype="float16"), "float16"))), "float32")


# For each kernel in turn: its initial, with + if it takes in neighbours, and = if it stores their values.
CASES = [
    (llama, {}, "Q+ L+ Q L+"),
    (llama, {"weights": (16, 128), "activations": (1, 128)}, "Q+ L Q+ L+"),
    (llama, {"weights": "tensor", "activations": "tensor"}, "C+= Q L+ Q L+"),
    (llama, {"activations": None}, "C+= L+ L+"),
    (bert, {}, "Q+= L Q+ L+"),
    (bert, {"activations": None}, "C+= L+ L+"),
    (split_by_hand, {"format": "e5m2"}, "Q+ L+ Q L"),
    (gate_with_biases_and_a_factor, {}, "Q L+"),
    (half_needed_elsewhere, {}, "Q L"),
    (unequal_parts, {}, "Q L"),
    (one_value_for_each_row, {}, "Q+ L+"),
    (product_needed_elsewhere, {}, "Q L"),
    (not_along_rows, {}, "Q L"),
    (odd_columns, {}, "Q+ L"),
    (slice_of_a_computed_value, {}, "Q+ L"),
    (narrowed_at_the_end, {}, "Q L+"),
    (widened_at_the_end, {}, "Q+ L+"),
]


def quantized(body, recipe, leading=None):
    weight.count = 0
    x = variable("x", (*(leading or (tirx.Var("batch", "int64"), tirx.Var("length", "int64"))), K))
    batches = (
        [np.random.default_rng(1).standard_normal((2, 99, K), np.float32)] if "static" in recipe else None
    )
    return fp8.quantize_module(relax_module([x], body), fp8.Recipe(**recipe), calibration=batches)[0]


@pytest.mark.parametrize(("body", "recipe", "expected"), CASES)
def test_what_each_kernel_takes_in(body, recipe, expected):
    func = quantized(body, recipe)["main"]
    order = {var: index for index, var in enumerate(graph.bindings_of(func))}
    ops = [
        region.op
        for region in sorted(
            regions_of(func.body.blocks[0], resolve_target(HOPPER)),
            key=lambda region: order[region.results[0]],
        )
    ]
    names = (
        type(op).__name__[0]
        + "+" * bool(vars(op).get("prologue") or vars(op).get("epilogue"))
        + "=" * vars(op).get("keeps_values", False)
        for op in ops
    )
    assert " ".join(names) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("body", "recipe", "leading"),
    [
        *((*case[:2], None) for case in CASES),
        (llama, {}, (1, 1)),
        (bert, {}, (3, 70)),
        *((body, {"activations": "tensor", "static": True}, None) for body in (llama, bert)),
    ],
)
def test_fused_kernels_agree_with_tvms_own_operators(body, recipe, leading):
    executables = {
        target: fp8.compile(quantized(body, recipe, leading), target) for target in ("cuda", "llvm")
    }
    for shape in [leading] if leading else [(1, 1), (2, 9), (3, 70), (8, 1200)]:
        x = np.random.default_rng(0).standard_normal((*shape, K), np.float32)
        got, expected = (run_relax(executable, target, x) for target, executable in executables.items())
        # Where Hopper's sums tip a later quantization over a tie, the row moves by a step of one value.
        step = 2.0 ** -fp8.get_format(recipe.get("format", "e4m3")).mantissa_bits
        assert (np.abs(got - expected) <= step / 2 * np.abs(expected).max(-1, keepdims=True)).all()
        assert np.median(np.abs(got - expected)) <= 2**-9 * np.abs(expected).mean()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_fused_quantization_is_exactly_that_of_the_values_it_computed(dtype):
    scale, identity = np.linspace(0.5, 2, K).astype(dtype), relax.const((448 * np.eye(K)).astype(dtype))

    def body(x):
        normal = emit(R.nn.rms_norm(x, relax.const(scale), -1, 1e-5))
        return R.concat([normal, R.matmul(normal, identity)])

    x = np.random.default_rng(0).standard_normal((300, K)).astype(dtype)
    mod = fp8.quantize_module(relax_module([variable("x", x.shape, dtype)], body))[0]
    normal, product = torch.from_numpy(run_relax(fp8.compile(mod, "cuda"), "cuda", x).astype("f4")).chunk(2)
    expected = torch.rms_norm(
        *(torch.from_numpy(x.astype("f8")), [K], torch.from_numpy(scale.astype("f8"))), 1e-5
    )
    rounding = torch.finfo(getattr(torch, dtype))
    torch.testing.assert_close(normal.double(), expected, rtol=0.51 * rounding.eps, atol=2**-24)
    data, scales = torch_quantize(normal)
    assert torch.equal(product, (data.float() * 448 * scales).to(getattr(torch, dtype)).float())


@pytest.mark.parametrize("body", [llama, bert])
def test_a_block_compiles_to_four_kernels(body, tmp_path):
    executable = fp8.compile(quantized(body, {}, (2, 1024)), HOPPER)
    assert [choice.kernel.split()[0] for choice in fp8.explain(executable)] == ["quantize", "linear"] * 2
    assert len(kernels_of(executable, "sm_90a", tmp_path)) == 4


@pytest.mark.parametrize(
    ("target", "cast"), [(HOPPER, "register"), ({"kind": "cuda", "arch": "sm_89"}, None)]
)
def test_without_wgmma_the_quantizer_takes_the_gate(target, cast):
    executable = fp8.compile(quantized(llama, {}, (1, 4)), target, cast=cast)
    assert "quantize K=400, float32 to e4m3 by row, after sigmoid" in str(fp8.explain(executable))


def test_a_card_with_no_fp8_cast_leaves_the_norm_to_tvm():
    executable = fp8.compile(quantized(bert, {}, (1, 4)), {"kind": "cuda", "arch": "sm_80"})
    quantizers = [each for each in fp8.explain(executable) if each.kernel.startswith("quantize")]
    assert len(quantizers) == 2 and all("before sm_89" in each.declined for each in quantizers)


@pytest.mark.parametrize(
    ("weights", "sizes", "layers"), [("tensor", (48, 16, 32), 1), ((32, 64), (64, 48, 32), 2)]
)
def test_layers_that_share_an_input_are_merged_and_no_value_changes(weights, sizes, layers):
    random = np.random.default_rng(0)
    x, *matrices = (random.standard_normal((n, 64), np.float32) * n for n in (5, *sizes))
    mod = relax_module(
        [variable("x", x.shape)], lambda x: R.concat([R.linear(x, relax.const(w)) for w in matrices], -1)
    )
    mod, report = fp8.quantize_module(mod, fp8.Recipe(weights=weights))
    names = [graph.op_name(value) for value in graph.bindings_of(mod["main"]).values()]
    assert (names.count("tvm_fp8.quantize"), names.count("tvm_fp8.linear")) == (1, layers)
    assert [each.shape[0] for each in report.layers] == list(sizes)
    apart = [fp8.linear(fp8.quantize(x), fp8.quantize(w, scaling=weights)) for w in matrices]
    np.testing.assert_array_equal(run_relax(fp8.compile(mod, "llvm"), "llvm", x), np.concatenate(apart, -1))


@pytest.mark.parametrize("bias_dtype", ["float32", "float16"])
@pytest.mark.parametrize("as_parameters", [False, True])
def test_merged_layers_add_their_biases_as_one(as_parameters, bias_dtype):
    """The second has none, like the keys of Whisper."""
    random = np.random.default_rng(0)
    x, *matrices = (random.standard_normal((n, 64), np.float32) for n in (5, 48, 16, 32))
    biases = [random.standard_normal(n).astype(bias_dtype) for n in (48, 32)]

    def body(x, *weights):
        q, k, v, *added = weights or map(relax.const, [*matrices, *biases])
        first, last = (each if bias_dtype == "float32" else R.astype(each, "float32") for each in added)
        return R.concat([first + R.linear(x, q), R.linear(x, k), R.linear(x, v) + last], -1)

    values = [*matrices, *biases] * as_parameters
    params = [variable(f"w{nth}", each.shape, str(each.dtype)) for nth, each in enumerate(values)]
    mod = relax_module([variable("x", x.shape), *params], body)
    mod["main"] = mod["main"].with_attr("params", [tvm.runtime.tensor(each) for each in values])
    mod, _ = fp8.quantize_module(mod)
    names = [graph.op_name(value) for value in graph.bindings_of(mod["main"]).values()]
    assert (names.count("tvm_fp8.linear"), names.count("add")) == (1, 1)
    assert names.index("add") < names.index("strided_slice")
    stored = [each.numpy() for each in mod["main"].attrs["params"]]
    assert len(stored) == 3 * as_parameters
    expected = np.concatenate([fp8.linear(fp8.quantize(x), fp8.quantize(w)) for w in matrices], -1)
    expected += np.concatenate([biases[0], np.zeros(16, bias_dtype), biases[1]])
    np.testing.assert_allclose(run_relax(fp8.compile(mod, "llvm"), "llvm", x, *stored), expected, 1e-6, 1e-6)
