"""Loads of single values, for kernels that are written once for a CPU and a GPU."""

from collections.abc import Callable
from typing import Any

from tvm import ir, tirx

from ...intrinsics import floats
from ...intrinsics.mma import load_words
from ...intrinsics.ptx import register

ScalarLoad = Callable[[ir.Var, Any], ir.Expr]  # one integer, or one float as float32


def plain_load(buffer: ir.Var, index: Any) -> ir.Expr:
    return buffer[index].astype("float32") if "float" in str(buffer.dtype) else buffer[index]


def gpu_load(buffer: ir.Var, index: Any, space: str = "global") -> ir.Expr:
    """It stays behind the wait for the kernel before."""
    if "float" in str(buffer.dtype):
        return floats.load(buffer, index)[0]
    words = [register("uint32") for _ in range(buffer.dtype.bits // 32)]
    load_words(space, words, buffer.ptr_to([index]))
    if len(words) == 1:
        return tirx.reinterpret("int32", words[0])
    return tirx.reinterpret("int64", words[0].astype("uint64") | (words[1].astype("uint64") << 32))
