"""Tensors past 2^31 elements, where a 32-bit index wraps around.

Each is zero but for a few rows, which a wrapped index would read from or write to somewhere else.
"""

import fcntl
import gc

import numpy as np
import psutil
import pytest
import torch
import tvm
from support import assert_linear, relax_module, torch_quantize, variable
from tvm import relax, te, tirx

import tvm_fp8 as fp8

WIDTH = 4096
ROWS = 2**31 // WIDTH + 128
MARKED = [0, ROWS // 2, ROWS - 129, ROWS - 128, ROWS - 1]
E4M3, BF16 = torch.float8_e4m3fn, torch.bfloat16


@pytest.fixture(autouse=True)
def one_at_a_time(device, folder_of_this_run):
    with (folder_of_this_run / "huge tensors").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        free = torch.cuda.mem_get_info()[0] if device == "cuda" else psutil.virtual_memory().available
        if free < 10 * 2**30:
            pytest.skip("needs 10 GiB of free memory")
        yield
        gc.collect()
        torch.cuda.empty_cache()


def with_marked_rows(rows, device):
    """On a CPU, the pages that are never written take no memory."""
    shape = ROWS, rows.shape[1] * rows.itemsize
    if device == "cuda":
        tensor = torch.zeros(shape, dtype=torch.uint8, device=device)
    else:
        pages = torch.from_numpy(np.zeros(shape[0] * shape[1] + 64, np.uint8))
        tensor = pages[-pages.data_ptr() % 64 :][: shape[0] * shape[1]].view(shape)
    tensor[MARKED] = rows.view(torch.uint8).to(device)
    return tensor.view(rows.dtype)


def marked_rows(tensor):
    """The others must be zero."""
    words = tensor.view(torch.int64)
    used = [start + words[start : start + 2**14].any(1).nonzero() for start in range(0, ROWS, 2**14)]
    assert torch.cat(used).flatten().tolist() == MARKED
    return words[MARKED].view(tensor.dtype)


def huge_and_small(device, width=WIDTH):
    small = fp8.quantize(torch.randn(len(MARKED), width, device=device))
    scale = torch.ones(ROWS, 1, device=device)
    scale[MARKED] = small.scale
    return fp8.QuantizedTensor(with_marked_rows(small.data, device), scale), small


def paths(device):
    return [None, "register", "direct"] if device == "cuda" else [None]


@pytest.mark.parametrize("scaling", ["row", "tensor"])
def test_quantize(scaling, device):
    rows = torch.randn(len(MARKED), WIDTH, dtype=BF16)
    got, (data, _) = (
        fp8.quantize(with_marked_rows(rows, device), scaling=scaling),
        torch_quantize(rows, scaling=scaling),
    )
    assert torch.equal(marked_rows(got.data).cpu().float(), data.float())


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])  # on a CPU, its 8 GiB take 20 s to write
def test_dequantize(device):
    huge, small = huge_and_small(device)
    assert torch.equal(marked_rows(huge.dequantize()), small.data.float() * small.scale)


def test_activations(device):
    (huge, small), w = huge_and_small(device), fp8.quantize(torch.randn(16, WIDTH, device=device))
    for cast in paths(device):
        assert_linear(marked_rows(fp8.linear(huge, w, cast=cast)), small, w)


def test_weights(device):
    huge, small = huge_and_small(device)
    for m in (2, 256) if device == "cuda" else (2,):
        x = fp8.quantize(torch.randn(m, WIDTH, device=device))
        for cast in paths(device):
            assert_linear(marked_rows(fp8.linear(x, huge, cast=cast).T.contiguous()).T, x, small)


def test_an_output(device):
    (tall, small), w = huge_and_small(device, 16), fp8.quantize(torch.randn(WIDTH, 16, device=device))
    for cast in paths(device):
        assert_linear(marked_rows(fp8.linear(tall, w, out_dtype=BF16, cast=cast)), small, w)


def negation(rows):
    x = te.placeholder((rows, WIDTH), "float8_e4m3fn", "x")
    return [x, te.compute(x.shape, lambda i, j: fp8.const(0, x.dtype) - x[i, j])]


@pytest.mark.parametrize("rows", [ROWS, tirx.Var("m", "int32")], ids=["fixed", "symbolic"])
def test_a_te_program_gets_wide_indices(rows, device, target):
    huge, small = huge_and_small(device)
    fp8.compile(negation(rows), target)(huge.data, out := with_marked_rows(small.data, device))
    assert torch.equal(marked_rows(out).float(), -small.data.float())


def test_a_function_with_narrow_indices_is_refused(device, target):
    (huge, _), m = huge_and_small(device), tirx.Var("m", "int32")
    with pytest.raises(ValueError, match=r"x has 2148007936 elements.*int64"):
        fp8.compile(te.create_prim_func(negation(ROWS)), target)
    with pytest.raises(ValueError, match=r"x has 2148007936 elements.*int64"):
        fp8.compile(te.create_prim_func(negation(m)), target)(huge.data, huge.data)
    x, k = te.placeholder((m,)), te.reduce_axis((0, m))
    pairs = te.compute((m, m), lambda i, j: x[i] * x[j], "pairs")
    sums = fp8.compile(te.create_prim_func([x, te.compute((m,), lambda i: te.sum(pairs[i, k], k))]), target)
    with pytest.raises(ValueError, match="pairs has 4294967296 elements"):
        sums(*torch.ones(2, 2**16, device=device))


def test_a_relax_function(device, target):
    x = variable("x", (tirx.Var("m", "int64"), WIDTH), "bfloat16")
    executable = fp8.compile(relax_module([x], lambda x: relax.op.astype(x, "float8_e4m3fn")), target)
    rows = torch.randn(len(MARKED), WIDTH, dtype=BF16)
    out = relax.VirtualMachine(executable, tvm.device(device), memory_cfg="naive")["main"](
        tvm.runtime.from_dlpack(with_marked_rows(rows, device))
    )
    assert torch.equal(marked_rows(torch.from_dlpack(out)).cpu().float(), rows.to(E4M3).float())
