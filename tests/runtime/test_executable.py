import operator

import numpy as np
import pytest
import torch
import tvm
from references import E2M5
from support import compile_elementwise

import tvm_fp8 as fp8


def adder(dtype):
    return compile_elementwise([operator.add], "llvm", [dtype] * 2, 64, lanes=16)[0]


@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "float4_e2m1fn", "float32"])
def test_numpy_arrays_at_any_address_and_stride(dtype):
    add, memory = adder(dtype), np.ones(300, dtype)
    add(memory[1:65], np.broadcast_to(memory[0], 64), memory[101:229:2])
    assert memory.astype(np.float32).tolist() == [2 if i in range(101, 229, 2) else 1 for i in range(300)]
    add["main"](*[memory[1:65]] * 3)
    assert memory[:66].astype(np.float32).tolist() == [1, *[2] * 64, 1]


def test_torch_tensors_and_codes():
    ones, out = torch.ones(64).to(torch.float8_e4m3fn), torch.empty(64, dtype=torch.uint8)
    adder("float8_e4m3fn")(ones, ones.view(torch.uint8), out)
    assert (out.view(torch.float8_e4m3fn).float() == 2).all()


def test_tvm_tensors_of_a_custom_dtype():
    dtype, codes = fp8.register(E2M5), tvm.runtime.tensor(fp8.encode(np.ones(64), E2M5))
    out = tvm.runtime.empty((64,), dtype)
    adder(dtype)(codes._create_view((64,), dtype), codes, out)
    assert (fp8.decode(out._create_view((64,), "uint8").numpy(), E2M5) == 2).all()


@pytest.mark.parametrize(
    ("dtype", "value", "error", "message"),
    [
        (
            "float8_e4m3fn",
            np.ones(64, "float8_e5m2"),
            TypeError,
            "is float8_e5m2: convert it to float8_e4m3fn",
        ),
        ("custom[e2m5]8", np.ones(64, "float8_e5m2"), TypeError, "convert it to uint8"),
        (
            "float4_e2m1fn",
            tvm.runtime.empty((64,), "float4_e2m1fn"),
            TypeError,
            "packs its float4_e2m1fn codes",
        ),
        ("float32", torch.ones(65)[1:], ValueError, "misaligned"),
    ],
)
def test_bad_input_is_named(dtype, value, error, message):
    fp8.register(E2M5)
    with pytest.raises(error, match=message):
        adder(dtype)(value, value, value)
