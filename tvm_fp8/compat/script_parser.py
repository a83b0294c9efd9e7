"""TVMScript for a part of a kernel. By default TVM's `prim_func` refuses one, as it has free variables."""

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
