import numpy as np
import pytest
import tvm
from references import E2M5, E5M6, NF4, all_codes, decoded, name_of, rounded
from support import HOPPER, assert_same_floats, relax_module, run_relax, tvm_device, variable
from tvm import relax, te, tirx
from tvm.relax import op as R
from tvm.script import relax as relax_script

import tvm_fp8 as fp8

E4M3, E5M2, FNUZ, FP4 = map(fp8.get_format, ("e4m3", "e5m2", "e4m3fnuz", "e2m1fn"))
RANDOM = np.random.default_rng(0)


def as_argument(codes, fmt):
    return codes.view(fmt.name) if fmt.name.startswith("float8") else codes


def graphs(fmt, x):
    """Each function of a Relax tensor that holds `x`, with its result."""
    dtype, w = fp8.register(fmt), rounded(RANDOM.integers(-2, 3, (16, 4)) / 2, fmt)
    weights, half = fp8.const(w, dtype), fp8.const(np.array(0.5), dtype)
    wide, exponentials = x.astype(np.float64), np.exp(x.astype(np.float64))
    return [
        (lambda x: (x + x) * x, rounded(rounded(x + x, fmt) * x, fmt)),
        (lambda x: x * half, rounded(x * rounded(0.5, fmt), fmt)),
        (R.nn.relu, np.maximum(x, 0)),
        (lambda x: R.where(R.greater(x, half), x, R.zeros_like(x)), np.where(x > rounded(0.5, fmt), x, 0)),
        (lambda x: R.concat([R.permute_dims(x)] * 2), np.concatenate([x.T] * 2)),
        (lambda x: R.sum(x, 1), rounded(wide.sum(1), fmt)),
        (lambda x: R.max(x, 0), x.max(0)),
        (lambda x: R.matmul(x, weights), rounded(wide @ w, fmt)),
        (lambda x: R.ones((3,), dtype), np.ones(3)),
        (lambda x: R.astype(relax.const(1e6, "float32"), dtype), fmt.max),
        (lambda x: R.astype(R.astype(x, "float8_e5m2"), dtype), rounded(rounded(x, E5M2), fmt)),
        (
            lambda x: fp8.apply(R.nn.softmax, x),
            rounded(exponentials / exponentials.sum(1, keepdims=True), fmt),
        ),
    ]


def module(fmt, cases):
    x = variable("x", (tirx.Var("m", "int64"), 16), fp8.register(fmt))
    return relax_module([x], lambda x: relax.Tuple([function(x) for function, _ in cases]))


@pytest.mark.parametrize("fmt", [E4M3, FNUZ, FP4, E2M5, E5M6, NF4], ids=name_of)
def test_each_operator_computes_in_float32_and_rounds_once(fmt, target):
    codes = fp8.encode(RANDOM.standard_normal((9, 16)), fmt)
    cases = graphs(fmt, decoded(codes, fmt))
    main = relax.VirtualMachine(fp8.compile(module(fmt, cases), target), tvm_device(target))["main"]
    results = main(tvm.runtime.tensor(as_argument(codes, fmt), tvm_device(target)))
    for index, (got, (_, expected)) in enumerate(zip(results, cases, strict=True)):
        np.testing.assert_array_equal(decoded(got.numpy().view(fmt.storage), fmt), expected, f"case {index}")


def test_those_operators_go_through_the_cuda_compiler():
    executable = fp8.compile(module(E2M5, graphs(E2M5, np.ones((9, 16)))), HOPPER)
    assert "none" not in {choice.schedule for choice in fp8.explain(executable)}


@pytest.mark.parametrize("fmt", [E4M3, E5M2], ids=name_of)
@pytest.mark.parametrize("scale", [np.float32(0.3), np.array([0.3, 7], np.float32)], ids=["tensor", "axis"])
def test_quantize_and_dequantize(fmt, scale, target):
    factors = relax.const(scale), relax.const(np.zeros_like(scale, np.float16))
    codes, x = all_codes(fmt).reshape(2, 128), RANDOM.standard_normal((2, 128), np.float32) * 100
    mod = relax_module([variable("x", x.shape, fmt.name)], lambda x: R.dequantize(x, *factors, axis=0))
    got = run_relax(fp8.compile(mod, target), target, codes.view(fmt.name))
    assert_same_floats(got, decoded(codes, fmt) * scale.reshape(-1, 1))
    mod = relax_module(
        [variable("x", x.shape)], lambda x: R.quantize(x, *factors, axis=0, out_dtype=fmt.name)
    )
    assert_same_floats(run_relax(fp8.compile(mod, target), target, x), rounded(x / scale.reshape(-1, 1), fmt))


def test_moving_an_infinity_does_not_saturate_it():
    mod = relax_module([variable("x", (16, 16), "float8_e5m2")], R.permute_dims)
    codes = all_codes(E5M2).reshape(16, 16)
    got = run_relax(fp8.compile(mod, "llvm"), "llvm", codes.view("float8_e5m2"))
    np.testing.assert_array_equal(got.view(np.uint8), codes.T)


def test_tvms_own_packed_constants():
    values = np.array([0.5, -6, 3, 0, 1.5], "float4_e2m1fn")
    mod = relax_module([variable("x", (5,))], lambda x: x + R.astype(relax.const(values), "float32"))
    assert_same_floats(run_relax(fp8.compile(mod, "llvm"), "llvm", np.zeros(5, np.float32)), values)


def test_each_side_of_a_branch():
    fp8.register(E2M5)

    @relax_script.function
    def main(x: relax_script.Tensor((2,), "custom[e2m5]8"), adds: relax_script.Tensor((), "bool")):
        if adds:  # noqa: SIM108
            y = R.add(x, x)
        else:
            y = R.multiply(x, x)
        return y

    executable, x = fp8.compile(main, "llvm"), fp8.encode([1, 0.5], E2M5)
    results = [run_relax(executable, "llvm", x, np.array(adds)) for adds in (True, False)]
    assert fp8.decode(results, E2M5).tolist() == [[2, 1], [1, 0.25]]


def test_a_te_function_called_from_relax():
    def square(x):
        return te.compute(x.shape, lambda i: x[i] * x[i])

    x = variable("x", (256,), fp8.register(E2M5))
    mod = relax_module([x], lambda x: relax.BlockBuilder.current().emit_te(square, x))
    got = run_relax(fp8.compile(mod, "llvm"), "llvm", all_codes(E2M5))
    assert_same_floats(decoded(got, E2M5), rounded(decoded(all_codes(E2M5), E2M5) ** 2, E2M5))
