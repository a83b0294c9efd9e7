"""TOPI's operators on small floats, against float64 that is rounded as the manual says."""

import functools

import numpy as np
import pytest
import tvm
from references import E2M5, name_of, rounded
from support import HOPPER, tvm_device
from tvm import te, topi

import tvm_fp8 as fp8
from tvm_fp8.lowering.datatypes import format_of
from tvm_fp8.lowering.targets import resolve_target

E4M3, E5M2, SHAPE = fp8.get_format("e4m3"), fp8.get_format("e5m2"), (8, 256)


def in_order(step, x, axis, once):
    """Every partial result, each rounded."""
    steps = [np.moveaxis(x, axis, 0)[0]]
    for each in np.moveaxis(x, axis, 0)[1:]:
        steps.append(once(step(steps[-1], each)))
    return np.stack(steps, axis)


def softmax(x, once):
    powers = once(np.exp(once(x - x.max(1, keepdims=True))))
    return once(powers / in_order(np.add, powers, 1, once)[:, -1:])


def pool(kind):
    return lambda x: topi.nn.pool2d(topi.reshape(x, (1, 2, 16, 64)), (2, 2), (2, 2), (1, 1), (0,) * 4, kind)


def windows(x):
    return x.reshape(1, 2, 8, 2, 32, 2).swapaxes(3, 4).reshape(1, 2, 8, 32, 4)


def for_the_target(name, *args, **kwargs):
    return lambda x: getattr(topi.gpu if tvm.target.Target.current().kind.name == "cuda" else topi, name)(
        x, *args, **kwargs
    )


def places(*shape):
    return te.compute(shape, lambda *at: at[-1] * 37 % 256)


PLACES = np.arange(5) * 37
# Each operator, and its reference, which gets the rounding of one step.
OPERATORS = {
    "sum": (lambda x: topi.sum(x, 1), lambda x, once: in_order(np.add, x, 1, once)[:, -1]),
    "sum of all": (topi.sum, lambda x, once: in_order(np.add, x.flatten(), 0, once)[-1]),
    "prod": (lambda x: topi.prod(x, 0), lambda x, once: in_order(np.multiply, x, 0, once)[-1]),
    "max": (lambda x: topi.max(x, 1), lambda x, _: x.max(1)),
    "min": (lambda x: topi.min(x, 0), lambda x, _: x.min(0)),
    "argmax": (lambda x: topi.argmax(x, 1), lambda x, _: x.argmax(1)),
    "argmin": (lambda x: topi.argmin(x, 0), lambda x, _: x.argmin(0)),
    "softmax": (topi.nn.softmax, softmax),
    "max pool": (pool("max"), lambda x, _: windows(x).max(-1)),
    "mean pool": (pool("avg"), lambda x, once: once(in_order(np.add, windows(x), -1, once)[..., -1] / 4)),
    "cumsum": (for_the_target("cumsum", 0), lambda x, once: in_order(np.add, x, 0, once)),
    "take": (lambda x: topi.take(x, places(5), 1, mode="clip"), lambda x, _: x[:, PLACES]),
    "gather": (lambda x: topi.gather(x, 1, places(8, 5)), lambda x, _: x[:, PLACES]),
    "relu": (topi.nn.relu, lambda x, _: x.clip(0)),
}
ONLY_APPLIED = {
    "sort": (for_the_target("sort"), lambda x, _: np.sort(x)),
    "topk": (lambda x: for_the_target("topk", 3)(x)[0], lambda x, _: -np.sort(-x)[:, :3]),
    "abs": (topi.abs, lambda x, _: abs(x)),
}


def compiled(operator, fmt, target):
    x = te.placeholder(SHAPE, fp8.register(fmt))
    with resolve_target(target):
        y = operator(x)
    return fp8.compile([x, y], target), y


def run(operator, fmt, target):
    codes = fp8.encode(np.random.default_rng(0).standard_normal(SHAPE), fmt)
    executable, y = compiled(operator, fmt, target)
    is_small = format_of(y.dtype)
    out = tvm.runtime.empty([*map(int, y.shape)], "uint8" if is_small else str(y.dtype), tvm_device(target))
    executable(tvm.runtime.tensor(codes, tvm_device(target)), out)
    return fp8.decode(codes, fmt).astype(np.float64), fp8.decode(
        out.numpy(), fmt
    ) if is_small else out.numpy()


@pytest.mark.parametrize("fmt", [E4M3, E5M2], ids=name_of)
@pytest.mark.parametrize("name", OPERATORS)
def test_each_step_is_rounded_in_order(name, fmt, target):
    if (name, target) == ("cumsum", "cuda"):
        pytest.skip("TOPI's scan for a GPU adds in a tree")
    operator, reference = OPERATORS[name]
    x, got = run(operator, fmt, target)
    np.testing.assert_array_equal(got, reference(x, lambda each: rounded(each, fmt).astype(np.float64)))


@pytest.mark.parametrize("fmt", [E4M3, E2M5], ids=name_of)
@pytest.mark.parametrize("name", OPERATORS | ONLY_APPLIED)
def test_through_apply_the_result_is_rounded_once(name, fmt, target):
    operator, reference = (OPERATORS | ONLY_APPLIED)[name]
    x, got = run(functools.partial(fp8.apply, operator), fmt, target)
    expected = reference(x, lambda each: each)
    np.testing.assert_array_equal(got, expected if name.startswith("arg") else rounded(expected, fmt))


@pytest.mark.parametrize("name", ["sum", "argmax", "softmax", "mean pool", "cumsum"])
def test_they_pass_the_cuda_compiler(name):
    executable, _ = compiled(OPERATORS[name][0], E4M3, HOPPER)
    assert fp8.explain(executable)[0].registers > 0


@pytest.mark.parametrize(
    ("target", "message"), [("llvm", "sort in main cannot read float8_e4m3fn"), (HOPPER, "use topi.gpu.sort")]
)
def test_an_operator_that_cannot_work_is_named(target, message):
    with pytest.raises(ValueError, match=message):
        compiled(topi.sort, E4M3, target)


def test_a_scan_between_casts_has_every_stage_in_a_kernel():
    executable, _ = compiled(functools.partial(fp8.apply, OPERATORS["cumsum"][0]), E4M3, HOPPER)
    assert fp8.explain(executable)[0].registers > 0
