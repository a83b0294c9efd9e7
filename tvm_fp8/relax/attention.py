"""Finds attention that is written out as matmul, softmax and matmul, and calls our operator for it."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..numerics.formats import E4M3
from ..numerics.scaling import Encoding
from ..ops import Attention, StoreHeads
from ..schedules.attention.problem import KEY_BIAS, BiasAxes
from . import graph, operators, views
from .masks import Declined, Mask, MaskReader
from .matmuls import Matmuls, Naming
from .softmax import Written, read_attention
from .views import Axes, Size


class _Operand(NamedTuple):
    source: ir.Expr
    axes: Axes
    factor: float


def fuse_attention(
    mod: ir.IRModule, naming: Naming, held_as: Encoding | None = None, ignores_padding: bool = False
) -> tuple[ir.IRModule, dict[str, str]]:
    """Gives the module, and by name what each attention became, or why not. `held_as` quantizes q, k and v.

    `ignores_padding` is that of `MaskReader.read`.
    """
    fused, notes = mod.clone(), dict[str, str]()
    for name, func in graph.functions_of(mod).items():
        if any(graph.op_name(value) == "nn.softmax" for value in graph.bindings_of(func).values()):
            fuser = _Fuser(Matmuls(func, naming), held_as, ignores_padding, notes)
            fused[name] = views.cancel_transposes(fuser.visit_expr(func))
    if held_as and not any(note.startswith("fused") for note in notes.values()):
        reasons = "".join(f": {name} is {note}" for name, note in list(notes.items())[:1])
        raise ValueError(f"the recipe quantizes attention, but the model has none that can be fused{reasons}")
    return fused, notes


@mutator
class _Fuser(PyExprMutator):
    def __init__(
        self, matmuls: Matmuls, held_as: Encoding | None, ignores_padding: bool, notes: dict[str, str]
    ) -> None:
        super().__init__()
        self.matmuls, self.bindings, self.notes = matmuls, matmuls.bindings, notes
        self.held_as, self.ignores_padding = held_as, ignores_padding
        self.masks: dict[tuple, Mask] = {}

    def visit_dataflow_block_(self, block: relax.DataflowBlock) -> relax.BindingBlock:
        self.masks.clear()  # whose variables end with their block
        return super().visit_dataflow_block_(block)

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if self.builder_.current_block_is_dataflow() and self._is_between_activations(binding.value):
            try:
                written = read_attention(binding.value, self.bindings, self._is_between_activations)
                if written:
                    value, self.notes[self._name(binding.var)] = self._fused(written, binding.var)
                    binding = relax.VarBinding(binding.var, self.builder_.normalize(value))
            except Declined as reason:
                self.notes[self._name(binding.var)] = f"left as matmul and softmax: {reason}"
        super().visit_var_binding_(binding)

    def _is_between_activations(self, value: ir.Expr) -> bool:
        """Whether it is a matmul of matrices with known shapes, and no linear layer."""
        if graph.op_name(value) != "matmul" or self.matmuls.value(self.matmuls.weight(value)[0]) is not None:
            return False
        return all(len(graph.shape_of(each) or ()) >= 2 for each in (value, *value.args))

    def _name(self, result: ir.Var) -> str:
        """Names an attention after the module that holds the layers before it."""
        names = [self._layer_before(each) for each in self.bindings[result].args]
        paths = [re.split(r"(?=[./])", name)[:-1] for name in names]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*paths, strict=False))
        name = "".join(part for part, _ in shared) or "attention"
        return f"{name} {len(self.notes)}" if name in self.notes else name

    def _layer_before(self, expr: ir.Expr) -> str:
        waiting, seen = [expr], set()
        for var in waiting:
            if var in self.matmuls.specs and self.matmuls.specs[var].shape:
                return self.matmuls.specs[var].name
            if var in self.bindings and var not in seen:
                seen.add(var)
                waiting.extend(relax.analysis.free_vars(self.bindings[var]))
        return ""

    def _candidates(self, expr: ir.Expr, axes: Axes | None, takes_factors: bool) -> Iterator[_Operand]:
        """The tensors that an operand is a view of, or a multiple of a view."""
        factor = 1.0
        while axes is not None:
            for source, its_axes in views.sources(expr, axes, self.bindings):
                yield _Operand(source, its_axes, factor)
            scaled = takes_factors and views.multiple_of(self.bindings.get(source), self.bindings)
            if not scaled:
                return
            expr, axes, factor = scaled[0], its_axes, factor * scaled[1]

    def _by_group(self, written: Written, name: str) -> dict[int, _Operand]:
        """The earliest tensor that holds the operand, for each number of times that its heads repeat."""
        batch, heads, queries, keys = written.shape
        expr, tokens = getattr(written, name), queries if name == "q" else keys
        own = views.own_axes([batch, tokens, heads, written.width])
        leading = views.regrouped(views.joined([own[0], own[2]]), written.leading[name])
        last = [own[3], own[1]] if name == "k" else [own[1], own[3]]
        axes = None if leading is None else views.broadcast_from([*leading, *last], expr)
        found = {}
        for operand in self._candidates(expr, axes, takes_factors=name != "v"):
            for group in (each for each in range(1, 1 + (1 if name == "q" else heads)) if heads % each == 0):
                expected = views.own_axes([batch, tokens, heads // group, group, written.width])
                if views.covers(operand.axes, [*expected[:3], expected[4]]):
                    found[group] = operand
        return found

    def _mask(self, written: Written) -> Mask:
        """Layers share their mask, and so what is made of it."""
        key = (*map(Size.of, written.shape), *(step.key for step in written.steps))
        if key not in self.masks:
            reader = MaskReader(written.shape, self.bindings, self.builder_, self.visit_expr)
            self.masks[key] = reader.read(written.steps, self.ignores_padding)
        return self.masks[key]

    def _fused(self, written: Written, result: ir.Var) -> tuple[ir.Expr, str]:
        (batch, heads, queries, keys), dtype = written.shape, graph.dtype_of(written.v)
        found = {name: self._by_group(written, name) for name in "qkv"}
        if not found["q"] or not (groups := found["k"].keys() & found["v"].keys()):
            raise Declined("its queries, keys and values are broadcast against each other")
        kv_heads, emit = heads // max(groups), self.builder_.emit
        mask, scale, inputs = self._mask(written), written.scale, []
        for name in "qkv":
            operand = found[name][1 if name == "q" else max(groups)]
            shape = [batch, *((queries, heads) if name == "q" else (keys, kv_heads)), written.width]
            value = views.gathered(self.visit_expr(operand.source), operand.axes, shape, self.builder_)
            inputs.append(value if graph.dtype_of(value) == dtype else R.astype(value, dtype))
            scale *= operand.factor
        if not 0 < scale < 2**64:
            raise Declined("its logits are not scaled by a positive number")
        held_as, options = self.held_as or dtype, _options(mask, written.softcap)
        op = Attention(
            heads,
            kv_heads,
            written.width,
            held_as,
            held_as,
            held_as,
            graph.dtype_of(result),
            scale,
            **options,
        )
        if self.held_as:
            inputs = [each for name, x in zip("qkv", inputs, strict=True) for each in self._stored(name, x)]
        inputs += [each for each in (mask.bias, mask.spans) if each is not None]
        heads_last = emit(relax.TupleGetItem(operators.call_of(op, inputs), 0))
        value = views.reshaped(emit(R.permute_dims(heads_last, [0, 2, 1, 3])), graph.shape_of(result) or [])
        how = f"in {self.held_as.format.name}" if self.held_as else "unquantized"
        return value, f"fused, {how}, {mask}" + ", softcap" * bool(op.softcap)

    def _stored(self, name: str, x: ir.Expr) -> list[ir.Expr]:
        assert self.held_as
        x = self.builder_.normalize(x)
        *_, heads, width = graph.shape_of(x) or []
        shares = name != "q" and self.held_as.format == E4M3
        op = StoreHeads(heads, width, graph.dtype_of(x), self.held_as, name != "v", shares_scale=shares)
        pair = self.builder_.emit(operators.call_of(op, [x]))
        return [relax.TupleGetItem(pair, index) for index in (0, 1)]


def _options(mask: Mask, softcap: float | None) -> dict[str, Any]:
    options = {
        "causal": mask.causal,
        "window": mask.window,
        "has_spans": mask.spans is not None,
        "softcap": softcap,
    }
    if mask.bias is None:
        return options
    is_full = (Size.of(size) != views.ONE for size in (graph.shape_of(mask.bias) or [])[:3])
    return options | {"bias": BiasAxes(*is_full) if mask.spans is None else KEY_BIAS}
