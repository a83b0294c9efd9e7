"""A model's kernels go through the cache one by one."""

import numpy as np
import pytest
import tvm
from support import relax_module, variable
from tvm import relax
from tvm.relax import op as R

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import device_of, resolve_target
from tvm_fp8.relax import executable
from tvm_fp8.schedules.core.records import Records

X, W = (np.random.default_rng(n).standard_normal((n, 32), np.float32) for n in (3, 32))


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Whether each thing that has been built was a kernel, and not a graph."""
    monkeypatch.setenv("TVM_FP8_CACHE_DIR", str(tmp_path))
    found, build = [], executable.build
    monkeypatch.setattr(
        executable, "build", lambda mod, to: found.append(not isinstance(mod, tvm.IRModule)) or build(mod, to)
    )
    return found


def run(depth, target):
    def layers(x):
        for _ in range(depth):
            x = R.linear(x, relax.const(W))
        return x

    mod = fp8.quantize_module(relax_module([variable("x", X.shape)], layers), "weight-only")[0]
    target = resolve_target(target)
    library = executable.Compilation(mod, target, Records.open(None, target)).load()
    got = relax.VirtualMachine(library, device_of(target))["main"](tvm.runtime.tensor(X, device_of(target)))
    expected = X @ np.linalg.matrix_power(fp8.quantize(W).dequantize().T.astype(float), depth)
    np.testing.assert_allclose(got.numpy(), expected, atol=1e-4 * np.abs(expected).max())


def test_layers_and_models_share_a_kernel(builds, target):
    run(3, target)
    assert sorted(builds) == [False, True]
    run(1, target)
    run(3, target)
    assert sorted(builds) == [False, False, True]


def test_whichever_entry_is_damaged_is_built_again(builds, target, tmp_path):
    run(1, target)
    for entry in list(tmp_path.iterdir()):
        entry.unlink()
        entry.write_bytes(b"damaged")
        run(1, target)
    assert sorted(builds) == [False, False, True, True]


def test_a_kernels_error_is_raised(builds, monkeypatch):
    def refuse(description, target, build):
        if description.startswith("tvm_fp8_kernel_linear"):
            raise InterruptedError("from a thread")
        return build().jit()

    monkeypatch.setattr(executable, "load_or_build", refuse)
    with pytest.raises(InterruptedError, match="from a thread"):
        run(1, "llvm")
