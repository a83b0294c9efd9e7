from tvm import ir, s_tir, te
from tvm.s_tir import dlight
from tvm.s_tir.dlight.analysis import normalize_prim_func

from tvm_fp8.compat.inlining import limit_inlining
from tvm_fp8.support.search import find

STAGES = 10


def chain():
    x = stage = te.placeholder((4,))
    for _ in range(STAGES):
        stage = te.compute((4,), lambda i: stage[i] * stage[i])  # noqa: B023
    return te.create_prim_func([x, stage])


def loads_after_inlining(func):
    schedule = s_tir.Schedule(func)
    dlight.try_inline(schedule, normalize_prim_func(schedule))
    return len(find(schedule.mod["main"].body, ir.TensorLoad))


def test_stock_dlight_doubles_the_code_at_each_stage():
    assert loads_after_inlining(chain()) == 2**STAGES


def test_ours_grows_with_the_number_of_stages():
    assert loads_after_inlining(limit_inlining(chain())) <= 4 * STAGES
