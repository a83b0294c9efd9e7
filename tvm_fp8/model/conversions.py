"""Kernels that change the dtype of a model's inputs and outputs on a GPU."""

import functools
from collections.abc import Callable

from tvm import tirx
from tvm.script import tirx as T

from ..lowering.pipeline import build
from ..runtime.cache import load_or_build
from ..runtime.kernels import target_of
from ..runtime.tensors import Device

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("bool", "uint8", "int8", "int16", "int32", "int64")
_THREADS, _EACH = 256, 8


def conversion(source: str, target: str) -> tirx.PrimFunc:
    count = tirx.Var("count", "int64")

    @T.prim_func(s_tir=True)
    def main(values: T.handle, result: T.handle) -> None:
        x = T.match_buffer(values, (count,), source)
        y = T.match_buffer(result, (count,), target)
        for block in T.thread_binding(T.ceildiv(count, _THREADS * _EACH), "blockIdx.x"):
            for thread in T.thread_binding(_THREADS, "threadIdx.x"):
                for step in T.unroll(_EACH):
                    i = T.meta_var((block * _EACH + step) * _THREADS + thread)
                    if i < count:
                        y[i] = T.Cast(target, x[i])

    return main


def checked_conversion(source: str, target: str) -> tirx.PrimFunc:
    """An integer outside `least` to `most` sets `refused`, and becomes zero, which indexes any table."""
    count = tirx.Var("count", "int64")

    @T.prim_func(s_tir=True)
    def main(values: T.handle, result: T.handle, flag: T.handle, least: T.int64, most: T.int64) -> None:
        x = T.match_buffer(values, (count,), source)
        y = T.match_buffer(result, (count,), target)
        refused = T.match_buffer(flag, (1,), "int32")
        for block in T.thread_binding(T.ceildiv(count, _THREADS), "blockIdx.x"):
            for thread in T.thread_binding(_THREADS, "threadIdx.x"):
                i = T.meta_var(block * _THREADS + thread)
                if i < count:
                    if least <= T.Cast("int64", x[i]) and T.Cast("int64", x[i]) <= most:
                        y[i] = T.Cast(target, x[i])
                    else:
                        y[i] = T.Cast(target, 0)
                        refused[0] = 1

    return main


@functools.cache
def kernel(function: Callable[[str, str], tirx.PrimFunc], source: str, target: str, gpu: Device) -> Callable:
    where = target_of(gpu)
    name = f"{function.__name__} {source} {target}"
    main = load_or_build(name, where, lambda: build(function(source, target), where))["main"]
    main.release_gil = False  # so that it can be captured
    return main
