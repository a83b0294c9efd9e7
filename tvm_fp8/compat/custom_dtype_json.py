"""TVM's `save_json` writes a custom dtype without its width, which then loads as 32 bits."""

import re
from typing import Any

from tvm import ir

from ..numerics.formats import get_format


def _with_width(match: re.Match[str]) -> str:
    return f'"custom[{match[1]}]{get_format(match[1]).storage.removeprefix("uint")}"'


def save_json(node: Any) -> str:
    """For `tvm.ir.load_json`, in a process that has registered the same formats."""
    return re.sub(r'"custom\[(\w+)\]"', _with_width, ir.save_json(node))
