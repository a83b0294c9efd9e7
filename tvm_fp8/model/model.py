"""A compiled model."""

import dataclasses
import functools
import os
import threading
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from tvm import ir
from tvm.runtime import Module
from tvm.target import Target

from ..compat.current_gpu import restoring_current_gpu
from ..generation.generator import TextGenerator
from ..generation.options import Options, check_count
from ..generation.replies import Reply
from ..generation.step_graph import step_graph
from ..lowering.targets import TargetLike, describe, device_of, is_cuda, runnable_target, why_not_here
from ..programs import remember_choices
from ..quantization.report import Report
from ..relax.capture import for_replay
from ..relax.executable import Compilation
from ..relax.graph import constant_results
from ..runtime.memory import allocating
from ..runtime.tensors import Tensor, wrap
from ..schedules.core.records import Folder, Records
from ..support.progress import step
from . import saved
from .cpu_runner import CpuRunner
from .gpu_runner import GpuRunner
from .program import Program

_NO_INPUT = wrap(np.empty(0), "no input")


class Model:
    """Call it with the original's inputs, by position or by name, to get its main output as float32.

    `run` gives every output. They are of the same kind as the first input, and on the same device.
    A causal language model can also `generate` and `stream`.
    """

    def __init__(
        self,
        program: Program,
        target: Target,
        records: Records,
        cache_tokens: int | None = None,
        progress: bool = False,
    ) -> None:
        self._program, self._target, self._runs_here = program, target, not why_not_here(target)
        self._device, self._records, self._progress = device_of(target), records, progress
        self._cache_tokens, self._starting = cache_tokens, threading.Lock()
        self._text_generator: TextGenerator | None = None
        self._graph, weights = program.for_target(target)
        compilation = _compilation(self._graph, target, records)
        remember_choices(self, compilation.choices)
        if not self._runs_here:
            compilation.check()
            self._program = dataclasses.replace(program, arch=str(target.attrs["arch"]))
            return
        library = compilation.load()
        with restoring_current_gpu(self._device), allocating("the model's weights", self._device):
            self._program, self._weights = program.placed(weights, self._device)
            self._runner: CpuRunner | GpuRunner = (
                GpuRunner(library, self._device, program.signature, self._weights)
                if is_cuda(target)
                else CpuRunner(
                    library, program.signature, self._weights, constant_results(self._graph["main"])
                )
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

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[str] = (),
    ) -> list[Reply]:
        """A reply for each prompt, which is a string, a list of chat messages or a list of token ids.

        A temperature of 0 takes the likeliest token. A reply has `text`, `tokens`, `logprobs` and `finish`.
        """
        options = Options(max_new_tokens, temperature, top_k, top_p, seed, stop)
        return self._generator().generate(prompts, options)

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Iterable[str] = (),
    ) -> Generator[str, None, Reply]:
        """The text of one reply, in pieces as it comes."""
        options = Options(max_new_tokens, temperature, top_k, top_p, seed, stop)
        return self._generator().stream(prompt, options)

    def _generator(self) -> TextGenerator:
        self._check_runs_here()
        with self._starting, restoring_current_gpu(self._device):
            if self._text_generator is None:
                program = self._program
                graph = step_graph(self._graph, program.signature, program.report, program.decoder)
                build = functools.partial(_build_step, self._target, self._records, self._progress)
                self._text_generator = TextGenerator(
                    graph, program.tokenizer, self._weights, self._device, self._cache_tokens, build
                )
        return self._text_generator

    def _check_runs_here(self) -> None:
        if not self._runs_here:
            raise RuntimeError(
                f"the model was compiled for {describe(self._target)}, which this machine lacks: "
                "save it, and open it there with load_model"
            )

    def _outputs(self, args: tuple, kwargs: dict[str, Any], main_only: bool) -> list[Any]:
        self._check_runs_here()
        given = self._program.signature.by_name(args, kwargs)
        tensors = {name: _as_tensor(value, name) for name, value in given.items()}
        first = next(iter(tensors.values()), _NO_INPUT)
        return self._runner.outputs(tensors, first, main_only)

    def __repr__(self) -> str:
        names = ", ".join(spec.name for spec in self._program.signature.inputs)
        return f"Model({names}; {describe(self._target)})"


def _compilation(graph: ir.IRModule, target: Target, records: Records) -> Compilation:
    return Compilation(graph, target, records, [for_replay] if is_cuda(target) else [])


def _build_step(target: Target, records: Records, progress: bool, graph: ir.IRModule) -> Module:
    with step("Compiling for generation", progress):
        return _compilation(graph, target, records).load()


def check_cache_tokens(tokens: int | None) -> None:
    if tokens is not None:
        check_count("cache_tokens", tokens)


def _as_tensor(value: Any, name: str) -> Tensor:
    if isinstance(value, list | tuple):
        try:
            value = np.array(value)
        except ValueError as error:
            raise ValueError(
                f"{name} has rows of different lengths: pad them, and pass an attention_mask"
            ) from error
    return wrap(value, name)


def load_model(
    folder: str | os.PathLike,
    target: TargetLike = None,
    *,
    records: Folder = None,
    cache_tokens: int | None = None,
) -> Model:
    """Opens what `Model.save` wrote, on `target`: by default the GPU if there is one.

    The first load on a machine compiles the model. Later ones find it in the kernel cache.
    `records` is the `work_dir` of a tuning run. `cache_tokens` limits the cache that `generate` keeps.
    """
    check_cache_tokens(cache_tokens)
    resolved = runnable_target(target)
    tuned, program = Records.open(records, resolved), saved.load(Path(folder), device_of(resolved))
    if target is None and program.arch not in (None, resolved.attrs.get("arch")):
        raise RuntimeError(
            f"{folder} was compiled for cuda {program.arch}, and this machine has {describe(resolved)}: "
            f"to compile it again for that, pass the target {resolved.kind.name!r}"
        )
    return Model(program, resolved, tuned, cache_tokens)
