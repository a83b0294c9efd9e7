"""Runs an imported model beside its original, before quantization can hide a mistake."""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax, sym, tirx
from tvm.relax.expr_functor import PyExprMutator, mutator

from ..compat.thread_pool import use_all_cores
from ..importers.agreement import TOLERANCE, difference, resized, sizes_of
from ..importers.guards import holds
from ..importers.imported import Imported, Original, Unchecked
from ..importers.signature import Signature
from ..lowering.pipeline import build
from ..lowering.targets import resolve_target
from ..relax import graph
from ..relax.embeddings import simplify_embeddings
from ..relax.executable import Compilation
from ..relax.lower import lower
from ..relax.weights import loaded
from ..schedules.core.records import Records

Arrays = Mapping[str, np.ndarray]

# A graph that rounds to few bits may round the other way after a tiny difference.
_TOLERANCES = {"float16": 2e-2, "bfloat16": 1e-1, "float8": 0.5, "float4": 1.0}
# LLVM takes seconds to optimize a graph. Without that, this much work takes about two on one core.
_LITTLE_WORK = 4e9


def check_import(imported: Imported) -> None:
    """Compares every output, on the CPU, at the example's sizes and at others."""
    if imported.original is None:
        return
    try:
        _compare(
            dataclasses.replace(imported, module=imported.as_written or imported.module), imported.original
        )
    except Unchecked as reason:
        warnings.warn(f"the import could not be checked against the original: {reason}", stacklevel=2)


def _compare(imported: Imported, original: Original) -> None:
    signature, main = imported.signature, imported.module["main"]
    cases = list(_cases(signature, original))
    run, tolerance = _compiled(main, signature, cases[0][0]), _tolerance(main)
    for inputs, expected in cases:
        try:
            got = signature.named_outputs(run(inputs))
        except (IndexError, ZeroDivisionError, ValueError) as error:
            if getattr(original, "invents_examples", False):
                raise Unchecked(f"it refuses made-up inputs ({error})") from None
            raise _mismatch(
                imported, original, inputs, f"it fails where the original does not ({error})"
            ) from None
        for name in signature.outputs:
            if problem := difference(got[name].numpy(), expected[name], tolerance):
                raise _mismatch(imported, original, inputs, f"its output {name!r} {problem}")


def _cases(signature: Signature, original: Original) -> Iterator[tuple[Arrays, Arrays]]:
    examples = original.examples()
    yield examples, original.outputs(examples)
    for sizes in itertools.islice(_other_sizes(signature, sizes_of(signature, examples)), 4):
        inputs = resized(signature, examples, sizes)
        try:
            expected = original.outputs(inputs)
        except Exception:  # cutting a tensor may leave another's indices out of range
            continue
        yield inputs, expected
        return


