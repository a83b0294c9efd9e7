"""A quantized model as data, for any target: its graph, its weights, and what it accepts."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from tvm import ir
from tvm.target import Target

from ..compat.alignment import aligned_copy
from ..importers.signature import Signature
from ..lowering.targets import is_cuda
from ..quantization.report import Report
from ..relax.embeddings import simplify_embeddings
from ..relax.graph import dtype_of
from ..relax.narrow import narrow_activations


def split_weights(mod: ir.IRModule) -> tuple[ir.IRModule, dict[str, np.ndarray]]:
    """Takes the values of the parameters out of the main function's attributes."""
    func, graph = mod["main"], mod.clone()
    values = list(func.attrs["params"])
    params = list(func.params)[len(func.params) - len(values) :]
    graph["main"] = func.without_attr("params")
    return graph, {
        str(each.name): aligned_copy(value.numpy()) for each, value in zip(params, values, strict=True)
    }


@dataclass(frozen=True)
class Program:
    graph: ir.IRModule  # "main" takes the inputs, then the weights
    weights: Mapping[str, np.ndarray]
    signature: Signature
    report: Report
    tokenizer: str | None = None  # the text of a tokenizer.json
    arch: str | None = None  # of the GPU that it was compiled for, on a machine without one

    def for_target(self, target: Target) -> tuple[ir.IRModule, list[tuple[str, str]]]:
        """The graph that runs on a target, and for each of its weights, the stored one and a dtype."""
        main, names = simplify_embeddings(self.graph["main"]), list(self.weights)
        if is_cuda(target) and self.report.dtype not in (None, "float32"):
            main, names = narrow_activations(main, len(self.signature.inputs), str(self.report.dtype))
        dtypes = map(dtype_of, list(main.params)[len(self.signature.inputs) :])
        return ir.IRModule({"main": main}), list(zip(names, dtypes, strict=True))
