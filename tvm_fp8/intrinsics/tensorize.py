"""TensorIntrins for `Schedule.tensorize`. They are registered on first use, since parsing them takes time.

A fragment is a "local" buffer of shape (32 lanes, elements). A description sees all of it, but a thread
touches only row 0 of its own copy, and the CUDA compiler drops the rest. With TVM's "warp" scope,
accumulators end up in local memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, s_tir
from tvm.script import tirx as T

from . import mma
from .layouts import PAIRS, Fragment, accumulator_owner, accumulator_position
from .mma import DEPTH, ROWS
from .ptx import PTX_TYPES, WARP, register
from .widen import widen_quad

_STAGED = 8  # values that one thread casts on their way to shared memory


def matched(handle: ir.Var, shape: tuple[int, ...], dtype: str, scope: str, **options: Any) -> ir.Var:
    return T.match_buffer(handle, shape, dtype, scope=scope, offset_factor=1, **options)


def registered(name: str, define: Callable[[bool], Any]) -> str:
    """`define(True)` gives the description, and `define(False)` the implementation."""
    name = f"tvm_fp8.{name}"
    s_tir.TensorIntrin.register(name, define(True), define(False), override=True)
    return name


def _word_index(fragment: ir.Var, word: int) -> list[Any]:
    lanes = 32 // fragment.dtype.bits
    return [0, T.Ramp(word * lanes, 1, lanes)]


def words_of(fragment: ir.Var) -> list[ir.Expr]:
    count = int(fragment.shape[1]) * fragment.dtype.bits // 32
    return [T.reinterpret("uint32", fragment[tuple(_word_index(fragment, word))]) for word in range(count)]


def set_words(fragment: ir.Var, words: Sequence[ir.Expr]) -> None:
    vector = f"{fragment.dtype}x{32 // fragment.dtype.bits}"
    for index, word in enumerate(words):
        T.buffer_store(fragment, T.reinterpret(vector, word), _word_index(fragment, index))


def _loaded(source: ir.Var, layout: Fragment, lane: ir.Expr, scope: str, is_b: bool) -> list[ir.Expr]:
    """A lane's words of a 16 x 32 tile, in the order of its elements."""
    size = source.dtype.bits // 8

    def pointer(row: ir.Expr, column: ir.Expr) -> ir.Expr:
        """TVM places barriers and shared buffers by this kind of pointer, and overlooks `ptr_to`."""
        return source.access_ptr("r", offset=row * source.strides[0] + column)

    if scope != "global" and layout.run * size == 4:
        row, byte = mma.ldmatrix_source(lane, is_b)
        starts = range(0, DEPTH * size, 2 * mma.CHUNK_BYTES)
        return [word for at in starts for word in mma.ldmatrix(pointer(row, (at + byte) // size), is_b)]
    runs = [[register("uint32") for _ in range(size)] for _ in range(4)]
    for index, words in enumerate(runs):
        mma.load_words(scope.removesuffix(".dyn"), words, pointer(*layout.position(lane, index * layout.run)))
    return [word for words in runs for word in words]


def _widened(words: Sequence[ir.Expr], source_dtype: str, dtype: str, has_cvt: bool) -> Sequence[ir.Expr]:
    if source_dtype == dtype:
        return words
    return [pair for word in words for pair in widen_quad(word, source_dtype, dtype, has_cvt)]


def _name_of_cast(source_dtype: str, dtype: str, has_cvt: bool) -> str:
    return f"{PTX_TYPES[source_dtype]}_{PTX_TYPES[dtype]}_{'cvt' if has_cvt else 'bits'}"


@functools.cache
def register_load(
    source_dtype: str, dtype: str, layout: Fragment, scope: str, has_cvt: bool, is_b: bool
) -> str:
    def run(tile: ir.Var, fragment: ir.Var, lane: ir.Expr) -> None:
        set_words(fragment, _widened(_loaded(tile, layout, lane, scope, is_b), source_dtype, dtype, has_cvt))

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def load(source: T.handle, result: T.handle) -> None:
            pitch = T.int32()
            tile = matched(source, (ROWS, DEPTH), source_dtype, scope, strides=[pitch, 1])
            fragment = matched(result, (WARP, 16), dtype, "local")
            with T.sblock("root"):
                T.reads(tile[0:ROWS, 0:DEPTH])
                T.writes(fragment[0:WARP, 0:16])
                if describes:
                    for row, column in T.grid(ROWS, DEPTH):
                        with T.sblock("load"):
                            i, k = T.axis.remap("SS", [row, column])
                            at = T.meta_var(layout.owner(i, k))
                            fragment[at[0], at[1]] = tile[i, k].astype(dtype)
                else:
                    for lane in T.thread_binding(WARP, "threadIdx.x"):
                        run(tile, fragment, lane)

        return load

    return registered(
        f"load_{'ab'[is_b]}_{scope}_run{layout.run}_{_name_of_cast(source_dtype, dtype, has_cvt)}", define
    )


@functools.cache
def register_stage(source_dtype: str, dtype: str, scope: str, has_cvt: bool) -> str:
    def run(codes: ir.Var, values: ir.Var) -> None:
        words = [register("uint32") for _ in range(_STAGED // 4)]
        mma.load_words("global", words, codes.access_ptr("r"))
        mma.store_words("shared", values.access_ptr("w"), _widened(words, source_dtype, dtype, has_cvt))

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def stage(source: T.handle, result: T.handle) -> None:
            codes = matched(source, (_STAGED,), source_dtype, "global")
            values = matched(result, (_STAGED,), dtype, scope)
            with T.sblock("root"):
                T.reads(codes[0:_STAGED])
                T.writes(values[0:_STAGED])
                if describes:
                    for column in range(_STAGED):
                        with T.sblock("stage"):
                            k = T.axis.remap("S", [column])
                            values[k] = codes[k].astype(dtype)
                else:
                    run(codes, values)

        return stage

    return registered(f"stage_{scope}_{_name_of_cast(source_dtype, dtype, has_cvt)}", define)


def _steps(fragment: ir.Var, layout: Fragment) -> list[mma.Step]:
    words, size = words_of(fragment), layout.run * fragment.dtype.bits // 32
    upper, lower = ([w for index, w in enumerate(words) if index // size % 2 == half] for half in range(2))
    return mma.steps_from_rows(upper, lower)


@functools.cache
def register_multiply(a_dtype: str, b_dtype: str, dtype: str, layout: Fragment) -> str:
    name = mma.instruction(a_dtype, b_dtype, "f32" if dtype == "float32" else "f16")

    def run(a: ir.Var, b: ir.Var, c: ir.Var) -> None:
        sums = (
            [c[0, i] for i in range(8)]
            if dtype == "float32"
            else [register("uint32", w) for w in words_of(c)]
        )
        for a_step, b_step in zip(_steps(a, layout), _steps(b, layout), strict=True):
            mma.multiply(name, sums, a_step, b_step)
        if dtype == "float16":
            set_words(c, sums)

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def multiply(left: T.handle, right: T.handle, result: T.handle) -> None:
            a = matched(left, (WARP, 16), a_dtype, "local")
            b = matched(right, (WARP, 16), b_dtype, "local")
            c = matched(result, (WARP, 8), dtype, "local")
            with T.sblock("root"):
                T.reads(c[0:WARP, 0:8], a[0:WARP, 0:16], b[0:WARP, 0:16])
                T.writes(c[0:WARP, 0:8])
                if describes:
                    for row, column, depth in T.grid(ROWS, ROWS, DEPTH):
                        with T.sblock("multiply"):
                            i, j, k = T.axis.remap("SSR", [row, column, depth])
                            x, y, z = T.meta_var((layout.owner(i, k), layout.owner(j, k), PAIRS.owner(i, j)))
                            c[z[0], z[1]] += a[x[0], x[1]].astype(dtype) * b[y[0], y[1]].astype(dtype)
                else:
                    run(a, b, c)

        return multiply

    return registered(f"{mma.short_name(name)}_run{layout.run}", define)


def _fragment_shape(rows: int, columns: int) -> tuple[int, int]:
    """The accumulators of mma and of wgmma are alike: each warp holds 16 rows."""
    threads = rows // ROWS * WARP
    return threads, rows * columns // threads


@functools.cache
def register_fill(dtype: str, rows: int, columns: int) -> str:
    threads, sums = _fragment_shape(rows, columns)

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def fill(result: T.handle) -> None:
            c = matched(result, (threads, sums), dtype, "local")
            with T.sblock("root"):
                T.reads()
                T.writes(c[0:threads, 0:sums])
                if describes:
                    for row, column in T.grid(rows, columns):
                        with T.sblock("fill"):
                            i, j = T.axis.remap("SS", [row, column])
                            at = T.meta_var(accumulator_owner(i, j))
                            c[at[0], at[1]] = T.FloatImm(dtype, 0)
                else:
                    for index in T.unroll(sums):
                        c[0, index] = T.FloatImm(dtype, 0)

        return fill

    return registered(f"fill_{rows}x{columns}_{dtype}", define)


@functools.cache
def register_store(dtype: str, rows: int, columns: int) -> str:
    threads, sums = _fragment_shape(rows, columns)

    def define(describes: bool) -> Any:
        @T.prim_func(s_tir=True)
        def store(source: T.handle, result: T.handle) -> None:
            pitch = T.int32()
            c = matched(source, (threads, sums), dtype, "local")
            tile = matched(result, (rows, columns), dtype, "global", strides=[pitch, 1])
            with T.sblock("root"):
                T.reads(c[0:threads, 0:sums])
                T.writes(tile[0:rows, 0:columns])
                if describes:
                    for row, column in T.grid(rows, columns):
                        with T.sblock("store"):
                            i, j = T.axis.remap("SS", [row, column])
                            at = T.meta_var(accumulator_owner(i, j))
                            tile[i, j] = c[at[0], at[1]]
                else:
                    for thread in T.thread_binding(threads, "threadIdx.x"):
                        for index in T.unroll(sums):
                            at = T.meta_var(accumulator_position(thread, index))
                            tile[at[0], at[1]] = c[0, index]

        return store

    return registered(f"store_{rows}x{columns}_{dtype}", define)
