import weakref

import numpy as np
import pytest
import tvm
from support import relax_module, variable
from tvm import relax, tirx

from tvm_fp8.compat.vm_memory import FORGET_RESULT, providing, with_provided_memory
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.relax.lower import lower

X = np.random.default_rng(0).standard_normal((3, 64), np.float32)


@pytest.fixture(scope="module")
def lowered():
    """A softmax over columns, which keeps their maxima and sums in workspaces."""
    x = variable("x", (tirx.Var("m", "int64"), 64))
    mod = relax_module([x], lambda x: relax.op.nn.softmax(relax.op.cumsum(x, axis=0), axis=0))
    return lower(mod, resolve_target("llvm"))[0]


def machine(mod):
    return relax.VirtualMachine(build(mod, resolve_target("llvm")), tvm.cpu(), "pooled")


def test_the_stock_machine_moves_its_tensors_from_call_to_call(lowered):
    main = machine(lowered)["main"]
    first, second = main(tvm.runtime.tensor(X)), main(tvm.runtime.tensor(X))
    assert first.data_ptr() != second.data_ptr()


def test_ours_asks_for_the_same_blocks_in_each_call_and_can_let_them_go(lowered):
    ours, blocks, asked = machine(with_provided_memory(lowered)), {}, []

    def provide(name, size, is_result):
        asked.append((name, size, is_result))
        spare = np.zeros(size + 64, np.uint8)
        return tvm.runtime.from_dlpack(blocks.setdefault(name, spare[-spare.ctypes.data % 64 :][:size]))

    for _ in range(2):
        with providing(provide):
            got = ours["main"](tvm.runtime.tensor(X)).numpy()
        np.testing.assert_allclose(got, np.exp(X.cumsum(0)) / np.exp(X.cumsum(0)).sum(0), rtol=1e-5)
    assert asked[: len(blocks)] == asked[len(blocks) :]
    assert any(name.startswith("softmax") and block.any() for name, block in blocks.items())
    (result,) = {name for name, _, is_result in asked if is_result}
    assert blocks[result].tobytes() == got.tobytes()

    held = weakref.ref(blocks.pop(result))
    assert held() is not None
    ours[FORGET_RESULT]()
    assert held() is None
