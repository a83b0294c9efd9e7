"""What can be known of a CUDA graph with no GPU: which models get one, and the memory that it needs."""

import numpy as np
import pytest
import tvm
from support import HOPPER, relax_module, variable
from tvm import relax, tirx
from tvm.relax import op as R

from tvm_fp8.importers.signature import Input
from tvm_fp8.lowering.pipeline import build
from tvm_fp8.lowering.targets import resolve_target
from tvm_fp8.model.conversions import INTEGERS, checked_conversion, conversion
from tvm_fp8.relax.capture import REPLAYABLE, for_replay, obstacles
from tvm_fp8.relax.lower import lower
from tvm_fp8.runtime.arena import Arena


def lowered(body):
    x = variable("x", (tirx.Var("m", "int64"),))
    return lower(relax_module([x], body), resolve_target(HOPPER))[0]


def test_a_model_for_replay_never_takes_from_tvms_pools():
    mod = for_replay(lowered(lambda x: R.exp(R.cumsum(x, axis=0))))
    library = build(mod, resolve_target(HOPPER)).mod
    host_code = library.imports[0].inspect_source("ll")
    assert library["has_function"](REPLAYABLE) and "alloc_storage" not in library["stats"]()
    assert "tvm_fp8.workspace" in host_code and "AllocWorkspace" not in host_code


def test_an_operator_that_goes_to_the_host_is_an_obstacle():
    mod = lowered(R.unique)
    assert obstacles(mod) == {"relax.run.unique"} and for_replay(mod) is mod


def test_a_branch_is_an_obstacle():
    x, flag, builder = variable("x", (4,)), variable("flag", (), "bool"), relax.BlockBuilder()
    with builder.function("main", [x, flag]):
        builder.emit_func_output(builder.emit(relax.If(flag, R.exp(x), x)))
    assert "a branch" in obstacles(lower(builder.get(), resolve_target(HOPPER))[0])


def test_an_arena_seldom_moves_a_block_that_keeps_growing():
    moves = []
    arena = Arena(tvm.cpu(), lambda: moves.append(None))
    for size in range(2**16, 2**20, 997):
        assert size <= arena.block("x", size).shape[0] <= size * 9 / 8
    assert len(moves) == 4 * 8
    address = arena.block("x", 2**20).data_ptr()
    assert arena.tensor("x", (3, 5), "bfloat16").data_ptr() == address != arena.block("y", 0).data_ptr()


@pytest.mark.parametrize("dtype", [*INTEGERS, "uint32"])
@pytest.mark.parametrize("rows", [None, 1, 300])
def test_a_gpu_accepts_the_integers_that_the_host_does(dtype, rows):
    spec = Input("ids", dtype, (1,), rows)
    least, most = spec.integer_range()
    assert spec.converted(np.array([least, most])).tolist() == [least, most]
    for outside in {least - 1, most + 1} - {-(2**63) - 1, 2**63}:
        with pytest.raises(ValueError, match=f"ids holds {outside}, "):
            spec.converted(np.array([outside]))


def test_the_conversions_compile():
    for func in (conversion("bfloat16", "float32"), checked_conversion("int64", "bool")):
        assert build(func, resolve_target(HOPPER)).mod.imports
