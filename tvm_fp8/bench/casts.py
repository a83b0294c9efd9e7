"""`tvm-fp8 bench --casts`: compiled casts beside ml_dtypes on a CPU, and beside a plain copy on a GPU."""

import numpy as np
import tvm
from tvm import te
from tvm.runtime import Executable
from tvm.target import Target

from ..numerics.formats import E4M3
from ..programs import compile
from ..schedules.core.tensors import item_bytes
from ..support.timing import median_seconds

COUNT = 2**24
PAIRS = [
    pair for wide in ("float32", "float16", "bfloat16") for pair in ((wide, E4M3.name), (E4M3.name, wide))
]

_GPU_SETS = 8  # which together overflow L2


def _compile_cast(source: str, result: str, target: Target) -> Executable:
    x = te.placeholder((COUNT,), source)
    return compile([x, te.compute((COUNT,), lambda i: x[i].astype(result))], target)


def time_cpu(source: str, result: str, target: Target) -> tuple[float, float]:
    """Our microseconds and the peer's. Both write to memory that is already allocated."""
    cast = _compile_cast(source, result, target)
    values = np.random.default_rng(0).standard_normal(COUNT, np.float32).astype(source)
    expected = values.astype(result)
    x, out = tvm.runtime.tensor(values), tvm.runtime.empty((COUNT,), result)
    cast(x, out)
    if out.numpy().tobytes() != expected.tobytes():
        raise RuntimeError(f"the cast from {source} to {result} gives a wrong result")
    ours, peer = lambda: cast(x, out), lambda: np.copyto(expected, values, casting="unsafe")
    return 1e6 * median_seconds(ours), 1e6 * median_seconds(peer)


def time_gpu(source: str, result: str, target: Target) -> tuple[float, float]:
    """The peer is a device-to-device copy that reads and writes as many bytes in all."""
    import torch

    from .gpu import race

    cast, half = _compile_cast(source, result, target), COUNT * (item_bytes(source) + item_bytes(result)) // 2
    x = [torch.randn(COUNT, device="cuda").to(getattr(torch, source)) for _ in range(_GPU_SETS)]
    out = [torch.empty(COUNT, dtype=getattr(torch, result), device="cuda") for _ in range(_GPU_SETS)]
    cast(x[0], out[0])
    if not torch.equal(out[0].float(), x[0].to(out[0].dtype).float()):
        raise RuntimeError(f"the cast from {source} to {result} gives a wrong result")
    pairs = torch.randint(256, (_GPU_SETS, 2, half), dtype=torch.uint8, device="cuda")
    calls = {"ours": lambda i: cast(x[i], out[i]), "peer": lambda i: pairs[i, 1].copy_(pairs[i, 0])}
    times = race(calls, _GPU_SETS)
    return times["ours"], times["peer"]
