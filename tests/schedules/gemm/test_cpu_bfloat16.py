"""FP8 products in x86's bfloat16 instructions. A CPU that lacks them runs a model of Intel's pseudocode."""

import contextlib
import platform
import re

import pytest
import torch
from support import assert_linear, encoding
from tvm import tirx
from tvm.script import tirx as T
from tvm.target import codegen

import tvm_fp8 as fp8
from tvm_fp8.intrinsics import x86
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.ops import Linear
from tvm_fp8.runtime.linear import plan_linear
from tvm_fp8.schedules.core.vectors import scratch

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="builds x86 code")
FEATURES = {"cooperlake": "avx512bf16", "sapphirerapids": "amx-bf16"}


def target_of(cpu):
    return resolve_target({"kind": "llvm", "mcpu": cpu})


def modelled_dot(sums, a, b):
    def halves(word):
        bits = T.reinterpret("uint32x16", word)
        return [T.reinterpret("float32x16", (each >> 16) << 16) for each in (bits, bits << 16)]

    return sums + sum(x * y for x, y in zip(halves(a), halves(b), strict=True))


def model_the_instructions(monkeypatch):
    held = {}

    def row(tile, nth):
        return tirx.Ramp((tile * 16 + nth) * 16, 1, 16)

    def line(index, nth, pitch):
        start = tirx.Cast("int32", index + nth * pitch)
        return tirx.Ramp(start, 1, 16)

    @contextlib.contextmanager
    def in_task(_):
        held["tiles"] = scratch(8 * 16 * 16)
        yield

    def load(tile, buffer, index, pitch, is_reused=True):
        with T.serial(16) as nth:
            T.buffer_store(held["tiles"], buffer[line(index, nth, pitch)], [row(tile, nth)])

    def store(tile, buffer, index, pitch):
        with T.serial(16) as nth:
            T.buffer_store(buffer, held["tiles"][row(tile, nth)], [line(index, nth, pitch)])

    def multiply(sums, a, b):
        tiles = held["tiles"]
        with T.serial(16) as i, T.serial(16) as k:
            pair = tirx.Broadcast(tiles[(a * 16 + i) * 16 + k], 16)
            T.buffer_store(tiles, modelled_dot(tiles[row(sums, i)], pair, tiles[row(b, k)]), [row(sums, i)])

    monkeypatch.setattr("tvm_fp8.schedules.gemm.cpu.products._Tiles.in_task", in_task)
    models = {"dot": modelled_dot, "with_dots": contextlib.nullcontext, "multiply_tiles": multiply}
    models |= {"load_tile": load, "store_tile": store, "may_use_tiles": lambda: tirx.const(True)}
    for name, model in models.items():
        monkeypatch.setattr(x86, name, model)


@pytest.mark.parametrize(
    ("cpu", "is_refused"), [("cooperlake", False), ("sapphirerapids", False), ("sapphirerapids", True)]
)
def test_every_edge_is_right(cpu, is_refused, monkeypatch):
    if not codegen.target_has_features(FEATURES[cpu], here := resolve_target("llvm")):
        model_the_instructions(monkeypatch)
    if is_refused:
        monkeypatch.setattr(x86, "may_use_tiles", lambda: tirx.const(False))
    w, kernel = fp8.quantize(torch.randn(101, 1061), "e5m2"), None
    for m in (17, 64, 530):
        x, out = fp8.quantize(torch.randn(m, 1061)), torch.full((m, 101), torch.nan)
        op, _, inputs = plan_linear(x, w)
        kernel = kernel or build(op.function(op.variants(target_of(cpu))[-1:]), here)
        kernel(*(tensor.value for tensor in inputs.values()), out)
        assert_linear(out, x, w)


@pytest.mark.parametrize(
    ("cpu", "x", "instruction"),
    [
        ("znver4", encoding(), "vdpbf16ps"),
        ("sapphirerapids", encoding(), "tdpbf16ps"),
        ("sapphirerapids", "float32", None),
        ("sapphirerapids", encoding(scaling=(1, 128)), None),
    ],
    ids=str,
)
def test_they_are_used_where_they_are_exact(cpu, x, instruction):
    op, target = Linear(64, 256, x, encoding(), None, "float32"), target_of(cpu)
    assembly = build(op.function(op.variants(target)[-1:]), target).mod.inspect_source("asm")
    assert (
        re.findall(r"[vt]dpbf16ps", assembly).count(instruction) if instruction else "dpbf16" not in assembly
    )
