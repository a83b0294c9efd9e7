"""Lays the output of a recognised sum out as that of a `Gemm`, and makes its `Epilogue`."""

import abc
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, tirx

from ...intrinsics.mma import CHUNK_BYTES
from ...lowering.paths import Path
from ...numerics.formats import BUILT_IN, NATIVE
from ...support.search import find
from ..core.epilogue import Element, Epilogue, Load
from ..core.tensors import FLOAT_DTYPES, MAX_EXTENT, Tensors, offset, unravel
from ..gemm.problem import Gemm
from .sums import NotAMatmul, Sum, has, same, substitute

# The loads of each kind that an epilogue lists. Each takes registers and shared memory.
_MOST_LISTED = {"row": 2, "column": 3, "auxiliary": 4}


def size_of(extents: Sequence[ir.Expr]) -> Any:
    """An int where it is known, and otherwise an int64 expression."""
    sizes = [size.value if isinstance(size, tirx.IntImm) else size.astype("int64") for size in extents]
    return functools.reduce(operator.mul, sizes or [1])


def _flat_index(load: ir.TensorLoad) -> ir.Expr:
    at = offset(0, 0)
    for size, index in zip(load.source.shape, load.indices, strict=True):
        at = offset(at, size, index)
    return at


def _plain_indices(load: ir.TensorLoad) -> list[ir.Expr]:
    """A load's indices, without the cast that `substitute` puts around an axis."""
    return [each.value if isinstance(each, tirx.Cast) else each for each in load.indices]


def _as_float32(node: ir.Expr) -> ir.TensorLoad | None:
    """The load of a float whose value `node` is, in float32."""
    load = node.value if isinstance(node, tirx.Cast) else node
    is_float = isinstance(load, ir.TensorLoad) and str(load.ty.dtype) in FLOAT_DTYPES
    return load if is_float and str(node.ty.dtype) == "float32" else None


class SumLayout(abc.ABC):
    """Groups the output's axes into a batch, M and N, and names the tensors."""

    def __init__(
        self,
        found: Sum,
        groups: tuple[list[ir.Var], list[ir.Var], ir.Var],
        operands: Mapping[str, ir.Var],
        scales: Sequence[ir.Expr] = (),
    ) -> None:
        self.sum, (self.batch, self.rows, self.column) = found, groups
        self.batches, self.m, self.n, self.k = map(
            self._size, (self.batch, self.rows, [self.column], found.reduced)
        )
        if not (isinstance(self.n, int) and isinstance(self.k, int)):
            raise NotAMatmul("N or K is symbolic")
        if any(
            isinstance(size, int) and size > MAX_EXTENT for size in (self.batches, self.m, self.n, self.k)
        ):
            raise ValueError(f"a matmul's batch, M, N and K may each be up to {MAX_EXTENT}")
        loads = find([found.result, *scales], ir.TensorLoad)
        self._others = {
            buffer: f"other{nth}" for nth, buffer in enumerate(dict.fromkeys(load.source for load in loads))
        }
        self.params = {**operands, "out": found.out}
        self.params |= {name: buffer for buffer, name in self._others.items()}
        for buffer in self.params.values():
            is_dense = (
                not buffer.strides
                and isinstance(start := buffer.elem_offset, tirx.IntImm)
                and not start.value
            )
            if not is_dense or buffer.data_alignment % CHUNK_BYTES:
                raise NotAMatmul(f"{buffer.name} is declared as strided, offset or unaligned")

    @abc.abstractmethod
    def gemm(self, cast: Path | None) -> Gemm: ...

    def _size(self, axes: Sequence[ir.Var]) -> Any:
        return size_of([self.sum.extents[axis] for axis in axes])

    def _values(self, axes: Sequence[ir.Var], index: Any) -> dict[ir.Var, ir.Expr]:
        return dict(zip(axes, unravel(index, [self._size([axis]) for axis in axes]), strict=True))

    def _position(self, batch: Any, row: Any, column: Any) -> dict[ir.Var, ir.Expr]:
        return (
            self._values(self.batch, batch)
            | self._values(self.rows, row)
            | self._values([self.column], column)
        )

    def _evaluate(self, expr: ir.Expr, tensors: Tensors, values: Mapping[ir.Var, Any]) -> ir.Expr:
        def flat(load: ir.TensorLoad) -> ir.Expr:
            return tensors[self._others[load.source]][_flat_index(load)]

        return substitute(tvm_ffi.structural_map(expr, (ir.TensorLoad, flat)), values)

    def _listed(self, load: ir.TensorLoad) -> Load | None:
        """How a kernel may fetch it, if it is within its bounds for every element of the output."""
        indices, extents = _plain_indices(load), self.sum.extents
        for index, size in zip(indices, load.source.shape, strict=True):
            if index in extents:
                is_inside = same([extents[index]], [size])
            else:
                is_inside = (
                    all(isinstance(each, tirx.IntImm) for each in (index, size))
                    and 0 <= index.value < size.value
                )
            if not is_inside:
                return None

        def index_of(batch: Any, row: Any, column: Any) -> ir.Expr:
            return substitute(_flat_index(load), self._position(batch, row, column))

        name = self._others[load.source]
        if not has(indices, self.column):
            return Load(name, "row", index_of)
        if not any(has(indices, axis) for axis in self.rows):
            return Load(name, "column", index_of)
        return None if has(indices[:-1], self.column) else Load(name, "auxiliary", index_of)

    def _epilogue(self, may_encode: bool = False) -> Epilogue:
        """Loads that it cannot list, such as those from a table, stay in the expression."""
        result, listed = self.sum.result, dict[Load, ir.Var]()
        dtype = str(self.sum.out.dtype)
        is_cast = isinstance(result, tirx.Cast) and str(result.value.ty.dtype) == "float32"
        encodes = may_encode and is_cast and BUILT_IN.get(dtype) in NATIVE
        if encodes or (is_cast and dtype in FLOAT_DTYPES):
            result = result.value  # the store rounds it
        stand_ins: dict[str, ir.Var] = {}

        def hoist(node: ir.Expr) -> ir.Expr:
            load = _as_float32(node)
            if load is None or (found := self._listed(load)) is None:
                return node
            place = f"{found.name} {[self._index_name(index) for index in _plain_indices(load)]}"
            if (
                place not in stand_ins
                and sum(each.kind == found.kind for each in listed) < _MOST_LISTED[found.kind]
            ):
                stand_ins[place] = listed[found] = tirx.Var("loaded", "float32")
            return stand_ins.get(place, node)

        result = tvm_ffi.structural_map(result, [(tirx.Cast, hoist), (ir.TensorLoad, hoist)])

        def compute(element: Element) -> ir.Expr:
            values = self._position(element.batch, element.row, element.column) | {
                self.sum.total: element.total
            }
            loaded = {var: element.loaded[each] for each, var in listed.items()}
            return self._evaluate(result, element.tensors, values | loaded)

        return Epilogue(dtype, tuple(listed), compute, stores_codes=encodes)

    def _index_name(self, index: ir.Expr) -> str:
        if isinstance(index, tirx.IntImm):
            return str(index.value)
        return next(f"axis {nth}" for nth, axis in enumerate(self.sum.axes) if axis.same_as(index))
