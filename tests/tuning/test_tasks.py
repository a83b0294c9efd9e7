"""What gets tuned, in which spaces, and how it is searched."""

import ctypes
import functools
import math
import random
import struct

import numpy as np
import pytest
import torch
import tvm
from support import HOPPER, assert_linear, encoding, relax_module, variable
from tvm import relax, te, tirx
from typer.testing import CliRunner

import tvm_fp8 as fp8
from tvm_fp8.cli import app
from tvm_fp8.cli.tune import layer_of
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear, Quantize
from tvm_fp8.quantization.recipe import NAMED
from tvm_fp8.runtime.linear import plan_linear
from tvm_fp8.schedules.rules.matmul import recognised
from tvm_fp8.torch import quantize_
from tvm_fp8.tuning.harness import build_library
from tvm_fp8.tuning.operands import Pools
from tvm_fp8.tuning.search import propose
from tvm_fp8.tuning.tasks import Task, kernels_in, tasks_for

CPU, GPU = resolve_target("llvm"), resolve_target(HOPPER)
ROWWISE = Linear(4096, 4096, encoding(), encoding(), None, "bfloat16")


def matmul(m, n=72, k=200, transposed=False):
    depth = te.reduce_axis((0, k))
    a = te.placeholder((m, k), "float8_e4m3fn")
    b = te.placeholder((k, n) if transposed else (n, k), "float8_e4m3fn")

    def total(i, j):
        right = b[depth, j] if transposed else b[j, depth]
        return te.sum(a[i, depth].astype("float32") * right.astype("float32"), depth)

    return te.create_prim_func([a, b, te.compute((m, n), total)])


@pytest.mark.parametrize(("m", "count"), [(7, 1), (tirx.Var("m", "int64"), 6)], ids=["static", "symbolic"])
def test_equal_layers_are_tuned_once_and_a_symbolic_m_in_ranges(m, count):
    weights = [
        relax.const(each) for each in np.random.default_rng(0).standard_normal((3, 64, 64), np.float32)
    ]
    plain = relax_module([variable("x", (m, 64))], lambda x: functools.reduce(relax.op.matmul, weights, x))
    tasks = tasks_for(kernels_in(fp8.quantize_module(plain, fp8.Recipe())[0], CPU, None), CPU, None)
    assert len(tasks) == count and len({task.op.key for task in tasks}) == 1
    covered = [each for task in tasks for each in range(task.ranges[0][0], task.ranges[0][1] + 1)]
    assert covered == ([7] if count == 1 else list(range(1, 513)))


@pytest.mark.parametrize(
    ("arch", "cast", "families"),
    [
        (
            "sm_90a",
            None,
            "hopper_swapped hopper_transposed hopper_wide mma_direct mma_native mma_register mma_shared",
        ),
        ("sm_80", None, "mma_direct mma_register mma_shared"),
        ("sm_89", "shared", "mma_shared"),
    ],
)
def test_the_place_of_the_cast_is_a_choice(arch, cast, families):
    found = recognised(matmul(64, 256, 256), cast).candidates(resolve_target({"kind": "cuda", "arch": arch}))
    assert sorted({each.family for each in found}) == families.split()
    assert len({each.config for each in found}) == len(found)


def test_kernels_that_start_early_share_no_function_with_those_that_do_not():
    assert all(each.dependent_launch for each in ROWWISE.candidates(GPU))
    late = Linear(64, 64, encoding(), encoding(), None, "float32", cast="direct")
    early = Linear(64, 64, encoding(), encoding(), None, "float32")
    mixed = early.function([late.candidates(GPU)[0], early.candidates(GPU)[0]])
    assert "tirx.kernel_launch_params" not in mixed.attrs


@pytest.mark.parametrize("seed", range(4))
def test_random_cpu_configs_are_right_at_their_edges(seed):
    x_as, w_as = ("row", "row") if seed % 2 else ((1, 32), (16, 32))
    w = fp8.quantize(torch.randn(203, 1100), scaling=w_as)
    inputs = [fp8.quantize(torch.randn(m, 1100), scaling=x_as) for m in (1, 7, 65, 300)]
    kernel = plan_linear(inputs[0], w)[0]
    family = [each for each in kernel.candidates(CPU) if ("dots" in each.family) == (seed == 0)]
    compiled = build(kernel.function([random.Random(seed).choice(family)]), CPU)
    for x in inputs:
        out = torch.empty(x.shape[0], 203)
        compiled(x.data, x.scale, w.data, w.scale, out)
        assert_linear(out, x, w)


