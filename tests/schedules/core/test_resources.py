"""What `explain` says of a kernel's config, registers and shared memory."""

import pickle

import numpy as np
from support import HOPPER, encoding
from tvm import te, topi

import tvm_fp8 as fp8
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.schedules.core import records


def test_one_of_our_kernels():
    op, target = Linear(4096, 4096, encoding(), encoding(), None, "bfloat16"), resolve_target(HOPPER)
    (choice,) = records.choices(op, target, 4096)
    assert choice.config in {each.config for each in op.candidates(target)}
    assert (choice.registers, choice.spilled_bytes) == (168, 0)  # all that 384 threads can have
    assert 192 * 1024 < choice.shared_bytes <= 227 * 1024
    assert pickle.loads(pickle.dumps(choice)) == choice


def test_a_kernel_of_dlight():
    x, w = (te.placeholder((256, 256), "float16", name) for name in "xw")
    (choice,) = fp8.explain(fp8.compile([x, w, topi.nn.matmul(x, w, transpose_b=True)], HOPPER))
    assert choice.registers > 32 and choice.shared_bytes >= 2 * 128 * 32 * 2 and not choice.config


def test_a_cpu_has_none():
    x = np.ones((2, 64), np.float32)
    (choice,) = fp8.explain(fp8.linear, x, fp8.quantize(x))
    assert choice.config.startswith("cpu_dots tokens=") and choice.registers is choice.shared_bytes is None
