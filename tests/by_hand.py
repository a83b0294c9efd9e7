"""A matmul scheduled with the tensor intrinsics, as a user would write it."""

from tvm import s_tir, te

import tvm_fp8 as fp8


def matmul(intrins, a, b, size, accumulate):
    m, n, depth = size
    inputs = [te.placeholder((rows, depth), fp8.register(fmt)) for rows, fmt in ((m, a), (n, b))]
    x, w = (
        te.compute(each.shape, lambda i, k: each[i, k].astype(dtype), name)  # noqa: B023
        for each, dtype, name in zip(inputs, (intrins.a_dtype, intrins.b_dtype), "xw", strict=True)
    )
    k = te.reduce_axis((0, depth))
    out = te.compute(
        (m, n), lambda i, j: te.sum(x[i, k].astype(accumulate) * w[j, k].astype(accumulate), k), "out"
    )
    return te.create_prim_func([*inputs, out])


def tensorized(cast, a, b, target, size=(128, 192, 256), accumulate="float32", **options):
    intrins = fp8.tensor_intrins(cast, a, b, accumulate=accumulate, target=target, **options)
    scope = options.get("scope", "shared.dyn")
    schedule = s_tir.Schedule(matmul(intrins, a, b, size, accumulate))
    product = schedule.get_sblock("out")
    (bi, wi, ti, i), (bj, wj, tj, j), (ko, ki, k) = (
        schedule.split(loop, factors)
        for loop, factors in zip(
            schedule.get_loops(product), ([None, 2, 2, 16], [None, 2, 2, 16], [None, 2, 32]), strict=True
        )
    )
    schedule.reorder(bi, bj, wi, wj, ko, ki, ti, tj, i, j, k)
    warp = schedule.fuse(wi, wj)
    for loop, axis in ((bi, "blockIdx.y"), (bj, "blockIdx.x"), (warp, "threadIdx.y")):
        schedule.bind(loop, axis)

    def tiles(block, buffer, columns, layout):
        rows, across = schedule.get_loops(block)[-2:]
        (down, row), (right, column) = (
            schedule.split(rows, [None, 16]),
            schedule.split(across, [None, columns]),
        )
        schedule.reorder(down, right, row, column)
        schedule.unroll(down), schedule.unroll(right)
        schedule.transform_layout(block, (buffer, 0), layout)
        return row

    pending = []
    for index, (load, stage) in enumerate(
        [(intrins.load_a, intrins.stage_a), (intrins.load_b, intrins.stage_b)]
    ):
        fragment = copy = schedule.get_sblock("xw"[index])
        if cast == "shared":
            schedule.set_scope(copy, 0, scope)
            fragment = schedule.cache_read(product, index, "local")
        else:
            schedule.set_scope(fragment, 0, "local")
            copy = None if cast == "direct" else schedule.cache_read(fragment, 0, scope)
        schedule.compute_at(fragment, ki)
        if copy is not None:
            schedule.compute_at(copy, ko)
            rows, columns = schedule.get_loops(copy)[-2:]
            vectors, vector = schedule.split(columns, [None, 8])
            if stage:
                copy = schedule.blockize(vector)
                pending.append((copy, stage))
            else:
                schedule.vectorize(vector)
            schedule.storage_align(copy, 0, axis=-2, factor=32, offset=8 if cast == "shared" else 16)
            _, y, lane = schedule.split(schedule.fuse(rows, vectors), [None, 4, 32])
            schedule.bind(y, "threadIdx.y"), schedule.bind(lane, "threadIdx.x")
        pending.append((tiles(fragment, "write", 32, intrins.operand_layout), load))

    store = schedule.cache_write(product, 0, "local")
    schedule.reverse_compute_at(store, warp)
    pending.append((tiles(store, "read", 16, intrins.accumulator_layout), intrins.store))
    *_, down, right, fill, _ = schedule.get_loops(schedule.decompose_reduction(product, ko))
    for loop in (down, right, ki, ti, tj):
        schedule.unroll(loop)
    for loop, name in (*pending, (fill, intrins.fill), (i, intrins.multiply)):
        schedule.tensorize(loop, name)
    return schedule.mod


def on_wgmma(cast, a, b, target, size=(256, 384, 512), stages=1, groups=2):
    intrins = fp8.tensor_intrins(cast, a, b, target=target, instruction="wgmma")
    rows, columns, step = intrins.shape
    schedule = s_tir.Schedule(matmul(intrins, a, b, size, "float32"))
    product, factors = schedule.get_sblock("out"), ([None, groups, rows], [None, columns], [None, step])
    (bi, group, i), (bj, j), (ko, k) = map(schedule.split, schedule.get_loops(product), factors)
    schedule.reorder(bi, bj, group, ko, i, j, k)
    for loop, axis in ((bi, "blockIdx.y"), (bj, "blockIdx.x"), (group, "threadIdx.y")):
        schedule.bind(loop, axis)

    pending = []
    for name, load, stage in (("x", intrins.load_a, intrins.stage_a), ("w", None, intrins.stage_b)):
        copy = schedule.get_sblock(name)
        schedule.set_scope(copy, 0, "local" if load else "shared.dyn")
        schedule.compute_at(copy, ko)
        schedule.transform_layout(
            copy, ("write", 0), intrins.operand_layout if load else intrins.shared_layout
        )
        if load:
            pending.append((schedule.get_loops(copy)[-2], load))
            if cast == "direct":
                continue
            schedule.compute_at(copy := schedule.cache_read(copy, 0, "shared.dyn"), ko)
        row, across = schedule.get_loops(copy)[-2:]
        across, vector = schedule.split(across, [None, step // 8])
        if stage:
            pending.append((copy := schedule.blockize(vector), stage))
        else:
            schedule.vectorize(vector)
        if not load:  # padding between the core matrices avoids bank conflicts
            schedule.storage_align(copy, 0, axis=-3, factor=step, offset=step // 8)
        _, y, thread = schedule.split(schedule.fuse(row, across), [None, groups, 128])
        schedule.bind(y, "threadIdx.y"), schedule.bind(thread, "threadIdx.x")

    schedule.reverse_compute_at(store := schedule.cache_write(product, 0, "local"), group)
    schedule.transform_layout(store, ("read", 0), intrins.accumulator_layout)
    for block, name in ((store, intrins.store), (schedule.decompose_reduction(product, ko), intrins.fill)):
        pending.append((schedule.get_loops(block)[-2], name))
    for loop, name in (*pending, (i, intrins.multiply)):
        schedule.tensorize(loop, name)
    if stages > 1:
        schedule.annotate(ko, "software_pipeline_stage", [0, 0, stages - 1])
        schedule.annotate(ko, "software_pipeline_order", [0, 1, 2])
        schedule.annotate(ko, "software_pipeline_async_stages", [0])
    return schedule.mod
