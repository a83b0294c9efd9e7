"""Times a matmul that is scheduled by hand with the wgmma intrinsic, beside the rule's register path."""

import torch
from tvm import ir, s_tir, te

import tvm_fp8 as fp8
from tvm_fp8.bench.gpu import check, draw, operand_sets, race

SIZE = 4096


def matmul() -> list[te.Tensor]:
    x, w = (te.placeholder((SIZE, SIZE), "float8_e4m3fn", name) for name in "xw")
    k = te.reduce_axis((0, SIZE))
    out = te.compute(
        (SIZE, SIZE), lambda i, j: te.sum(x[i, k].astype("float32") * w[j, k].astype("float32"), k), "out"
    )
    return [x, w, out]


def by_hand(target: object) -> ir.IRModule:
    intrins = fp8.tensor_intrins("native", target=target, instruction="wgmma")
    rows, columns, depth = intrins.shape
    schedule = s_tir.Schedule(te.create_prim_func(matmul()))
    product, factors = schedule.get_sblock("out"), ([None, 2, rows], [None, columns], [None, depth])
    (bi, group, i), (bj, j), (ko, k) = map(schedule.split, schedule.get_loops(product), factors)
    schedule.reorder(bi, bj, group, ko, i, j, k)
    for loop, axis in (bi, "blockIdx.y"), (bj, "blockIdx.x"), (group, "threadIdx.y"):
        schedule.bind(loop, axis)

    for operand in 0, 1:
        copy = schedule.cache_read(product, operand, "shared.dyn")
        schedule.compute_at(copy, ko)
        schedule.transform_layout(copy, ("write", 0), intrins.shared_layout)
        schedule.storage_align(copy, 0, axis=-3, factor=128, offset=16)  # against bank conflicts
        row, column = schedule.get_loops(copy)[-2:]
        column, vector = schedule.split(column, [None, 16])
        schedule.vectorize(vector)
        _, y, thread = schedule.split(schedule.fuse(row, column), [None, 2, 128])
        schedule.bind(y, "threadIdx.y")
        schedule.bind(thread, "threadIdx.x")

    store = schedule.cache_write(product, 0, "local")
    schedule.reverse_compute_at(store, group)
    schedule.transform_layout(store, ("read", 0), intrins.accumulator_layout)
    for block, intrin in (store, intrins.store), (schedule.decompose_reduction(product, ko), intrins.fill):
        schedule.tensorize(schedule.get_loops(block)[-2], intrin)
    schedule.tensorize(i, intrins.multiply)
    return schedule.mod


def main() -> None:
    kernels = {
        "wgmma by hand": fp8.compile(by_hand("cuda"), "cuda"),
        "the rule's register path": fp8.compile(matmul(), "cuda", cast="register"),
        "the rule's default": fp8.compile(matmul(), "cuda"),
    }
    sets, out = operand_sets(SIZE, SIZE, SIZE), torch.empty(SIZE, SIZE, device="cuda")
    x, w = ([each.to(torch.float8_e4m3fn) for each in draw(SIZE, SIZE, sets)] for _ in range(2))
    mains = {name: each.jit()["main"] for name, each in kernels.items()}
    calls = {name: lambda i, run=run: run(x[i], w[i], out) for name, run in mains.items()}
    for call in calls.values():
        out.zero_()
        call(0)
        check(out, x[0], w[0].float())
    for name, time in race(calls, sets).items():
        print(f"{name}: {time:.1f} microseconds, {2 * SIZE**3 / time / 1e6:.0f} TFLOP/s")


if __name__ == "__main__":
    main()
