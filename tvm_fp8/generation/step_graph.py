"""Whether a model can generate, and the graph of its step."""

import itertools
from typing import NamedTuple

from tvm import ir

from ..importers.decoder import Decoder
from ..importers.guards import holds
from ..importers.signature import Signature
from ..quantization.report import Report
from ..relax.packing import CannotPack, Packed, pack

_LONGEST = 2**24  # whose positions are exact in float32
_FIRST_GUARDED, _LONGEST_GUARDED = 9, 2**17


class StepGraph(NamedTuple):
    packed: Packed
    decoder: Decoder
    context: int  # the most tokens of a sequence


def step_graph(
    forward: ir.IRModule, signature: Signature, report: Report, decoder: Decoder | None
) -> StepGraph:
    try:
        if decoder is None:
            raise CannotPack(
                "it is not a causal language model of transformers, or it was saved in format version 1 or 2 "
                "and must be compiled again"
            )
        for name, note in report.attention.items():
            if not note.startswith("fused"):
                raise CannotPack(f"its attention {name} is {note}")
        fills, context = _fills(signature), _context(signature)
        packed = pack(forward["main"], fills, len(signature.inputs), bool(decoder.rotary_switch))
    except CannotPack as reason:
        raise ValueError(f"the model cannot generate: {reason}") from None
    return StepGraph(packed, decoder, context)


def _fills(signature: Signature) -> dict[int, int]:
    fills = {}
    for place, spec in enumerate(signature.inputs):
        if spec.name != "input_ids":
            if (fill := 1 if spec.name == "attention_mask" else spec.default) is None:
                raise CannotPack(f"it needs the input {spec.name}")
            fills[place] = fill
    return fills


def _context(signature: Signature) -> int:
    """The longest sequence.

    A guard may end it early, but not one on small sizes, since a token depends on no later one.
    """
    shapes = {spec.shape for spec in signature.inputs}
    sizes = [size for size in signature.inputs[0].shape if isinstance(size, str)]
    if len(shapes) > 1 or len(sizes) != 2:
        raise CannotPack("its trace holds for only one batch or length: compile it without example_inputs")
    (batch, length), most = sizes, signature.bounds[sizes[1]][1] or _LONGEST
    if not signature.guards:
        return min(most, _LONGEST)

    def is_taken(tokens: int) -> bool:
        return all(holds(guard, {batch: 2, length: tokens}) for guard in signature.guards)

    lengths = range(_FIRST_GUARDED, min(most, _LONGEST_GUARDED) + 1)
    return max(itertools.takewhile(is_taken, lengths), default=min(most, _FIRST_GUARDED - 1))
