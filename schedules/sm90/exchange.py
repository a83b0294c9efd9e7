"""Joins the sums of two blocks of a cluster, which have each multiplied one half of K for the same tile.

Each block finishes the rows of one of its two warpgroups, and gets the other block's sums for them.
"""

from tvm import ir, tirx
from tvm.backend.cuda.lang.alloc_pool import SMEMPool

from ...intrinsics import ptx
from ...intrinsics.ptx import WARPGROUP, assign, emit, register, when


class Exchange:
    def __init__(self, pool: SMEMPool, columns: int) -> None:
        """Its memory may take the place of the operands' tiles."""
        self._inbox = pool.alloc((columns // 8, WARPGROUP, 4), "float32", align=1024)

    def join(self, sums: list[ir.Expr], thread: ir.Expr, rank: ir.Expr, finishes: ir.Expr) -> None:
        """All consumers of both blocks call this. Those of one warpgroup in each have `finishes` true."""
        quads = [
            (self._inbox.ptr_to([first // 4, thread % WARPGROUP, 0]), sums[first : first + 4])
            for first in range(0, len(sums), 4)
        ]
        ptx.sync(cluster=True)  # warps that have exited count as arrived
        with when(tirx.Not(finishes)):
            for pointer, own in quads:
                emit("st.shared::cluster.v4.f32", ptx.cluster_address(pointer, 1 - rank), *own)
        ptx.sync(cluster=True)
        with when(finishes):
            for pointer, own in quads:
                emit("ld.shared.v4.f32", *(theirs := [register("float32") for _ in own]), pointer)
                for total, other in zip(own, theirs, strict=True):
                    assign(total, total + other)
