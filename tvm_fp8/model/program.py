"""A quantized model as data, for any target: its graph, its weights, and what it accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import tvm
from tvm import ir
from tvm.runtime import Device, Tensor
from tvm.target import Target

from ..importers.decoder import Decoder
from ..importers.signature import Signature
from ..lowering.targets import is_cuda
from ..quantization.report import Report
from ..relax.channels_last import channels_last
from ..relax.embeddings import simplify_embeddings
from ..relax.graph import dtype_of
from ..relax.narrow import narrow_activations


def split_weights(mod: ir.IRModule) -> tuple[ir.IRModule, dict[str, Tensor]]:
    """Takes the values of the parameters out of the main function's attributes."""
    func, graph = mod["main"], mod.clone()
    values = list(func.attrs["params"])
    params = list(func.params)[len(func.params) - len(values) :]
    graph["main"] = func.without_attr("params")
    return graph, {str(each.name): value for each, value in zip(params, values, strict=True)}


@dataclass(frozen=True)
class Program:
    graph: ir.IRModule  # "main" takes the inputs, then the weights
    weights: Mapping[str, Tensor]  # on the host or on a GPU
    signature: Signature
    report: Report
    tokenizer: str | None = None  # the text of a tokenizer.json
    arch: str | None = None  # the GPU's, if it was compiled for one on a machine without it
    decoder: Decoder | None = None

    def for_target(self, target: Target) -> tuple[ir.IRModule, list[tuple[str, str]]]:
        """The graph that runs on a target, and for each of its weights, the stored one and a dtype."""
        # Models that were saved before version 3 have their channels first.
        main, names = simplify_embeddings(channels_last(self.graph)["main"]), list(self.weights)
        if is_cuda(target) and self.report.dtype not in (None, "float32"):
            main, names = narrow_activations(main, len(self.signature.inputs), str(self.report.dtype))
        dtypes = map(dtype_of, list(main.params)[len(self.signature.inputs) :])
        return ir.IRModule({"main": main}), list(zip(names, dtypes, strict=True))

    def placed(self, weights: Sequence[tuple[str, str]], device: Device) -> tuple["Program", list[Tensor]]:
        """The `weights` that `for_target` lists, on a device, and a program that shares them.

        What is kept only to be saved, such as the float32 original of a 16-bit matrix, goes to the host.
        """
        stored, needed = {}, set(weights)
        for name, tensor in self.weights.items():
            place = device if (name, str(tensor.dtype)) in needed else tvm.cpu()
            stored[name] = tensor if tensor.device == place else tensor.copyto(place)
        tensors = [
            stored[name]
            if str(stored[name].dtype) == dtype
            else tvm.runtime.tensor(stored[name].numpy().astype(dtype), device)
            for name, dtype in weights
        ]
        return replace(self, weights=stored), tensors
