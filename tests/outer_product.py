"""A whole operator with two free sizes, in a module that the tuner's processes can import."""

import dataclasses

from tvm.script import tirx as T

from tvm_fp8.compat.script_parser import script
from tvm_fp8.ops import GraphOperator
from tvm_fp8.schedules.core.operator import Operand, make_key
from tvm_fp8.schedules.core.tensors import offset
from tvm_fp8.schedules.core.variant import Variant


@dataclasses.dataclass(frozen=True)
class OuterProduct(GraphOperator):
    name, arities, sizes = "outer_product", (2,), ("M", "N")

    dtype: str

    def __str__(self):
        return f"outer product of {self.dtype}"

    @property
    def key(self):
        return make_key("outer_product", dtype=self.dtype)

    def operands(self, m, n):
        return {
            name: Operand(shape, self.dtype) for name, shape in (("x", (m,)), ("w", (n,)), ("out", (m, n)))
        }

    def sizes_in(self, shapes):
        return shapes["out"]

    def _variant(self, by_rows):
        def build(tensors):
            (m, n), x, w, out = tensors.sizes, tensors["x"], tensors["w"], tensors["out"]

            @script
            def kernel():
                for outer, inner in T.grid(m if by_rows else n, n if by_rows else m):
                    row, column = T.meta_var((outer, inner) if by_rows else (inner, outer))
                    out[offset(row, n, column)] = x[row] * w[column]

            return kernel

        return Variant("by rows" if by_rows else "by columns", "scalar", build, "outer", {"by_rows": by_rows})

    def variants(self, target):
        return [self._variant(by_rows=False)]

    def candidates(self, target):
        return [self._variant(by_rows) for by_rows in (False, True)]

    @classmethod
    def from_call(cls, attributes, arguments):
        return cls(arguments[0].dtype)

    def results(self, arguments):
        return [Operand((*arguments[0].shape, *arguments[1].shape), self.dtype)]
