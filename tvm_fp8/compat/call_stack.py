"""Gives TVMScript's parser a quick look at the call stack.

Its decorators and macros call `inspect.stack()`, which searches every loaded module for the file of each
frame that has none on disk, such as importlib's. TVM parses hundreds of tensor intrinsics within an import,
for dlight and for MetaSchedule, which for this reason takes minutes once torch is loaded.

They also keep the result in a local variable. That is a reference cycle, which holds every caller's tensors
until the next garbage collection.
"""

import inspect
import linecache
import sys
import traceback
from types import FrameType, SimpleNamespace

from tvm.script.parser.core import parser
from tvm.tirx.script.builder import ir as builder
from tvm.tirx.script.parser import entry


def _outer_frames(innermost: FrameType) -> list[inspect.FrameInfo]:
    frames = []
    for frame, line in traceback.walk_stack(innermost):
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        source = linecache.getline(file, line or 0, frame.f_globals)
        frames.append(inspect.FrameInfo(frame, file, line, function, [source] if source else None, 0))
    return frames


def _stack(context: int = 1) -> list[inspect.FrameInfo]:
    """The first entry lacks its frame, which TVM never reads and which would close the cycle."""
    own, *outer = _outer_frames(sys._getframe(1))
    return [inspect.FrameInfo(None, *own[1:]), *outer]  # type: ignore[arg-type]


def _getouterframes(frame: FrameType) -> list[inspect.FrameInfo]:
    """Leaves out `frame` itself, for the same reason. TVM searches the rest for the running parser."""
    return _outer_frames(frame)[1:]


# Only these modules see the change: `inspect` itself stays as it is.
builder.inspect = entry.inspect = parser.inspect = SimpleNamespace(
    **vars(inspect) | {"stack": _stack, "getouterframes": _getouterframes}
)
