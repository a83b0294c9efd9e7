"""Our patterns and code generator, registered with TVM's "bring your own codegen" hooks."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi
from tvm import ir, relax
from tvm.relax.backend.pattern_registry import register_patterns
from tvm.relax.dpl import is_op, wildcard
from tvm.relax.transform import PatternCheckContext
from tvm.runtime import Module
from tvm.target import Target

from ..compat.thread_pool import use_all_cores
from ..lowering.targets import check_cast, is_cuda, resolve_target
from . import graph
from .library import Library, types_of
from .matching import match_bias, match_call
from .operators import Match, registered

BACKEND = "tvm_fp8"


def _match(root: ir.Var, bindings: graph.Bindings) -> Match | None:
    """One of our operators, with the bias that may be added to it."""
    if (addition := graph.producer(root, "add", bindings)) is None:
        calls = (graph.producer(root, name, bindings) for name in registered)
        return next((match_call(call) for call in calls if call is not None), None)
    for result in (each for each in addition.args if each in bindings):
        if layer := match_call(bindings[result]):
            return match_bias(layer, result, addition)
    return None


def _is_one_kernel(context: PatternCheckContext) -> bool:
    bindings = dict(context.matched_bindings)
    root = context.value_to_bound_var[context.matched_expr]
    found = _match(root, bindings)
    if found is None or any(operand in bindings for operand in found.inputs.values()):
        return False
    casts = {var for value, var in context.value_to_bound_var.items() if graph.op_name(value) == "astype"}
    if any(found.inputs[name] in casts for name in found.op.formats.keys() & found.inputs.keys()):
        return False  # a static scale's cast, which a stock pipeline would get wrong
    # Nothing else may need a value that stays inside the kernel.
    inner = set(bindings) - {root}
    return all(user in bindings for var in inner for user in context.var_usages.get(var, ()))


def _register_patterns() -> None:
    """The registry tries the last pattern first, so those with a bias come last."""
    calls = [
        (name, is_op(f"relax.{name}")(*(wildcard() for _ in range(arity))))
        for name, operator in registered.items()
        for arity in operator.arities
    ]
    with_bias = [(name, is_op("relax.add")(call, wildcard())) for name, call in calls]
    # Given anything but tuples, the registry crashes Python's exit.
    register_patterns([(name, pattern, {}, _is_one_kernel) for name, pattern in (*calls, *with_bias)])


def add_partition(library: Library, func: relax.Function) -> None:
    """Adds the kernel of a function that FuseOpsByPattern made."""
    inner = [value for value in graph.bindings_of(func).values() if isinstance(value, relax.Function)]
    if len(inner) != 1:
        raise ValueError("tvm_fp8 compiles one pattern to a function: do not run MergeCompositeFunctions")
    (composite,), symbol = inner, str(func.attrs["global_symbol"])
    found = _match(composite.body.body, graph.bindings_of(composite))
    params = {param: place for place, param in enumerate(composite.params)}
    if found is None or not set(found.inputs.values()) <= set(params):
        raise ValueError(
            f"tvm_fp8 cannot compile {symbol}: "
            "pass bind_constants=False to FuseOpsByPattern, so that weights arrive as parameters"
        )
    places = {name: params[value] for name, value in found.inputs.items()}
    outputs = [name for name in found.op.unit_operands if name not in places]
    places |= {name: place for place, name in enumerate(outputs, start=len(params))}
    library.add(found.op, [*(each.ty for each in params), *types_of(composite.body.body)], places, symbol)


@tvm_ffi.register_global_func(f"relax.ext.{BACKEND}", override=True)
def _codegen(funcs: Sequence[relax.Function], options: Mapping[str, Any] | None, _: Mapping) -> list[Module]:
    """The target is the "target" option, or else the current target. "cast" forces a path."""
    chosen = (options or {}).get("target") or Target.current()
    if chosen is None:
        raise ValueError(
            "tvm_fp8 needs a target: call RunCodegen({'tvm_fp8': {'target': target}}), "
            "or call it inside `with target:`"
        )
    target, cast = resolve_target(chosen), (options or {}).get("cast")
    check_cast(cast, target)
    if not is_cuda(target):
        use_all_cores()
    library = Library(target, cast)
    for func in funcs:
        add_partition(library, func)
    return library.build()


_register_patterns()
