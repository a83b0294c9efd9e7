"""Runs a Relax function on a user's data, to find the largest magnitude in each layer's input."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax
from tvm.relax import op as R
from tvm.relax.expr_functor import PyExprMutator, mutator
from tvm.target import Target

from ..compat.current_gpu import restoring_current_gpu
from ..lowering.pipeline import build
from ..lowering.targets import device_of
from ..quantization.layers import LayerSpec
from ..quantization.study import Study
from ..runtime.tensors import wrap
from . import graph
from .convolutions import AXES
from .lower import lower
from .weights import Weight

JUDGED_BATCHES = 8  # that an encoder's quality is measured on


def as_batches(calibration: Any, names: Sequence[str]) -> list[dict[str, Any]]:
    """A batch is a tensor, or a tuple or mapping of them. `names` are the inputs', in order."""
    is_one = isinstance(calibration, Mapping | tuple) or hasattr(calibration, "shape")
    if not is_one and (isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable)):
        raise TypeError(f"calibration must be a list of batches of tensors, not {type(calibration).__name__}")
    batches = []
    for batch in [calibration] if is_one else calibration:
        values = batch if isinstance(batch, tuple | list) else [batch]
        if len(values) > len(names):
            raise TypeError(
                f"a calibration batch has {len(values)} inputs, but the model takes {list(names)}"
            )
        batches.append(dict(batch) if isinstance(batch, Mapping) else dict(zip(names, values, strict=False)))
    if not batches:
        raise ValueError("the calibration data is empty")
    return batches


@mutator
class _Measurer(PyExprMutator):
    def __init__(self, mod: ir.IRModule, matmuls: Sequence[ir.Var]) -> None:
        super().__init__(mod)
        self.largest: dict[ir.Var, ir.Var | None] = dict.fromkeys(matmuls)
        masks = (each for each in mod["main"].params if each.name == "attention_mask" and each.ty.ndim == 2)
        self.mask = next(masks, None)  # padding sets no scale

    def visit_var_binding_(self, binding: relax.VarBinding) -> None:
        if binding.var in self.largest:
            x, builder = R.astype(self.visit_expr(binding.value.args[0]), "float32"), self.builder_
            emit = builder.emit_output if builder.current_block_is_dataflow() else builder.emit
            x = builder.normalize(x)
            reads_neighbours = graph.op_name(binding.value) in AXES  # so the padding counts too
            if (
                self.mask is not None
                and not reads_neighbours
                and tvm_ffi.structural_equal(list(x.ty.shape)[:-1], list(self.mask.ty.shape))
            ):
                x = R.where(R.expand_dims(R.astype(self.mask, "bool"), -1), x, relax.const(0, "float32"))
            # A maximum may drop NaN, and the sum brings it back.
            self.largest[binding.var] = emit(R.max(R.abs(x)) + R.sum(R.subtract(x, x)))
        super().visit_var_binding_(binding)


class RelaxStudy(Study):
    """It measures the matmuls of "main" that lie outside any branch. `specs` is by their results."""

    def __init__(
        self, mod: ir.IRModule, specs: Mapping[ir.Var, LayerSpec], calibration: Any, target: Target
    ) -> None:
        super().__init__()
        self._mod, self._calibration, self._target = mod, calibration, target
        self._results = {specs[var]: var for var in graph.bindings_of(mod["main"]) if var in specs}

    def can_measure(self, spec: LayerSpec) -> bool:
        return spec in self._results

    def largest_inputs(self, specs: Sequence[LayerSpec]) -> list[float]:
        results = [self._results[spec] for spec in specs]
        with restoring_current_gpu(device_of(self._target)):
            return _largest_inputs(self._mod, results, self._calibration, self._target).tolist()


def _largest_inputs(
    mod: ir.IRModule, matmuls: Sequence[ir.Var], calibration: Any, target: Target
) -> np.ndarray:
    """`matmuls` are the results of some in the function "main"."""
    func, measurer, measuring = mod["main"], _Measurer(mod, matmuls), mod.clone()
    weights = list(func.attrs.get("params", []))
    names = [str(param.name) for param in list(func.params)[: len(func.params) - len(weights)]]
    batches = as_batches(calibration, names)
    for batch in batches:
        if sorted(batch) != sorted(names):
            raise TypeError(f"a calibration batch has the inputs {list(batch)}, but the module takes {names}")

    for name, each in graph.functions_of(mod).items():
        measuring[name] = each.without_attr("params")  # TVM cannot hash a weight's handle
    blocks = measurer.visit_expr(func.body).blocks
    body = measurer.builder_.normalize(relax.SeqExpr(blocks, relax.Tuple(list(measurer.largest.values()))))
    measuring["main"] = relax.analysis.remove_all_unused(
        relax.Function(func.params, body, is_pure=func.is_pure).with_attr("global_symbol", "main")
    )
    device = device_of(target)
    main = relax.VirtualMachine(build(lower(measuring, target)[0], target), device)["main"]
    weights, found = [Weight.of(each).load(device) for each in weights], []
    for batch in batches:
        inputs = [tvm.runtime.tensor(wrap(batch[name], name).numpy(), device) for name in names]
        found.append([each.numpy() for each in main(*inputs, *weights)])
    return np.max(found, 0)
