from support import HOPPER
from tvm import te
from tvm.s_tir import dlight
from tvm.target import Target

from tvm_fp8.compat.dlight_arch import for_dlight


def uses_tensor_cores(target):
    a, b, k = *(te.placeholder((256, 256), "float16") for _ in range(2)), te.reduce_axis((0, 256))
    func = te.create_prim_func([a, b, te.compute((256, 256), lambda i, j: te.sum(a[i, k] * b[j, k], k))])
    return "wmma" in dlight.gpu.Matmul().apply(func, target, False).mod.script()


def test_stock_dlight_finds_no_tensor_cores_on_sm_90a():
    assert not uses_tensor_cores(Target(HOPPER))


def test_it_does_on_the_target_that_we_give_it():
    assert uses_tensor_cores(for_dlight(Target(HOPPER)))
