"""Our patterns and code generator, registered with TVM's "bring your own codegen" hooks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax, tirx
from tvm.relax.backend.pattern_registry import register_patterns
from tvm.relax.dpl import DFPattern, is_op, wildcard
from tvm.relax.transform import FusionPattern, PatternCheckContext
from tvm.runtime import Module
from tvm.target import Target

from ..lowering.pipeline import build
from ..lowering.targets import is_cuda, resolve_target
from ..ops import Linear
from ..runtime.threads import use_all_cores
from ..schedules import selection
from ..schedules.kernel import function_of, parameter
from . import graph
from .matching import Match, match_linear, match_quantize

BACKEND = "tvm_fp8"


def _op(name: str, *args: DFPattern) -> DFPattern:
    return is_op(f"relax.{name}")(*args)


def _quantize_pattern(widens: bool) -> DFPattern:
    x = _op("astype", wildcard()) if widens else wildcard()
    scale = _op("maximum", _op("divide", _op("max", _op("abs", x)), wildcard()), wildcard())
    return _op("astype", _op("divide", x, scale))


def _linear_pattern(scales: int, casts: bool, adds: bool, widens: bool = False) -> DFPattern:
    y = _op("matmul", wildcard(), _op("permute_dims", _op("astype", wildcard()) if widens else wildcard()))
    for _ in range(scales):
        y = _op("multiply", y, wildcard())
    y = _op("astype", y) if casts else y
    return _op("add", y, wildcard()) if adds else y


def _checker(matcher: Callable[[ir.Expr, graph.Bindings], Match | None]) -> Callable:
    def check(context: PatternCheckContext) -> bool:
        bindings = dict(context.matched_bindings)
        root = context.value_to_bound_var[context.matched_expr]
        match = matcher(root, bindings)
        if match is None:
            return False
        # The kernel must compute all that is fused, and nothing else may need a value inside it.
        outputs = [root, match.operands["scale"]] if "scale" in match.operands else [root]
        inputs = [operand for operand in match.operands.values() if operand not in set(outputs)]
        inner = set(bindings) - set(outputs)
        users = (user for var in inner for user in context.var_usages.get(var, ()))
        scale_users = context.var_usages.get(outputs[-1], ())
        if len(outputs) > 1 and all(user in bindings for user in scale_users):
            return False  # the partitioned function would have nowhere to put the scale
        return not any(operand in bindings for operand in inputs) and all(user in bindings for user in users)

    return check


def _patterns() -> list[FusionPattern]:
    """Longest first, since the first that matches wins."""
    is_quantize = _checker(lambda root, bindings: match_quantize(root, bindings, check_constants=True))
    is_linear = _checker(match_linear)
    patterns = [
        FusionPattern(f"{BACKEND}.quantize", _quantize_pattern(widens), {}, is_quantize)
        for widens in (True, False)
    ]
    for adds, casts, scales in itertools.product((True, False), (True, False), (2, 1)):
        name = f"{BACKEND}.linear"
        patterns.append(FusionPattern(name, _linear_pattern(scales, casts, adds), {}, is_linear))
    return patterns


def patterns_for(target: Target) -> list[FusionPattern]:
    """On a CPU, the linear kernel is also the best schedule for weights that are not quantized."""
    unquantized = [
        FusionPattern(
            f"{BACKEND}.linear", _linear_pattern(0, False, adds, widens), {}, _checker(match_linear)
        )
        for adds, widens in itertools.product((True, False), repeat=2)
    ]
    return _patterns() + ([] if is_cuda(target) else unquantized)


def _composite(func: relax.Function) -> relax.Function:
    inner = [value for value in graph.bindings_of(func).values() if isinstance(value, relax.Function)]
    if len(inner) != 1:
        raise ValueError("tvm_fp8 compiles one pattern to a function: do not run MergeCompositeFunctions")
    return inner[0]


def match_function(func: relax.Function) -> tuple[Match, list[ir.Expr]]:
    """What a partitioned function computes, and its parameters followed by its results."""
    composite = _composite(func)
    bindings, result = graph.bindings_of(composite), composite.body.body
    results = list(bindings.get(result, result).fields) if isinstance(result.ty, ir.TupleType) else [result]
    for root in results:
        match = match_quantize(root, bindings, check_constants=False) or match_linear(root, bindings)
        if match is not None:
            break
    signature = [*composite.params, *results]
    if match is None or not set(match.operands.values()) <= set(signature):
        raise ValueError(
            f"tvm_fp8 cannot compile {func.attrs['global_symbol']}: "
            "pass bind_constants=False to FuseOpsByPattern, so that weights arrive as parameters"
        )
    return match, signature


def _kernel(func: relax.Function, target: Target) -> tirx.PrimFunc:
    match, signature = match_function(func)
    params = {}
    for index, value in enumerate(signature):
        shape = graph.shape_of(value)
        if shape is None:  # the symbolic sizes, which the tensors give too
            params[value] = tirx.Var(f"sizes{index}", "handle")
            continue
        sizes = [size if isinstance(size, int) else tirx.Var("size", "int64") for size in shape]
        params[value] = parameter(sizes, graph.dtype_of(value), f"tensor{index}")
    if isinstance(match.op, Linear) and match.op.w_scaling is None and is_cuda(target):
        raise ValueError("on a GPU, tvm_fp8.linear takes FP8 weights only")
    operands = {name: params[operand] for name, operand in match.operands.items()}
    variants = selection.variants(match.op, target)
    return function_of(match.op, variants, operands, list(params.values()), str(func.attrs["global_symbol"]))


@tvm_ffi.register_global_func(f"relax.ext.{BACKEND}", override=True)
def _codegen(funcs: Sequence[relax.Function], options: Mapping[str, Any] | None, _: Mapping) -> list[Module]:
    """The target is the "target" option, or else the current target."""
    chosen = (options or {}).get("target") or Target.current()
    if chosen is None:
        raise ValueError(
            "tvm_fp8 needs a target: call RunCodegen({'tvm_fp8': {'target': target}}), "
            "or call it inside `with target:`"
        )
    target = resolve_target(chosen)
    if not is_cuda(target):
        use_all_cores()
    kernels = {str(func.attrs["global_symbol"]): _kernel(func, target) for func in funcs}
    return [build(ir.IRModule(kernels), target).mod]


# The registry gives the last pattern first. Given anything but tuples, it crashes Python's exit.
register_patterns([(each.name, each.pattern, {}, each.check) for each in reversed(_patterns())])
