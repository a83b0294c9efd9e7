"""Our patterns and code generator, registered with TVM's "bring your own codegen" hooks."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax.backend.pattern_registry import register_patterns
from tvm.relax.dpl import DFPattern, is_op, wildcard
from tvm.relax.transform import FusionPattern, PatternCheckContext
from tvm.runtime import Module
from tvm.target import Target

from ..compat.thread_pool import use_all_cores
from ..lowering.paths import Path
from ..lowering.pipeline import build
from ..lowering.targets import check_cast, is_cuda, resolve_target
from ..ops.linear import Linear
from ..schedules.core import records
from ..schedules.core.operator import TunableOperator
from ..schedules.core.tensors import parameter
from ..schedules.core.variant import function_of, static_rows
from . import graph
from .matching import match
from .operators import LINEAR, QUANTIZE, Match

BACKEND = "tvm_fp8"


def _op(name: str, *args: DFPattern) -> DFPattern:
    return is_op(f"relax.{name}")(*args)


def _is_one_kernel(context: PatternCheckContext) -> bool:
    bindings = dict(context.matched_bindings)
    root = context.value_to_bound_var[context.matched_expr]
    found = match(root, bindings)
    if found is None or any(operand in bindings for operand in found.inputs.values()):
        return False
    casts = (var for value, var in context.value_to_bound_var.items() if graph.op_name(value) == "astype")
    if "x" in found.op.encodings and any(found.inputs["x"].same_as(var) for var in casts):
        return False  # a static scale's cast, which a stock pipeline would get wrong
    # Nothing else may need a value that stays inside the kernel.
    inner = set(bindings) - {root}
    return all(user in bindings for var in inner for user in context.var_usages.get(var, ()))


def _linear_patterns(products: list[DFPattern]) -> list[FusionPattern]:
    """With a bias first, since the first that matches wins."""
    patterns = [*(_op("add", product, wildcard()) for product in products), *products]
    return [FusionPattern(LINEAR, pattern, {}, _is_one_kernel) for pattern in patterns]


def _patterns() -> list[FusionPattern]:
    products = [_op(LINEAR, *(wildcard() for _ in range(operands))) for operands in (4, 3)]
    return [
        FusionPattern(QUANTIZE, _op(QUANTIZE, wildcard()), {}, _is_one_kernel),
        *_linear_patterns(products),
    ]


def patterns_for(target: Target) -> list[FusionPattern]:
    """On a CPU, the linear kernel is also the best schedule for weights that are not quantized."""
    weights = _op("astype", wildcard()), wildcard()
    unquantized = [_op("matmul", wildcard(), _op("permute_dims", weight)) for weight in weights]
    return _patterns() + ([] if is_cuda(target) else _linear_patterns(unquantized))


def _composite(func: relax.Function) -> relax.Function:
    inner = [value for value in graph.bindings_of(func).values() if isinstance(value, relax.Function)]
    if len(inner) != 1:
        raise ValueError("tvm_fp8 compiles one pattern to a function: do not run MergeCompositeFunctions")
    return inner[0]


def match_function(func: relax.Function, cast: Path | None) -> Match:
    """What a partitioned function computes, from which of its parameters."""
    composite = _composite(func)
    found = match(composite.body.body, graph.bindings_of(composite))
    if found is None or not set(found.inputs.values()) <= set(composite.params):
        raise ValueError(
            f"tvm_fp8 cannot compile {func.attrs['global_symbol']}: "
            "pass bind_constants=False to FuseOpsByPattern, so that weights arrive as parameters"
        )
    return (
        found._replace(op=dataclasses.replace(found.op, cast=cast)) if isinstance(found.op, Linear) else found
    )


def types_of(value: ir.Expr) -> list[ir.Type]:
    return list(value.ty.fields) if isinstance(value.ty, ir.TupleType) else [value.ty]


def parameter_of(ty: ir.Type, name: str) -> ir.Var:
    if not isinstance(ty, relax.TensorType):  # the symbolic sizes, which the tensors give too
        return tirx.Var(name, "handle")
    sizes = [size if isinstance(size, tirx.IntImm) else tirx.Var("size", "int64") for size in ty.shape.values]
    return parameter(sizes, str(ty.dtype), name)


def _kernel(func: relax.Function, target: Target, cast: Path | None) -> tirx.PrimFunc:
    (op, inputs), composite = match_function(func, cast), _composite(func)
    params = {value: parameter_of(value.ty, f"input{index}") for index, value in enumerate(composite.params)}
    names = [name for name in op.operands(1) if name not in inputs]
    outputs = {
        name: parameter_of(ty, name) for name, ty in zip(names, types_of(composite.body.body), strict=True)
    }
    operands = {name: params[value] for name, value in inputs.items()} | outputs
    signature, symbol = [*params.values(), *outputs.values()], str(func.attrs["global_symbol"])
    variants = records.variants(TunableOperator(op), target, static_rows(outputs[names[0]].shape))
    return function_of(op, variants, operands, signature, symbol)


@tvm_ffi.register_global_func(f"relax.ext.{BACKEND}", override=True)
def _codegen(funcs: Sequence[relax.Function], options: Mapping[str, Any] | None, _: Mapping) -> list[Module]:
    """The target is the "target" option, or else the current target. "cast" forces a path."""
    chosen = (options or {}).get("target") or Target.current()
    if chosen is None:
        raise ValueError(
            "tvm_fp8 needs a target: call RunCodegen({'tvm_fp8': {'target': target}}), "
            "or call it inside `with target:`"
        )
    target = resolve_target(chosen)
    cast = (options or {}).get("cast")
    check_cast(cast, target)
    if not is_cuda(target):
        use_all_cores()
    kernels = {str(func.attrs["global_symbol"]): _kernel(func, target, cast) for func in funcs}
    return [build(ir.IRModule(kernels), target).mod]


# The registry gives the last pattern first. Given anything but tuples, it crashes Python's exit.
register_patterns([(each.name, each.pattern, {}, each.check) for each in reversed(_patterns())])
