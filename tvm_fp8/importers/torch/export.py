"""From a torch module to Relax."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import config as fx_config
from tvm import ir, relax

from ..imported import Imported
from .converters.table import name_of
from .decoder import decoder_of
from .decompositions import decompositions
from .equal_layers import decomposed
from .free_sizes import FreeSizes, free_axes
from .original import MainOutput, Source, TorchOriginal, as_array, example_inputs
from .symbols import Symbols
from .walk import DTYPES, Walk
from .weights import Weights


class Trace(NamedTuple):
    exported: ExportedProgram
    examples: tuple[torch.Tensor, ...]
    outputs: Sequence[str]


class _EveryOutput(torch.nn.Module):
    def __init__(self, module: MainOutput, names: list[str]) -> None:
        super().__init__()
        self.inner, self.run = module.hollow, module.outputs_of
        self.record = names.extend

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = self.run(self.inner, *inputs)
        self.record(outputs)
        return tuple(outputs.values())


@contextlib.contextmanager
def _without_stack_traces() -> Iterator[None]:
    """Errors name a node by its module. Its stack would take a tenth of the time of tracing."""
    before = getattr(fx_config, "do_not_emit_stack_traces", False)
    fx_config.do_not_emit_stack_traces = True
    try:
        yield
    finally:
        fx_config.do_not_emit_stack_traces = before


def trace(source: Source, module: MainOutput, examples: tuple[torch.Tensor, ...]) -> Trace:
    free = tuple(dict.fromkeys(range(len(free_axes(source, name))), Dim.AUTO) for name in source.examples)
    names: list[str] = []
    with torch.no_grad(), warnings.catch_warnings(), _without_stack_traces():
        warnings.simplefilter("ignore")
        try:
            exported = torch.export.export(
                _EveryOutput(module, names), examples, dynamic_shapes=(free,) if free else None, strict=False
            )
            exported = decomposed(exported, decompositions())
        except Exception as error:
            reason = (str(error).strip().splitlines() or [repr(error)])[0]
            raise ValueError(f"torch.export cannot trace the model: {reason}") from error
    for spec in exported.graph_signature.output_specs:
        if spec.kind != OutputKind.USER_OUTPUT:
            changed = str(spec.target).removeprefix("inner.")
            raise NotImplementedError(
                f"the model changes {changed} as it runs, and a compiled one keeps no state"
            )
    weights = dict(module.inner.named_parameters("inner", remove_duplicate=False))
    exported.state_dict.update({path: weights[path] for path in exported.state_dict.keys() & weights.keys()})
    return Trace(exported, examples, list(dict.fromkeys(names)))


def convert(source: Source, module: MainOutput, traced: Trace) -> Imported:
    builder, free = relax.BlockBuilder(), FreeSizes(source, traced.exported)
    symbols, weights = Symbols(builder, free.variables()), Weights(source, traced.exported, builder)
    inputs = {}
    for nth, (name, node) in enumerate(free.nodes.items()):
        fake = node.meta["val"]
        if name_of(fake.dtype) not in DTYPES:
            raise NotImplementedError(f"the input {name} is {name_of(fake.dtype)}")
        shape = [symbols.size(size) for size in fake.shape]
        inputs[node] = relax.Var(f"input{nth}", relax.TensorType(shape, name_of(fake.dtype)))
    walk = Walk(symbols, lambda node: inputs[node] if node in inputs else weights.value(node))
    # Which weights there are is known only afterwards, so the function is put together by hand.
    builder.begin_scope(list(inputs.values()))
    builder._begin_dataflow_block()
    try:
        results = builder.emit_output(walk.checks.results(walk.run(traced.exported.graph)))
    finally:
        block = builder._end_block()
        builder.end_scope()
    body = builder.normalize(relax.SeqExpr([block], results))
    main = relax.analysis.remove_all_unused(relax.Function([*inputs.values(), *weights.values], body))
    main = main.with_attr({"global_symbol": "main", "params": list(weights.values.values())})

    original = TorchOriginal(module, traced.examples, walk.values)
    signature = free.with_small_sizes(free.signature(walk.guards), original)
    signature = dataclasses.replace(signature, outputs=tuple(traced.outputs), checks=walk.checks.made)
    tokenizer = getattr(source.tokenizer, "backend_tokenizer", None)
    text = None if tokenizer is None else tokenizer.to_str()
    mod = ir.IRModule({"main": main})
    return Imported(mod, signature, weights.naming(), text, original, decoder=decoder_of(source))


def import_torch(source: Source, module: MainOutput) -> Imported:
    """torch takes a size of 1 for a constant, so a batch of one is traced as two, if that holds for one."""
    given = example_inputs(source)
    if any(each.shape[:1] == (1,) for each in given):
        doubled = tuple(torch.cat([each] * 2) if each.shape[:1] == (1,) else each for each in given)
        with contextlib.suppress(ValueError):
            imported = convert(source, module, trace(source, module, doubled))
            imported.signature.checked_inputs(dict(zip(source.examples, map(as_array, given), strict=True)))
            return imported
    return convert(source, module, trace(source, module, given))
