"""A compiled model."""

import dataclasses
import os
import threading
from pathlib import Path
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax
from tvm.runtime import Executable
from tvm.target import Target

from ..compat.alignment import BUFFER_ALIGNMENT
from ..compat.current_gpu import restoring_current_gpu
from ..compat.thread_pool import use_all_cores
from ..compat.vm_pool import ALLOCATORS, PoolLimit
from ..lowering.pipeline import build
from ..lowering.targets import TargetLike, describe, device_of, is_cuda, runnable_target, why_not_here
from ..programs import remember_choices
from ..quantization.report import Report
from ..relax.graph import constant_results
from ..relax.lower import lower
from ..runtime.cache import load_or_build
from ..runtime.tensors import Tensor, wrap
from ..schedules.core.records import Folder, Records
from ..schedules.core.selection import Choice
from . import saved
from .program import Program


class Model:
    """Call it with the original's inputs, by position or by name, to get its main output as float32.

    `run` gives every output. They are of the same kind as the first input, and on the same device.
    """

    def __init__(self, program: Program, target: Target, records: Records) -> None:
        self._program, self._target, self._runs_here = program, target, not why_not_here(target)
        self._device = device_of(target)
        resolved, (graph, weights) = self._target, program.for_target(target)
        choices: list[Choice] = []

        def lowered() -> tuple[ir.IRModule, list[Choice]]:
            with records.in_use():
                return lower(graph, resolved)

        def compile_graph() -> Executable:
            mod, choices[:] = lowered()
            return build(mod, resolved)

        remember_choices(self, lambda: choices or lowered()[1])
        if not self._runs_here:
            compile_graph()  # for the CUDA compiler's verdict
            self._program = dataclasses.replace(program, arch=str(target.attrs["arch"]))
            return
        library = load_or_build(f"{ir.save_json(graph)}{records}", resolved, compile_graph)
        with restoring_current_gpu(self._device):
            self._main = relax.VirtualMachine(library, self._device, ALLOCATORS[target.kind.name])["main"]
            self._program, self._weights = program.placed(weights, self._device)
        self._pool, self._constant_results = PoolLimit(), constant_results(graph["main"])
        self._running = threading.Lock()

    @property
    def report(self) -> Report:
        return self._program.report

    def save(self, folder: str | os.PathLike) -> None:
        """Writes a folder that `load_model` opens on any target, with no torch."""
        saved.save(self._program, Path(folder))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with restoring_current_gpu(self._device):
            first, outputs = self._outputs(args, kwargs)
            main = next(iter(outputs.values()))
            if str(main.dtype) != "float32":
                main = tvm.runtime.tensor(main.numpy().astype(np.float32))
            return first.adopt(main)

    def run(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every output, by its name and in its own dtype. The main one is first."""
        with restoring_current_gpu(self._device):
            first, outputs = self._outputs(args, kwargs)
            return {name: first.adopt(output) for name, output in outputs.items()}

    def _outputs(self, args: tuple, kwargs: dict[str, Any]) -> tuple[Tensor, dict[str, tvm.runtime.Tensor]]:
        """Also gives the first input."""
        if not self._runs_here:
            raise RuntimeError(
                f"the model was compiled for {describe(self._target)}, which this machine lacks: "
                "save it, and open it there with load_model"
            )
        signature = self._program.signature
        tensors = {name: _as_tensor(value, name) for name, value in signature.by_name(args, kwargs).items()}
        arrays = signature.checked_inputs({name: tensor.numpy() for name, tensor in tensors.items()})
        use_all_cores()
        with self._running:
            self._pool.before_call(tuple(array.shape for array in arrays))
            given = [*map(self._on_device, arrays), *self._weights]
            outputs = signature.named_outputs(self._main(*given))
            self._device.sync()
        # An output may be a view of a weight, an input or a constant, which writing to it must not change.
        shared = {each.data_ptr() for each in given}
        owned = {
            name: each.copyto(each.device) if each.data_ptr() in shared or is_constant else each
            for (name, each), is_constant in zip(outputs.items(), self._constant_results, strict=False)
        }
        return next(iter(tensors.values()), wrap(np.empty(0), "no input")), owned

    def _on_device(self, array: np.ndarray) -> tvm.runtime.Tensor:
        tensor = wrap(array, "array")
        if tensor.is_dense_at(BUFFER_ALIGNMENT) and not is_cuda(self._target):
            return tensor.argument(array.shape, array.dtype.name)
        return tvm.runtime.tensor(array, self._device)

    def __repr__(self) -> str:
        names = ", ".join(spec.name for spec in self._program.signature.inputs)
        return f"Model({names}; {describe(self._target)})"


def _as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError as error:
            raise ValueError(
                f"{name} has rows of different lengths: pad them, and pass an attention_mask"
            ) from error
    return wrap(value, name)


def load_model(folder: str | os.PathLike, target: TargetLike = None, *, records: Folder = None) -> Model:
    """Opens what `Model.save` wrote, on `target`: by default the GPU if there is one.

    The first load on a machine compiles the model. Later ones find it in the kernel cache.
    `records` is the `work_dir` of a tuning run.
    """
    resolved = runnable_target(target)
    tuned, program = Records.open(records, resolved), saved.load(Path(folder), device_of(resolved))
    if target is None and program.arch not in (None, resolved.attrs.get("arch")):
        raise RuntimeError(
            f"{folder} was compiled for cuda {program.arch}, and this machine has {describe(resolved)}: "
            f"to compile it again for that, pass the target {resolved.kind.name!r}"
        )
    return Model(program, resolved, tuned)
