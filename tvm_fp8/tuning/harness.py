"""Builds a candidate into a library that holds its own loop of calls, which a stock RPC server can run."""

from collections.abc import Sequence

from tvm import ir, tirx
from tvm.target import Target

from ..compat.cuda_export import export_with_machine_code
from ..lowering.pipeline import build
from ..schedules.core.operator import Operator
from ..schedules.core.tensors import parameter
from ..schedules.core.trials import DEFAULT
from ..schedules.rules.apply import apply_rules
from .operands import Argument, arguments_of, fill_function

ENTRY, FILL = "run_kernel", "fill_inputs"
_KERNEL = "kernel"


def _passed_as(argument: Argument) -> str:
    """In the caller, our pipeline would erase the dtype of a small float, and TVM's that of bfloat16."""
    return "uint16" if argument.dtype == "bfloat16" else argument.dtype


def _taking_codes(func: tirx.PrimFunc, arguments: Sequence[Argument]) -> tirx.PrimFunc:
    params, views = list(func.params), []
    for index, (param, argument) in enumerate(zip(func.params, arguments, strict=True)):
        if argument.format or argument.dtype == "bfloat16":
            params[index] = parameter(list(param.shape), _passed_as(argument), argument.name)
            views.append(tirx.DeclBuffer(param, data=params[index].data))
    body = tirx.SeqStmt([*views, func.body]) if views else func.body
    return tirx.PrimFunc(params, body, attrs=func.attrs).with_attr("global_symbol", _KERNEL)


def _entry(arguments: Sequence[Argument], ranks: Sequence[int]) -> tirx.PrimFunc:
    """Calls the kernel `count` times, on each set of inputs from `first` in turn. See `Pools`."""
    sets, set_bytes, size = (tirx.Var(name, "int64") for name in ("sets", "set_bytes", "size"))
    inputs, outputs = parameter([sets, set_bytes], "uint8", "inputs"), parameter([size], "uint8", "outputs")
    count, first, call = (tirx.Var(name, "int64") for name in ("count", "first", "call"))
    params, tensors = [inputs, outputs, count, first], []
    for argument, rank in zip(arguments, ranks, strict=True):
        start, *shape = place = [tirx.Var("place", "int64") for _ in range(1 + rank)]
        params += place
        if not argument.is_output:
            start = (first + tirx.truncmod(call, sets - first)) * set_bytes + start
        data = tirx.handle_add_byte_offset((outputs if argument.is_output else inputs).data, start)
        like = tirx.const(0, _passed_as(argument))
        tensors.append(tirx.tvm_stack_make_array(data, tirx.tvm_stack_make_shape(*shape), 0, rank, like, 0))
    body = tirx.Evaluate(tirx.call_cpacked(_KERNEL, *tensors))
    loop = tirx.For(call, tirx.const(0, "int64"), count, tirx.ForKind.SERIAL, body)
    return tirx.PrimFunc(params, loop).with_attr({"global_symbol": ENTRY, "tirx.is_scheduled": True})


def build_library(op: Operator, config: str, target_text: str, path: str) -> None:
    target = Target(target_text)
    chosen = [each for each in op.candidates(target) if each.config == config]
    func = op.function(op.variants(target) if config == DEFAULT else chosen)
    arguments = arguments_of(op)
    entry = _entry(arguments, [len(shape) for shape, _ in op.unit_operands.values()])
    mod = ir.IRModule({_KERNEL: _taking_codes(func, arguments), ENTRY: entry})
    if config == DEFAULT:
        mod[FILL] = apply_rules(fill_function(), target)[0].with_attr("global_symbol", FILL)
    export_with_machine_code(build(mod, target).mod, target, path)
