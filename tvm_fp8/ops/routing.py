"""The operators that bring tokens to their experts' groups of rows, and back."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tvm import ir, tirx
from tvm.target import Target

from ..numerics.formats import NATIVE, Format
from ..schedules.core.groups import MOST_GROUPS
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import Tensors
from ..schedules.core.variant import Variant
from ..schedules.experts import route, rows, top_k
from .graph_operator import GraphOperator
from .operands import float_dtype, static_columns


def _require(operand: Operand, rank: int, *dtypes: str) -> None:
    if len(operand.shape) != rank or (dtypes and operand.dtype not in dtypes):
        raise ValueError(f"cannot take a {operand.dtype} tensor of the shape {operand.shape}")


@dataclasses.dataclass(frozen=True)
class TopK(GraphOperator):
    name, arities, outputs = "top_k", (1,), ("values", "columns")

    columns: int
    picks: int

    def __str__(self) -> str:
        return f"the largest {self.picks} of {self.columns}"

    @property
    def key(self) -> str:
        return make_key("top_k", columns=self.columns, picks=self.picks)

    @property
    def has_kernel(self) -> bool:
        return 1 <= self.picks <= min(self.columns, top_k.MOST_PICKS) and self.columns <= top_k.MOST_COLUMNS

    def operands(self, m: Any) -> dict[str, Operand]:
        return {
            "x": Operand((m, self.columns), "float32"),
            "values": Operand((m, self.picks), "float32"),
            "columns": Operand((m, self.picks), "int64"),
        }

    def variants(self, target: Target) -> list[Variant]:
        return [top_k.variant(self.columns, self.picks, target)]

    @property
    def attributes(self) -> dict[str, str]:
        return {"picks": str(self.picks)}

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        _require(arguments[0], 2, "float32")
        if not (op := cls(static_columns(arguments[0]), int(attributes["picks"]))).has_kernel:
            raise ValueError(f"cannot find {op}")
        return op

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [self.operands(arguments[0].shape[0])[name] for name in self.outputs]


class Route(route.RouteProblem, GraphOperator):
    """Its free size counts all tokens' picks."""

    name, arities, outputs = "route", (1,), ("ends", "tokens", "places")

    def __str__(self) -> str:
        return f"sort {self.top} picks of each token among {self.experts} experts"

    @property
    def key(self) -> str:
        return make_key("route", experts=self.experts, top=self.top, picks=self.dtype)

    def operands(self, m: Any) -> dict[str, Operand]:
        by_row = dict.fromkeys(("tokens", "places"), Operand((m,), "int32"))
        return {"picks": Operand((m,), self.dtype), "ends": Operand((self.experts,), "int32"), **by_row}

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return [math.prod(shapes["picks"])]

    def has_output(self, tensors: Tensors) -> ir.Expr:
        """The ends are written even with no picks."""
        return tirx.const(True)

    def variants(self, target: Target) -> list[Variant]:
        return route.variants(self, target)

    @property
    def attributes(self) -> dict[str, str]:
        return {"experts": str(self.experts)}

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        """The picks are (tokens, top)."""
        _require(picks := arguments[0], 2, "int32", "int64")
        if not 1 <= (experts := int(attributes["experts"])) <= MOST_GROUPS:
            raise ValueError(f"takes 1 to {MOST_GROUPS} experts, not {experts}")
        return cls(experts, static_columns(picks), picks.dtype)

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [self.operands(arguments[0].shape[0] * self.top)[name] for name in self.outputs]


@dataclasses.dataclass(frozen=True)
class TakeRows(GraphOperator):
    """Copies the rows that "tokens" lists, of a matrix, and perhaps of its scales too."""

    name, arities, outputs = "take_rows", (2, 3), ("out", "out_scale")

    matrices: tuple[tuple[int, str], ...]  # the width and the dtype of each

    def __str__(self) -> str:
        return f"take rows of {' and '.join(f'{width} {dtype}' for width, dtype in self.matrices)}"

    @property
    def sizes(self) -> tuple[str, ...]:
        return "M", "tokens"

    @property
    def key(self) -> str:
        return make_key("take_rows", of="+".join(f"{width}x{dtype}" for width, dtype in self.matrices))

    @property
    def _copies(self) -> list[tuple[str, str, int, str]]:
        names = zip(("x", "x_scale"), self.outputs, self.matrices, strict=False)
        return [(source, into, *matrix) for source, into, matrix in names]

    def operands(self, m: Any, tokens: Any) -> dict[str, Operand]:
        sources = {name: Operand((tokens, width), dtype) for name, _, width, dtype in self._copies}
        results = {name: Operand((m, width), dtype) for _, name, width, dtype in self._copies}
        return sources | {"tokens": Operand((m,), "int32")} | results

    @property
    def formats(self) -> Mapping[str, Format]:
        dtypes = {name: dtype for name, (_, dtype) in self.unit_operands.items()}
        return {name: fmt for name, dtype in dtypes.items() for fmt in NATIVE if fmt.name == dtype}

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return shapes["tokens"][0], shapes["x"][0]

    def variants(self, target: Target) -> list[Variant]:
        return [rows.take_variant([each[:3] for each in self._copies if each[2]], target)]

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        *matrices, tokens = arguments
        _require(tokens, 1, "int32")
        for each in matrices:
            _require(each, 2)
        return cls(tuple((static_columns(each), each.dtype) for each in matrices))

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [Operand((arguments[-1].shape[0], width), dtype) for width, dtype in self.matrices]


@dataclasses.dataclass(frozen=True)
class CombineRows(GraphOperator):
    """For each token, the sum of its picks' rows of x, each times its share."""

    name, arities = "combine_rows", (3,)

    width: int
    top: int
    dtype: str
    shares_dtype: str

    def __str__(self) -> str:
        return f"weighted sum of {self.top} rows of {self.width} {self.dtype}"

    @property
    def sizes(self) -> tuple[str, ...]:
        return "M", "rows"

    @property
    def key(self) -> str:
        return make_key(
            "combine_rows", width=self.width, top=self.top, x=self.dtype, shares=self.shares_dtype
        )

    def operands(self, m: Any, count: Any) -> dict[str, Operand]:
        return {
            "x": Operand((count, self.width), self.dtype),
            "shares": Operand((m, self.top), self.shares_dtype),
            "places": Operand((m * self.top,), "int32"),
            "out": Operand((m, self.width), self.dtype),
        }

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        return shapes["shares"][0], shapes["x"][0]

    def variants(self, target: Target) -> list[Variant]:
        return [rows.combine_variant(self.width, self.top, target)]

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        x, shares, places = arguments
        _require(x, 2)
        _require(shares, 2)
        _require(places, 1, "int32")
        return cls(static_columns(x), static_columns(shares), float_dtype(x), float_dtype(shares))

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [Operand((arguments[1].shape[0], self.width), self.dtype)]
