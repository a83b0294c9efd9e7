"""Proposes the untried configs that MetaSchedule's XGBoost cost model ranks best, and a few at random.

Nothing is mutated or bred. The space is small enough to rank as a whole.
"""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.target import Target

from ..schedules.core.variant import Variant
from .database import stand_in

_CHOSEN = "index"


def _features(space: Sequence[Variant]) -> np.ndarray:
    """The family and the knobs. TVM's own features see no work in a kernel that is already scheduled."""
    families = sorted({each.family for each in space})
    knobs = sorted({name for each in space for name in each.knobs})
    return np.array(
        [
            [each.family == family for family in families]
            + [math.log2(1 + value) for value in (each.tile_m, *(each.knobs.get(name, 0) for name in knobs))]
            for each in space
        ],
        np.float32,
    )


def _index_of(candidate: ms.MeasureCandidate) -> int:
    return int(candidate.sch.mod["main"].body.block.annotations[_CHOSEN])


@derived_object
class _Extractor(ms.feature_extractor.PyFeatureExtractor):
    def __init__(self, features: np.ndarray) -> None:
        self.features = features

    def extract_from(self, _: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate]) -> list:
        return [tvm.runtime.tensor(self.features[_index_of(each)][None]) for each in candidates]


def _sample(schedule: s_tir.Schedule, indices: Sequence[int]) -> None:
    index = schedule.sample_categorical(indices, [1 / len(indices)] * len(indices))
    schedule.annotate(schedule.get_sblock("root"), _CHOSEN, index)


def propose(
    space: Mapping[str, Variant], times: Mapping[str, float | None], count: int, target: Target, seed: int = 0
) -> list[str]:
    """`times` holds each config that was tried, with None if it failed."""
    configs = list(space)
    untried = [index for index, config in enumerate(configs) if config not in times]
    tried = [index for index, config in enumerate(configs) if config in times]
    if len(untried) <= count or not tried:
        return [configs[index] for index in np.random.default_rng(seed).permutation(untried)[:count]]

    mod = stand_in("search")
    # A population this large holds nearly the whole space, and leaves a mutator nothing to find.
    strategy = ms.search_strategy.EvolutionarySearch(
        population_size=5 * len(untried), init_min_unmeasured=1, genetic_num_iters=0, eps_greedy=0.25
    )
    sampler = ms.space_generator.ScheduleFn(lambda schedule: _sample(schedule, untried), [], [], {})
    context = ms.TuneContext(
        mod,
        target=target,
        space_generator=sampler,
        search_strategy=strategy,
        rand_state=1 + seed + len(tried),
        num_threads=1,
        logger=logging.getLogger(__name__),
    )
    model = ms.cost_model.XGBModel(
        extractor=_Extractor(_features(list(space.values()))), num_warmup_samples=1, num_tuning_cores=1
    )
    schedules = [s_tir.Schedule(mod) for _ in tried]
    for schedule, index in zip(schedules, tried, strict=True):
        _sample(schedule, [index])
    seconds = [times[configs[index]] for index in tried]
    model.update(
        context,
        [ms.MeasureCandidate(schedule, []) for schedule in schedules],
        [ms.runner.RunnerResult([each] if each else None, None) for each in seconds],
    )
    context.pre_tuning(count, count, cost_model=model)
    return [configs[_index_of(each)] for each in context.generate_measure_candidates()]
