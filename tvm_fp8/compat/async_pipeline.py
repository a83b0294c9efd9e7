"""In a software pipeline of one asynchronous stage, TVM waits for the copies before it commits them.

The wait then covers nothing, and the loop reads shared memory that has not been filled yet.
"""

from tvm import tirx, transform

from ..support.search import find


def check_async_pipelines(func: tirx.PrimFunc) -> None:
    if not transform.PassContext.current().config.get("tirx.use_async_copy", False):
        return
    for loop in find(func.body, tirx.For):
        stages, asynchronous = (
            set(map(int, loop.annotations.get(f"software_pipeline_{name}", ())))
            for name in ("stage", "async_stages")
        )
        if len(stages) == 1 and stages <= asynchronous:
            raise ValueError(
                f"the software pipeline of the loop {loop.loop_var.name} has a single, asynchronous stage, "
                "in which TVM would read the copies before they arrive. Give it at least two stages"
            )
