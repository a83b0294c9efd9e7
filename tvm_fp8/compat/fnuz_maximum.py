"""TVM takes the least value of the fnuz formats to be 0, so `te.max` of negative numbers gives 0."""

import tvm_ffi
from tvm import ir, tirx

from ..numerics.codec import encode
from ..numerics.formats import BUILT_IN
from ..support.search import find


def _takes_maximum(store: tirx.BufferStore) -> bool:
    if not isinstance(store.value, tirx.Max):
        return False
    return isinstance(store.value.a, ir.TensorLoad) and store.value.a.source.same_as(store.buffer)


def start_from_the_least_value(func: tirx.PrimFunc) -> tirx.PrimFunc:
    maxima = {store.buffer for store in find(func.body, tirx.BufferStore) if _takes_maximum(store)}

    def correct(store: tirx.BufferStore) -> tirx.BufferStore:
        start = store.value
        starts_at_zero = store.buffer in maxima and isinstance(start, tirx.FloatImm) and start.value == 0
        fmt = BUILT_IN.get(str(start.ty.dtype)) if starts_at_zero else None
        if not (fmt and fmt.special == "fnuz"):
            return store
        if start.span is not None:  # written in TVMScript, where it may be meant
            raise ValueError(
                f"a maximum in {fmt.name} starts from 0, which is also what T.min_value wrongly gives: "
                "start from tvm_fp8.const(-math.inf, dtype)"
            )
        # For the same reason, TVM refuses a negative literal of these formats.
        least = tirx.reinterpret(fmt.name, tirx.const(int(encode(-fmt.max, fmt)), fmt.storage))
        return tirx.BufferStore(store.buffer, least, store.indices)

    return tvm_ffi.structural_map(func, (tirx.BufferStore, correct)) if maxima else func
