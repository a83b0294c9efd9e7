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

from ..compat.thread_pool import use_all_cores
from ..compat.vm_pool import ALLOCATORS, PoolLimit
from ..lowering.pipeline import build
from ..lowering.targets import TargetLike, describe, device_of, is_cuda, runnable_target, why_not_here
from ..programs import remember_choices
from ..quantization.report import Report
from ..relax.lower import lower
from ..runtime.cache import load_or_build
from ..runtime.tensors import BUFFER_ALIGNMENT, Tensor, wrap
from ..schedules.core.records import Folder, Records
from ..schedules.core.selection import Choice
from . import saved
from .program import Program


class Model:
    """Call it with the original's inputs, by position or by name, to get its main output as float32.

    The output is of the same kind as the first input, and on the same device.
    """

    def __init__(self, program: Program, target: Target, records: Records) -> None:
        self._program, self._target, self._runs_here = program, target, not why_not_here(target)
        self._device = device_of(target)
        resolved, graph = self._target, program.graph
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
        self._main = relax.VirtualMachine(library, self._device, ALLOCATORS[target.kind.name])["main"]
        self._pool = PoolLimit()
        self._weights = [self._on_device(weight) for weight in program.weights.values()]
        self._running = threading.Lock()

    @property
    def report(self) -> Report:
        return self._program.report

    def save(self, folder: str | os.PathLike) -> None:
        """Writes a folder that `load_model` opens on any target, with no torch."""
        saved.save(self._program, Path(folder))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._runs_here:
            raise RuntimeError(
                f"the model was compiled for {describe(self._target)}, which this machine lacks: "
                "save it, and open it there with load_model"
            )
        names = [spec.name for spec in self._program.inputs]
        if len(args) > len(names) or not set(kwargs) <= set(names[len(args) :]):
            raise TypeError(
                f"the model takes {', '.join(names)}, each once; it got {len(args)} and {list(kwargs)}"
            )
        given = dict(zip(names, args, strict=False)) | kwargs
        tensors = {name: _as_tensor(given[name], name) for name in names if given.get(name) is not None}
        arrays = self._program.checked_inputs({name: tensor.numpy() for name, tensor in tensors.items()})
        use_all_cores()
        with self._running:
            self._pool.before_call(tuple(array.shape for array in arrays))
            output = self._main(*map(self._on_device, arrays), *self._weights)
            self._device.sync()
        return tensors[names[0]].adopt(output)

    def _on_device(self, array: np.ndarray) -> tvm.runtime.Tensor:
        tensor = wrap(array, "array")
        if tensor.is_dense_at(BUFFER_ALIGNMENT) and not is_cuda(self._target):
            return tensor.argument(array.shape, array.dtype.name)
        return tvm.runtime.tensor(array, self._device)

    def __repr__(self) -> str:
        return f"Model({', '.join(spec.name for spec in self._program.inputs)}; {describe(self._target)})"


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
    tuned, program = Records.open(records, resolved), saved.load(Path(folder))
    if target is None and program.arch not in (None, resolved.attrs.get("arch")):
        raise RuntimeError(
            f"{folder} was compiled for cuda {program.arch}, and this machine has {describe(resolved)}: "
            f"to compile it again for that, pass the target {resolved.kind.name!r}"
        )
    return Model(program, resolved, tuned)
