"""TVMScript's `prim_func` and `inline`, less their `inspect` of the whole call stack.

Once torch is loaded that takes half a second each time, and it keeps the callers' tensors alive.
"""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any
from unittest import mock

from tvm import tirx
from tvm.script.parser.core.entry import parse, scan_macro
from tvm.script.parser.core.utils import inspect_function_capture
from tvm.tirx.script.parser import entry


def script(func: Callable[[], None]) -> tirx.PrimFunc:
    return parse(func, inspect_function_capture(func), check_well_formed=False)


class _Inline(entry.TIRInline):
    def _find_parser_def(self) -> Any:
        scopes = (frame.f_globals for frame, _ in traceback.walk_stack(sys._getframe(1)))
        return next(scope[self.parser_object_name] for scope in scopes if self.parser_object_name in scope)


def inline(func: Callable[..., None]) -> Callable[..., None]:
    macro = _Inline(*scan_macro(func, inspect_function_capture(func)), func)
    return lambda *args: macro(*args)


def _stack() -> list[inspect.FrameInfo]:
    """`inspect.stack()`, which does not search every module for each frame's file."""
    frames = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        frames.append(inspect.FrameInfo(frame, file, line, function, [linecache.getline(file, line)], 0))
    return frames


def quick_stock_parser() -> AbstractContextManager:
    """For TVM's own scripts. dlight's first float16 matmul parses hundreds, which otherwise takes minutes."""
    return mock.patch.object(entry, "inspect", SimpleNamespace(**vars(inspect) | {"stack": _stack}))


# TVM's parser reads these to learn what a decorator is.
script.dispatch_token, inline.dispatch_token = "tirx", "tir.inline"  # type: ignore[attr-defined]
