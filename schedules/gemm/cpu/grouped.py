"""A grouped GEMM on a CPU: each group in turn gets the dense kernel that suits its rows."""

import copy
import dataclasses
from collections.abc import Callable

from tvm import tirx
from tvm.script import tirx as T

from ....intrinsics.ptx import assign, when
from ...core.tensors import Tensors, offset
from ...core.variant import Variant, function
from ...core.vectors import Vectors, variable
from ..problem import Gemm
from . import heuristics


def _variant(gemm: Gemm, name: Variant, choices: Callable[[Gemm], list[Variant]]) -> Variant:
    def emit(tensors: Tensors) -> None:
        assert gemm.groups
        start, own = variable(T.int32(0)), copy.copy(tensors)
        with T.serial(gemm.groups) as group:
            end = T.Bind(T.max(start, T.min(tensors["ends"][group], tensors.m)))
            first = T.Bind(start + 0)
            own.sizes, least = [T.Bind(end - first)], 1
            for each in choices(gemm.of_group(group, first)):
                ((_, most),) = each.limits or [(1, tensors.m)]
                with when(tirx.all(own.m >= least, own.m <= most)):
                    T.add_to_parent(each.build(own).body)
                least = most + 1
            assign(start, end)
        with T.serial(offset(start, gemm.n), offset(tensors.m, gemm.n)) as at:
            assign(tensors["out"][at], T.float32(0).astype(tensors["out"].dtype))

    return dataclasses.replace(name, build=lambda tensors: function(lambda: emit(tensors)), limits=())


def variants(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    dense = heuristics.variants(gemm, vectors)
    schedule = f"cpu_grouped, by {' or '.join(each.schedule for each in dense)}"
    name = Variant(schedule, dense[0].instruction, dense[0].build, "cpu_grouped")
    return [_variant(gemm, name, lambda group: heuristics.variants(group, vectors))]


def candidates(gemm: Gemm, vectors: Vectors) -> list[Variant]:
    """Each gives every group the same kernel."""
    return [
        _variant(gemm, each, lambda group, nth=nth: [heuristics.candidates(group, vectors)[nth]])  # type: ignore[misc]
        for nth, each in enumerate(heuristics.candidates(gemm, vectors))
    ]
