"""TVMScript's `prim_func`, less its hold on the call stack.

TVM's own leaves its callers' frames in a reference cycle, which keeps their tensors alive.
"""

from collections.abc import Callable

from tvm import tirx
from tvm.script.parser.core.entry import parse
from tvm.script.parser.core.utils import inspect_function_capture
from tvm.tirx.script.parser import entry

inline = entry.inline


def script(func: Callable[[], None]) -> tirx.PrimFunc:
    return parse(func, inspect_function_capture(func), check_well_formed=False)


# TVM's parser reads this to learn what a decorator is.
script.dispatch_token = "tirx"  # type: ignore[attr-defined]
