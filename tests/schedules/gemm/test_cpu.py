import platform
import re

import numpy as np
import pytest
import torch
from support import assert_linear, encoding

import tvm_fp8 as fp8
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.runtime.linear import plan_linear

WEIGHT_ONLY = Linear(64, 64, "float32", encoding(), None, "float32")


def kernel(op, **target):
    resolved = resolve_target({"kind": "llvm", **target})
    return build(op.function(op.variants(resolved)), resolved)


@pytest.mark.parametrize(
    ("triple", "cpu", "pattern"),
    [
        ("x86_64-linux-gnu", "skylake-avx512", r"vfmadd\d+ps.*zmm"),
        ("x86_64-linux-gnu", "haswell", r"vfmadd\d+ps.*ymm"),
        ("aarch64-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_each_instruction_set_gets_its_widest_multiply_add(triple, cpu, pattern):
    assembly = kernel(WEIGHT_ONLY, mtriple=triple, mcpu=cpu).mod.inspect_source("asm")
    assert re.search(pattern, assembly) and "TVMBackendParallelLaunch" in assembly


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
def test_narrower_instruction_sets_are_right(cpu):
    w, compiled = fp8.quantize(torch.randn(101, 603)), None
    for m in (1, 3, 40):
        x, out = torch.randn(m, 603), torch.full((m, 101), np.nan)
        op, _, inputs = plan_linear(x, w)
        compiled = compiled or kernel(op, mcpu=cpu)
        compiled(*(tensor.value for tensor in inputs.values()), out)
        assert_linear(out, x, w)


def test_a_large_layer_is_right_on_each_side_of_each_change_of_kernel():
    w = fp8.quantize(torch.randn(7700, 1100))
    for m in (8, 9, 16, 17):
        x = torch.randn(m, 1100)
        assert_linear(fp8.linear(x, w), x, w)
