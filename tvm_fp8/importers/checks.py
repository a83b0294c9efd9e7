"""Conditions on values that are known only at run time, such as an index that comes from an input.

A kernel cannot raise an error. So the graph replaces a bad value by a harmless one, and gives the number
of the first check that failed as one more output, which the host turns into an exception.
"""

from collections.abc import Sequence

from tvm import ir, relax, tirx
from tvm.relax import op as R

from ..relax.graph import constant_value, dtype_of, shape_of
from .signature import Check


def size_as_tensor(size: int | ir.Expr) -> ir.Expr:
    """An int64 scalar."""
    if isinstance(size, int | tirx.IntImm):
        return relax.const(int(size), "int64")
    return R.reshape(R.shape_to_tensor(relax.ShapeExpr([size])), ())


class Checks:
    """`where` names the operator and the module or node that holds it."""

    def __init__(self, builder: relax.BlockBuilder) -> None:
        self.builder = builder
        self.when: ir.Expr | None = None  # within a branch, the scalar that says whether it is taken
        self._failed: dict[Check, ir.Expr] = {}

    @property
    def made(self) -> tuple[Check, ...]:
        return tuple(self._failed)

    def forbid(self, is_bad: ir.Expr, check: Check) -> None:
        """The call fails if any element of the boolean tensor is true."""
        is_bad = self.builder.normalize(is_bad)
        if 0 in [size for size in shape_of(is_bad) or () if isinstance(size, int)]:
            return
        failed = R.astype(is_bad if self.when is None else R.logical_and(is_bad, self.when), "int32")
        failed = R.max(failed) if is_bad.ty.ndim else failed
        earlier = self._failed.get(check)
        self._failed[check] = self.builder.emit(failed if earlier is None else R.maximum(earlier, failed))

    def index(self, indices: ir.Expr, size: int | ir.Expr, where: str, wraps: bool = True) -> ir.Expr:
        """int64 indices from 0 to size - 1. With `wraps`, a negative one counts from the end."""
        emit, indices = self.builder.emit, self.builder.normalize(indices)
        is_fixed = isinstance(size, int | tirx.IntImm)
        if is_fixed and int(size) == 0:
            raise NotImplementedError("it indexes an empty axis")
        if is_fixed and (known := constant_value(indices)) is not None:
            values = known.numpy().astype("int64")
            if ((-int(size) * wraps <= values) & (values < int(size))).all():
                return relax.const(values % int(size), "int64")
        zero, end = relax.const(0, "int64"), size_as_tensor(size)
        if is_fixed:
            least, last = size_as_tensor(-int(size)), size_as_tensor(int(size) - 1)
        else:
            end = emit(end)
            least, last = R.negative(end), R.subtract(end, size_as_tensor(1))
        indices = indices if dtype_of(indices) == "int64" else emit(R.astype(indices, "int64"))
        # The check and the safe indices share no step, so that each fuses into the kernel that reads it.
        is_bad = R.logical_or(R.less(indices, least if wraps else zero), R.greater_equal(indices, end))
        limit = f" for a size of {int(size)}" if is_fixed else ""
        self.forbid(is_bad, Check("IndexError", f"an index is out of range{limit}, in {where}"))
        if wraps:
            indices = R.where(R.less(indices, zero), R.add(indices, end), indices)
        return emit(R.minimum(R.maximum(indices, zero), last))

    def divisor(self, dividend: ir.Expr, divisor: ir.Expr, where: str) -> ir.Expr:
        """An integer divisor that cannot trap. The least integer over -1 wraps around to itself."""
        emit, divisor = self.builder.emit, self.builder.normalize(divisor)
        dtype, known = dtype_of(divisor), constant_value(divisor)
        if known is not None and not {0, -1} & set(known.numpy().ravel().tolist()):
            return divisor
        traps = emit(R.equal(divisor, relax.const(0, dtype)))
        self.forbid(traps, Check("ZeroDivisionError", f"an integer is divided by zero, in {where}"))
        if dtype.startswith("int"):
            is_least = R.equal(dividend, relax.const(-(2 ** (int(dtype[3:]) - 1)), dtype))
            traps = R.logical_or(traps, R.logical_and(is_least, R.equal(divisor, relax.const(-1, dtype))))
        return emit(R.where(traps, relax.const(1, dtype), divisor))

    def results(self, outputs: Sequence[ir.Expr]) -> ir.Expr:
        """What "main" returns: the outputs, then, with checks, the number of the first that failed or 0."""
        first = zero = relax.const(0, "int32")
        for number, failed in reversed(list(enumerate(self._failed.values(), 1))):
            first = self.builder.emit(R.where(R.greater(failed, zero), relax.const(number, "int32"), first))
        return relax.Tuple([*outputs, first] if self._failed else list(outputs))
