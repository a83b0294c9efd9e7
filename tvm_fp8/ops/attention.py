"""The attention operator."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from tvm import ir, sym, tirx
from tvm.target import Target

from ..numerics.formats import Format
from ..numerics.scaling import Encoding
from ..schedules.attention import selection
from ..schedules.attention.problem import (
    KEY_BIAS,
    MOST_WIDTH,
    PAGE_MULTIPLE,
    AttentionProblem,
    BiasAxes,
    View,
)
from ..schedules.core.operator import Operand, make_key
from ..schedules.core.tensors import FLOAT_DTYPES, MAX_EXTENT, Tensors
from ..schedules.core.variant import Range, Variant
from .graph_operator import GraphOperator
from .operands import formats_of, held_key, tensor_operands

LENGTH_DTYPES = "int32", "int64"


@dataclasses.dataclass(frozen=True)
class Attention(AttentionProblem, GraphOperator):
    name, arities = "attention", tuple(range(3, 11))
    outputs, scratch = ("out", *selection.SCRATCH), selection.SCRATCH
    signed_inputs, noise = ("q", "k", "v"), 2**-4  # kernels round the weights at different scales

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads < 1 or self.heads % self.kv_heads:
            raise ValueError(
                f"q has {self.heads} heads, which is no multiple of the {self.kv_heads} of k and v"
            )
        if not 1 <= self.width <= MOST_WIDTH:
            raise ValueError(f"q, k and v must have a width from 1 to {MOST_WIDTH}, not {self.width}")
        if (names := "".join(self.encodings)) not in ("", "kv", "qkv"):
            raise TypeError(
                f"quantize k and v, or all of q, k and v, or none: not {' and '.join(names)} alone"
            )
        for name in "qkv":
            if name not in self.encodings and getattr(self, name) not in FLOAT_DTYPES:
                raise TypeError(f"{name} is {getattr(self, name)}: convert it to {' or '.join(FLOAT_DTYPES)}")
            if self.scaling(name) not in (None, "row", "tensor") or (
                name in self.encodings and self.encodings[name].packed
            ):
                raise ValueError(
                    f"{name} must be quantized by 'row' or by 'tensor', not by {self.scaling(name)!r}"
                )
        if not self.encodings and (others := [name for name in "kv" if getattr(self, name) != self.q]):
            raise TypeError(
                f"{others[0]} is {getattr(self, others[0])}, but q is {self.q}: give them one dtype"
            )
        if self.out_dtype not in FLOAT_DTYPES:
            raise ValueError(f"out_dtype must be one of {', '.join(FLOAT_DTYPES)}, not {self.out_dtype!r}")
        if self.window is not None and not 1 <= self.window <= MAX_EXTENT:
            raise ValueError(f"window must be from 1 to {MAX_EXTENT}, not {self.window}")
        if not abs(self.scale) < 2**64:
            raise ValueError(f"scale must be finite, not {self.scale}")
        if self.softcap is not None and not 0 < self.softcap < 2**64:
            raise ValueError(f"softcap must be positive and finite, not {self.softcap}")
        if self.sinks_dtype not in (None, *FLOAT_DTYPES) or self.lengths_dtype not in (None, *LENGTH_DTYPES):
            raise TypeError(f"sinks must be floats and lengths {' or '.join(LENGTH_DTYPES)}")
        if self.page_tokens is not None and (
            self.page_tokens < 1 or self.page_tokens % PAGE_MULTIPLE or not self.lengths_dtype
        ):
            raise ValueError(
                f"pages need lengths, and a multiple of {PAGE_MULTIPLE} tokens, not {self.page_tokens}"
            )
        for name in "qkv":
            first, in_all = self.view(name)
            if not 0 <= first <= in_all - self.heads_of(name):
                raise ValueError(
                    f"{name} cannot have {self.heads_of(name)} of {in_all} heads from head {first} on"
                )
        if self.page_tokens and (self.k_view or self.v_view or self.bias):
            raise ValueError("pages take no bias, and are no views")
        if self.has_spans and self.bias != KEY_BIAS:
            raise ValueError("spans need a bias of the shape (batch, 1, 1, keys)")

    @property
    def _bias_axes(self) -> str:
        if not self.bias:
            return ""
        return "/".join([*(name for name, is_full in self.bias._asdict().items() if is_full), "keys"])

    def __str__(self) -> str:
        options = {
            "causal": self.causal,
            f"window of {self.window}": self.window,
            "softcap": self.softcap,
            "sinks": self.sinks_dtype,
            "lengths": self.lengths_dtype,
            f"pages of {self.page_tokens}": self.page_tokens,
            f"bias by {self._bias_axes}": self.bias,
            "spans": self.has_spans,
        }
        operands = dict.fromkeys(str(each) for each in (self.q, self.k, self.v))
        heads = f"attention {self.heads} heads over {self.kv_heads} of {self.width}"
        return ", ".join(
            [heads, " and ".join(operands), *(text for text, is_set in options.items() if is_set)]
        )

    @property
    def title(self) -> str:
        return f"{self}, to {self.out_dtype}"

    @property
    def key(self) -> str:
        return make_key(
            "attention",
            heads=self.heads,
            kv_heads=self.kv_heads,
            width=self.width,
            **{name: held_key(getattr(self, name)) for name in "qkv"},
            out=self.out_dtype,
            causal=self.is_causal,
            window=self.window,
            softcap=bool(self.softcap),
            page_tokens=self.page_tokens,
            bias=self._bias_axes,
            spans=self.has_spans,
        )

    @property
    def sizes(self) -> tuple[str, ...]:
        return (
            ("queries", "table columns", "batch", "pages")
            if self.page_tokens
            else ("queries", "keys", "batch")
        )

    @property
    def formats(self) -> Mapping[str, Format]:
        return formats_of(self.encodings)

    def operands(self, queries: Any, keys: Any, batch: Any, pages: Any = None) -> dict[str, Operand]:
        tokens = (queries,) if self.page_tokens else (batch, queries)
        operands = tensor_operands("q", self.q, (*tokens, self.view("q").all_heads, self.width))
        for name in "kv":
            heads = self.view(name).all_heads
            rows = (pages, heads, self.page_tokens) if self.page_tokens else (batch, keys, heads)
            operands |= tensor_operands(name, getattr(self, name), (*rows, self.width))
        if self.sinks_dtype:
            operands["sinks"] = Operand((self.heads,), self.sinks_dtype)
        if self.lengths_dtype:
            operands["lengths"] = Operand((batch,), self.lengths_dtype)
        if self.page_tokens:
            operands |= {"ends": Operand((batch,), "int32"), "table": Operand((batch, keys), "int32")}
        if self.bias:
            extents = zip((batch, self.heads, queries), self.bias, strict=True)
            operands["bias"] = Operand(
                (*(each if is_full else 1 for each, is_full in extents), keys), "float32"
            )
        if self.has_spans:
            operands["spans"] = Operand((batch, 2), "int32")
        return (
            operands
            | {"out": Operand((*tokens, self.heads, self.width), self.out_dtype)}
            | selection.scratch(self, queries, keys, batch)
        )

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        if self.page_tokens:
            return shapes["q"][0], shapes["table"][1], shapes["table"][0], shapes["k"][0]
        return shapes["q"][1], shapes["k"][1], shapes["q"][0]

    def has_output(self, tensors: Tensors) -> ir.Expr:
        """Queries with no keys give zeros."""
        queries, _, batch, *pages = tensors.extents
        return tirx.all(*(extent > 0 for extent in (queries, batch, *pages)))

    def tuning_ranges(self, target: Target) -> list[Sequence[Range]]:
        keys = (1024 // (self.page_tokens or 1) or 1, 4096 // (self.page_tokens or 1) or 1)
        ranges: list[Sequence[Range]] = [[(1, 4), (512, 2048)], [keys], [(1, 8)], [(1024, 4096)]]
        return ranges[: len(self.sizes)]

    def sample_integers(self, name: str, points: Sequence[Sequence[int]]) -> int:
        return points[0][1] * (self.page_tokens or 1) if name in ("lengths", "spans") else 1

    def variants(self, target: Target) -> list[Variant]:
        return selection.variants(self, target)

    def candidates(self, target: Target) -> list[Variant]:
        return selection.candidates(self, target)

    @property
    def attributes(self) -> dict[str, str]:
        """The attributes of a Relax call, which takes the `inputs` and gives the result and then scratch."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {
            "options": json.dumps(
                fields | {name: {"encoding": each.to_json()} for name, each in self.encodings.items()}
            )
        }

    @classmethod
    def from_call(cls, attributes: Mapping[str, str], arguments: Sequence[Operand]) -> Self:
        fields = json.loads(attributes["options"])
        tuples = {"bias": BiasAxes} | {f"{name}_view": View for name in "qkv"}
        fields |= {name: kind(*fields[name]) for name, kind in tuples.items() if fields.get(name)}
        op = cls(
            **fields
            | {
                name: Encoding.from_json(fields[name]["encoding"])
                for name in "qkv"
                if isinstance(fields[name], dict)
            }
        )
        if [len(each.shape) for each in arguments] != [
            len(op.unit_operands[name].shape) for name in op.inputs
        ]:
            raise ValueError(f"takes {', '.join(op.inputs)}, each with a known shape")
        expected, analyzer = op._operands_of_call(arguments), sym.Analyzer()
        for name, (shape, dtype) in zip(op.inputs, arguments, strict=True):
            pairs = zip(shape, expected[name].shape, strict=True)
            if dtype != expected[name].dtype or not all(analyzer.can_prove_equal(*pair) for pair in pairs):
                raise ValueError(
                    f"needs {name} to be {expected[name].dtype} of the shape {expected[name].shape}"
                )
        return op

    def _operands_of_call(self, arguments: Sequence[Operand]) -> dict[str, Operand]:
        return self.operands(
            *self.sizes_in({name: each.shape for name, each in zip(self.inputs, arguments, strict=True)})
        )

    def results(self, arguments: Sequence[Operand]) -> list[Operand]:
        return [each for name, each in self._operands_of_call(arguments).items() if name in self.outputs]
