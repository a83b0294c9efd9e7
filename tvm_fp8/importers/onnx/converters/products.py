"""Matrix products. One whose second operand is a weight is a layer, which a recipe may quantize."""

import re

from tvm import ir
from tvm.relax import op as R

from ..builder import Size, current, invalid, is_same, require
from ..qdq import quantized_layer
from ..table import converter
from ..tensors import Tensor, common_shape, emit, full

_KEEP_WEIGHTS = (
    "Cast",
    "CastLike",
    "Concat",
    "Reshape",
    "Slice",
    "Split",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Sums of 16-bit floats are kept in float32."""
    require(a.ndim >= 1 and b.ndim >= 1, "operands that are no scalars")
    inner, batch = b.shape[-min(2, b.ndim)], common_shape(a.shape[:-2], b.shape[:-2])

    def batch_of(x: Tensor) -> list[Size]:
        own = x.shape[:-2]
        return [
            1 if is_same(n, 1) else size for n, size in zip(own, batch[len(batch) - len(own) :], strict=True)
        ]

    a, b = a.fit([*batch_of(a), *a.shape[-2:-1], inner]), b.fit([*batch_of(b), *b.shape[-2:]])
    dtype = "float32" if a.dtype in ("float16", "bfloat16") else a.dtype
    product = emit(R.matmul(a.expr, b.expr, dtype))
    return full(product.shape, 0, dtype) if is_same(inner, 0) else product


def _is_stored(w: Tensor) -> bool:
    """A constant that the graph works out, such as a grid of positions, is no weight."""
    if w.origin is None or w.origin.op in ("Constant", "ConstantOfShape", "DequantizeLinear"):
        return True
    sources = w.origin.inputs if w.origin.op == "Concat" else w.origin.inputs[:1]
    return w.origin.op in _KEEP_WEIGHTS and all(map(_is_stored, sources))


def _linear(x: Tensor, w: Tensor, transposes_x: bool = False, is_n_by_k: bool = False) -> Tensor:
    builder = current()
    if w.constant is not None and not _is_stored(w):
        w = emit(R.reshape(w.expr, w.shape))
    x, w, layer = quantized_layer(x, w, is_n_by_k)
    x = x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]) if transposes_x and x.ndim > 1 else x
    matrix = w.computed().transpose([1, 0]) if is_n_by_k else w
    product = _product(x, matrix)
    # The report calls a matmul after its weight, or after its result if it has none.
    named = w.expr if w.constant is not None and isinstance(w.expr, ir.Var) else product.expr
    if isinstance(named, ir.Var):
        name = builder.name_layer(named, builder.layer or w.name)
        if layer and builder.given is not None:
            builder.given[name] = layer
    return product


@converter("MatMul")
def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return _linear(a, b).astype(a.dtype)


@converter("Gemm")
def _gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: bool,
    transB: bool,
    broadcast: bool = True,
) -> Tensor:
    require(b.ndim == 2, "a matrix as its second operand")
    y = _linear(a, b, transA, transB)
    if not a.is_float and (alpha, beta) != (1, 1):
        y = y.astype("float64")
    y = y if alpha == 1 else y * alpha
    if c and beta:
        c = (c if broadcast else c.fit(y.shape)).astype(y.dtype)
        y = (y + (c if beta == 1 else c * beta)).fit(y.shape)
    return y.astype(a.dtype)


@converter("MatMulInteger")
def _matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    a, b = a.astype("int32"), b.computed().astype("int32")
    if a_zero:  # a vector has one for each row
        a = (a - (a_zero.along(0, 2) if a_zero.ndim == 1 < a.ndim else a_zero).astype("int32")).fit(a.shape)
    if b_zero:
        b = (b - b_zero.astype("int32")).fit(b.shape)
    return _product(a, b)


def _labels(term: str, ndim: int) -> list[str | int]:
    """The axes that an ellipsis stands for are numbered from its end, as they broadcast."""
    before, dots, after = term.partition("...")
    count = ndim - len(before + after)
    require(count >= 0 if dots else count == 0, f"a letter in {term!r} for each of {ndim} axes")
    return [*before, *range(-count, 0), *after]


@converter("Einsum", widens=True)
def _einsum(*operands: Tensor, equation: str) -> Tensor:
    term = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
    equation = equation.replace(" ", "")
    if not re.fullmatch(rf"{term}(,{term})*(->{term})?", equation):
        raise invalid(f"{equation!r} is no equation")
    terms = equation.partition("->")[0].split(",")
    require(len(terms) == len(operands), "a term for each operand")
    labels = [_labels(each, x.ndim) for each, x in zip(terms, operands, strict=True)]
    sizes: dict[str | int, Size] = {}
    for own, x in zip(labels, operands, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            sizes[label] = common_shape([sizes.get(label, 1)], [size])[0]
    whole = [x.broadcast_to([sizes[label] for label in own]) for own, x in zip(labels, operands, strict=True)]
    return emit(R.einsum([x.expr for x in whole], equation))
