import gc
import weakref

import numpy as np
import pytest
from tvm.script import tirx as T

from tvm_fp8.compat.ptx_cycles import release_callers


@pytest.fixture
def callers_tensor():
    """A weak reference to a local variable of a function that emitted an overloaded instruction."""

    def caller():
        tensor = np.zeros(1)

        @T.prim_func
        def kernel(x: T.Buffer((2,), "uint32")):
            T.device_entry()
            T.ptx.shfl_sync.idx.b32(x[0], x[1], T.uint32(0), T.uint32(31), T.uint32(1))

        return weakref.ref(tensor)

    gc.disable()
    yield caller()
    gc.enable()


def test_stock_tvm_keeps_its_callers_tensor_until_we_release_it(callers_tensor):
    assert callers_tensor() is not None
    release_callers()
    assert callers_tensor() is None
