import numpy as np
import pytest
from by_hand import tensorized
from references import all_codes, decoded
from support import HOPPER, assert_same_floats, kernels_of, run_tir

import tvm_fp8 as fp8

# The path, the operands, other options, the architecture, and the instructions that it must give.
CASES = [
    ("register", "e4m3", "e4m3", {}, "sm_89", ["LDSM", "F2FP.F16.E4M3", "HMMA.16816.F32"]),
    ("register", "e4m3", "e5m2", {"accumulate": "float16"}, "sm_80", ["LDSM", "HMMA.16816.F16"]),
    ("register", "bfloat16", "e5m2", {"scope": "shared"}, "sm_80", ["LDSM", "HMMA.16816.F32.BF16"]),
    ("shared", "e5m2", "e4m3", {"multiply_in": "bfloat16"}, "sm_89", ["LDSM", "HMMA.16816.F32.BF16"]),
    ("shared", "float16", "e4m3", {}, "sm_80", ["LDSM", "HMMA.16816.F32"]),
    ("direct", "float16", "e4m3", {}, "sm_80", ["HMMA.16816.F32"]),
    ("native", "e4m3", "e5m2", {}, "sm_89", ["LDSM", "QMMA.16832.F32.E4M3.E5M2"]),
    ("native", "e5m2", "e5m2", {"accumulate": "float16"}, "sm_89", ["QMMA.16832.F16.E5M2.E5M2"]),
]
each_case = pytest.mark.parametrize(("cast", "a", "b", "options", "arch", "instructions"), CASES, ids=str)


def multiply(executable, codes, dtype="float32"):
    return run_tir(executable, "cuda", codes, (len(codes[0]), len(codes[1])), dtype)


def held_as(values, name):
    return np.asarray(values, np.float32).astype(fp8.get_format(name).name)


@each_case
def test_fragments_stay_in_registers(cast, a, b, options, arch, instructions, tmp_path):
    target = {"kind": "cuda", "arch": arch}
    (code,) = kernels_of(fp8.compile(tensorized(cast, a, b, target, **options), target), arch, tmp_path)
    assert [name for name in instructions if name not in code] == []
    assert ("LDSM" in code) == (cast != "direct")


@pytest.mark.gpu
@each_case
def test_small_integers_are_exact(cast, a, b, options, arch, instructions, older_gpu):
    target, random = older_gpu(arch), np.random.default_rng(0)
    x, w = (random.integers(-3, 4, (rows, 256)) for rows in (128, 192))
    executable = fp8.compile(tensorized(cast, a, b, target, **options), target)
    got = multiply(executable, [held_as(x, a), held_as(w, b)], options.get("accumulate", "float32"))
    np.testing.assert_array_equal(got, x @ w.T)


@pytest.mark.gpu
@pytest.mark.parametrize("arch", ["sm_80", None])
@pytest.mark.parametrize("wide", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_every_code_is_widened_exactly_in_each_byte(name, wide, arch, older_gpu):
    target, fmt = older_gpu(arch), fp8.get_format(name)
    codes = np.zeros((4, 256, 64), np.uint8)
    for byte in range(4):
        codes[byte, :, byte] = all_codes(fmt)
    executable = fp8.compile(tensorized("register", wide, name, target, size=(64, 1024, 64)), target)
    got = multiply(executable, [np.ones((64, 64), wide), codes.reshape(1024, 64).view(fmt.name)])
    assert_same_floats(got[0], np.tile(decoded(all_codes(fmt), fmt) + 0.0, 4))


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (["native"], {"target": {"kind": "cuda", "arch": "sm_80"}}, "needs sm_89"),
        (["native", "float16"], {}, "e4m3 or e5m2 on both sides"),
        (["register"], {"target": "llvm"}, "for a CPU"),
        (["registers"], {}, "cast must be one of"),
        (["shared", "e2m1fn"], {}, "cannot multiply float4_e2m1fn"),
        (["shared", "float16", "bfloat16"], {}, "cannot multiply float16 by bfloat16"),
        (["register", "bfloat16"], {"accumulate": "float16"}, "with no bfloat16"),
        (["native"], {"instruction": "wmma"}, "instruction must be"),
        (["native"], {"instruction": "wgmma", "accumulate": "float16"}, "float32 alone"),
        (["native"], {"instruction": "wgmma", "target": {"kind": "cuda", "arch": "sm_89"}}, "not sm_89"),
        (["register"], {"scope": "local"}, "scope must be"),
    ],
)
def test_bad_input_is_named(args, options, message):
    with pytest.raises(ValueError, match=message):
        fp8.tensor_intrins(*args, **{"target": HOPPER} | options)