def _other_sizes(signature: Signature, sizes: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Other sizes that the guards allow, and first those that differ everywhere. Small ones are cheap."""
    choices = []
    for name, size in sizes.items():
        least, most = signature.bounds[name]
        near = dict.fromkeys((size - 1, size + 1, size + 2, 2 * size, size))
        choices.append([each for each in near if max(least, min(2, size)) <= each <= (most or each)])
    for chosen in itertools.islice(itertools.product(*choices), 1000):
        other = dict(zip(sizes, chosen, strict=True))
        if all(holds(guard, other) for guard in signature.guards):
            yield other


def _tolerance(main: relax.Function) -> float:
    """Weights that are merely stored narrow round nothing."""
    bindings, computed = graph.bindings_of(main), set(list(main.params)[: -len(main.attrs["params"]) or None])
    for var, value in bindings.items():
        if computed & set(relax.analysis.free_vars(value)):
            computed.add(var)
    dtypes = {graph.dtype_of(var).partition("_")[0] for var in computed & bindings.keys()}
    if any(graph.op_name(bindings[var]) == "round" for var in computed & bindings.keys()):
        dtypes.add("float8")  # as in a model that is quantized to integers
    return max((_TOLERANCES.get(dtype, TOLERANCE) for dtype in dtypes), default=TOLERANCE)


def _work(main: relax.Function, inputs: list[np.ndarray]) -> int:
    """The work of a call, in a linear layer's multiplications. A step of another operator counts as eight."""
    analyzer = sym.Analyzer()
    given = (
        zip(var.ty.shape.values, x.shape, strict=True) for var, x in zip(main.params, inputs, strict=False)
    )
    for size, value in dict(itertools.chain(*given)).items():
        if isinstance(size, ir.Var):
            analyzer.bind(size, tirx.const(value, "int64"))

    def sizes(tensor: ir.Expr) -> list[int]:
        """One that depends on values counts as 1."""
        shape = graph.shape_of(tensor) or ()
        return [n if isinstance(n, int) else getattr(analyzer.simplify(n), "value", 1) for n in shape]

    def steps(value: ir.Expr) -> int:
        if graph.op_name(value) == "matmul":
            return sizes(value.args[0])[-1] * (1 if value.args[1].ty.ndim == 2 else 8)
        return 8 * (math.prod(sizes(value.args[1])[1:]) if graph.op_name(value).startswith("nn.conv") else 1)

    return sum(math.prod(sizes(var)) * steps(value) for var, value in graph.bindings_of(main).items())


_FETCH = "tvm_fp8.fetch_weight"
tvm_ffi.register_global_func(_FETCH, lambda fetch, place: fetch(place), override=True)


@mutator
class _Fetcher(PyExprMutator):
    """Asks for each weight where it is used, so that the virtual machine drops it afterwards."""

    def __init__(self, weights: Sequence[ir.Var]) -> None:
        super().__init__()
        self.fetch = relax.Var("fetch", relax.AnyType())
        self.places = {weight: place for place, weight in enumerate(weights)}

    def visit_var_(self, var: ir.Var) -> ir.Expr:
        if var not in self.places:
            return super().visit_var_(var)
        place = relax.prim_value(self.places[var])
        return self.builder_.emit(relax.op.call_pure_packed(_FETCH, self.fetch, place, ty_args=var.ty))


def _compiled(main: relax.Function, signature: Signature, example: Arrays) -> Callable[[Arrays], Any]:
    target, values, count = resolve_target("llvm"), list(main.attrs["params"]), len(signature.inputs)
    fetcher = _Fetcher(list(main.params)[count:])
    body = fetcher.visit_expr(simplify_embeddings(main).body)
    func = relax.Function([*list(main.params)[:count], fetcher.fetch], body)
    mod = ir.IRModule({"main": func.with_attr("global_symbol", "main")})
    if _work(main, signature.checked_inputs(example)) < _LITTLE_WORK:
        # It is not cached, since TVM exports unoptimized code as a system library, and warns of a second one.
        quick = resolve_target({**target.export(), "opt-level": 0})
        library = build(lower(mod, quick)[0], quick).jit()
    else:
        library = Compilation(mod, target, Records.open(None, target)).load()
    function = relax.VirtualMachine(library, tvm.cpu(), "naive")["main"]
    use_all_cores()

    def fetch(place: int) -> tvm.runtime.Tensor:
        return loaded(values[place], tvm.cpu())

    return lambda inputs: function(*map(tvm.runtime.tensor, signature.checked_inputs(inputs)), fetch)


def _first_difference(imported: Imported, original: Original, inputs: Arrays) -> str:
    main, probes = imported.module["main"], list(original.probes(inputs))
    wanted = {name for probe in probes for name in probe.variables}
    variables = [var for var in graph.bindings_of(main) if str(var.name) in wanted and graph.dtype_of(var)]
    if not variables:
        return ""
    # A dataflow block hides its variables, so the same bindings go into a new one, which gives them out.
    builder = relax.BlockBuilder()
    with builder.function("main", list(main.params), attrs={"params": main.attrs["params"]}):
        with builder.dataflow():
            for binding in (each for block in main.body.blocks for each in block.bindings):
                builder.emit_normalized(binding)
            results = builder.emit_output(relax.Tuple(variables))
        builder.emit_func_output(results)
    returned = _compiled(builder.get()["main"], imported.signature, inputs)(inputs)
    values = {str(var.name): value for var, value in zip(variables, returned, strict=True)}
    tolerance = _tolerance(main)
    for probe in probes:
        found = (values[name].numpy() for name in probe.variables if name in values)
        problems = [difference(value, probe.value, tolerance) for value in found]
        if problems and all(problems):
            return f" The first layer that differs is {probe.layer}, whose result {problems[-1]}."
    return ""


def _mismatch(imported: Imported, original: Original, inputs: Arrays, problem: str) -> RuntimeError:
    shapes = ", ".join(f"{name} of {array.shape}" for name, array in inputs.items())
    return RuntimeError(
        f"the imported model is not the original, even before quantization: on {shapes}, {problem}."
        f"{_first_difference(imported, original, inputs)} "
        "If the original is random, or so sensitive that rounding explains this, pass check=False."
    )
