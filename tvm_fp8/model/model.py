"""A compiled model."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import numpy as np
from tvm.target import Target

from ..compat.current_gpu import restoring_current_gpu
from ..lowering.targets import TargetLike, describe, device_of, is_cuda, runnable_target, why_not_here
from ..programs import remember_choices
from ..quantization.report import Report
from ..relax.executable import Compilation
from ..relax.graph import constant_results
from ..runtime.tensors import Tensor, wrap
from ..schedules.core.records import Folder, Records
from . import saved
from .capture import for_replay
from .cpu_runner import CpuRunner
from .gpu_runner import GpuRunner
from .program import Program

_NO_INPUT = wrap(np.empty(0), "no input")


class Model:
    """Call it with the original's inputs, by position or by name, to get its main output as float32.

    `run` gives every output. They are of the same kind as the first input, and on the same device.
    """

    def __init__(self, program: Program, target: Target, records: Records) -> None:
        self._program, self._target, self._runs_here = program, target, not why_not_here(target)
        self._device = device_of(target)
        graph, weights = program.for_target(target)
        compilation = Compilation(graph, target, records, [for_replay] if is_cuda(target) else [])
        remember_choices(self, compilation.choices)
        if not self._runs_here:
            compilation.check()
            self._program = dataclasses.replace(program, arch=str(target.attrs["arch"]))
            return
        library = compilation.load()
        with restoring_current_gpu(self._device):
            self._program, held = program.placed(weights, self._device)
            self._runner: CpuRunner | GpuRunner = (
                GpuRunner(library, self._device, program.signature, held)
                if is_cuda(target)
                else CpuRunner(library, program.signature, held, constant_results(graph["main"]))
            )

    @property
    def report(self) -> Report:
        return self._program.report

    def save(self, folder: str | os.PathLike) -> None:
        """Writes a folder that `load_model` opens on any target, with no torch."""
        saved.save(self._program, Path(folder))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._outputs(args, kwargs, main_only=True)[0]

    def run(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Every output, by its name and in its own dtype. The main one is first."""
        outputs = self._outputs(args, kwargs, main_only=False)
        return dict(zip(self._program.signature.outputs, outputs, strict=True))

    def _outputs(self, args: tuple, kwargs: dict[str, Any], main_only: bool) -> list[Any]:
        if not self._runs_here:
            raise RuntimeError(
                f"the model was compiled for {describe(self._target)}, which this machine lacks: "
                "save it, and open it there with load_model"
            )
        given = self._program.signature.by_name(args, kwargs)
        tensors = {name: _as_tensor(value, name) for name, value in given.items()}
        first = next(iter(tensors.values()), _NO_INPUT)
        return self._runner.outputs(tensors, first, main_only)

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