@pytest.mark.parametrize(("n", "transposed"), [(72, False), (77, True), (3, True)])
def test_a_matmul_in_te_gets_the_cpu_kernels(n, transposed):
    compiled = fp8.compile(matmul(tirx.Var("m", "int64"), n, transposed=transposed), "llvm")
    first = "cpu_strips" if n == 77 else "cpu_dots"
    assert [c.schedule.split()[0] for c in fp8.explain(compiled)] == [first, first, "cpu_panels"]
    for m in (1, 7, 70):
        a, b = (np.random.default_rng(m).integers(-8, 9, (rows, 200)) for rows in (m, n))
        out, stored = np.empty((m, n), np.float32), np.ascontiguousarray(b.T) if transposed else b
        compiled(a.astype("float8_e4m3fn"), stored.astype("float8_e4m3fn"), out)
        np.testing.assert_array_equal(out, a @ b.T)


@pytest.mark.skipif(tvm.cuda().exist, reason="a driver compiles the kernels itself")
@pytest.mark.parametrize(
    ("op", "config"),
    [(ROWWISE, "hopper_wide tile_n=64"), (Quantize(4096, "bfloat16", encoding()), "default")],
    ids=["linear", "quantize"],
)
def test_a_candidate_for_a_remote_gpu_holds_machine_code(op, config, tmp_path):
    build_library(op, config, str(GPU), str(tmp_path / "kernel.so"))
    start = ctypes.addressof(
        ctypes.c_char.in_dll(ctypes.CDLL(tmp_path / "kernel.so"), "__tvm_ffi__library_bin")
    )
    blob = ctypes.string_at(start + 8, ctypes.c_uint64.from_address(start).value)
    module = blob[blob.index(struct.pack("<Q4s", 4, b"cuda")) + 12 :]
    code = module.index(b"\x7fELF")
    assert struct.unpack_from("<QQ5s", module) == (len(module) - 8, 5, b"cubin")
    assert struct.unpack_from("<Q", module, code - 8) == (len(module) - code,)


def test_outputs_may_differ_by_one_step_and_no_more():
    pools = Pools(Task(Linear(24, 8, "float32", encoding(), None, "bfloat16"), ((2, 2),)))
    expected = np.full(pools.output_bytes, 0xFF, np.uint8)
    expected[:96] = np.arange(1, 49).astype("bfloat16").view(np.uint8)
    for place, steps, agrees in ((20, 1, True), (20, 3, False), (48, -1, False)):
        got = expected.copy()
        got.view(np.int16)[place] += steps
        assert pools.agree(got, expected) == agrees


def test_the_cost_model_leads_the_search():
    """On a made-up landscape, so that the test needs no GPU."""
    space = Task(ROWWISE, ((128, 128),)).space(GPU)
    best = {"rows": 64, "tokens": 64, "split": 2, "blocks_per_sm": 1, "teams": 2}
    cost = {
        config: 1 + sum(abs(math.log2(each.knobs.get(name, 1) / value)) for name, value in best.items())
        for config, each in space.items()
    }
    times = {}
    for _ in range(4):
        proposed = propose(space, times, 8, GPU)
        assert len(set(proposed) - set(times)) == 8
        times |= {config: cost[config] for config in proposed}
    assert np.mean(list(times.values())[16:]) < 0.75 * np.mean(list(cost.values()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either a model or --shape"),
        ("--shape 0,8,8", "--shape takes M,N,K"),
        ("--shape 8,8", "--shape takes M,N,K"),
        ("--shape 1,2000000000,2000000000", "GiB, more than this machine's"),
        ("--shape 8,8,8 --trials 1", "2 or more trials"),
        ("--shape 8,8,8 --timeout 0", "timeout must be"),
        ("--shape 8,8,8 --dtype int8", "--dtype must be one of"),
        ("--shape any,8,8 --rows 9-3", "rows takes values of M"),
        ("--shape 8,8,8 --plot plot.txt", "--plot takes"),
        ("--shape 8,8,8 --tracker 127.0.0.1", "HOST:PORT/KEY"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message, tmp_path):
    command = ["tune", "--target", "llvm", "--work-dir", str(tmp_path / "work"), *options.split()]
    assert message in str(CliRunner().invoke(app, command).exception)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", sorted(set(NAMED) - {"static"}))
def test_a_shape_is_tuned_in_the_encodings_of_a_models_layer(name):
    model = torch.nn.Sequential(torch.nn.Linear(256, 128, bias=False))
    quantize_(model, name)
    op, _ = layer_of("any,128,256", NAMED[name], "float32", "float32")
    assert (op.x, op.w) == (model[0]._scheme.activations or "float32", model[0]._scheme.weights)


def test_a_program_with_no_kernel_of_ours_is_refused(tmp_path):
    a = te.placeholder((4,), "float8_e4m3fn")
    with pytest.raises(ValueError, match="nothing to tune"):
        fp8.tune([a, te.compute((4,), lambda i: a[i] + a[i])], "llvm", tmp_path)
