"""TVM's runtime encodes only tiled tensor maps, so the host's code calls the driver for an im2col one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm import ir, tirx
from tvm.script import tirx as T

_CALL = Path(__file__).with_suffix(".ll").read_text()
_FAILED = "the CUDA driver could not encode the tensor map of a convolution's input"


def _argument(value: Any) -> ir.Expr:
    """An int, an address, or the dtype and the items of an array, which is put on the stack."""
    if not isinstance(value, tuple):
        return T.int32(value) if isinstance(value, int) else value
    dtype, items = value
    array = T.alloc_buffer((len(items),), dtype, layout=None, annotations={"disable_lower_builtin": True})
    for index, item in enumerate(items):
        T.buffer_store(
            array, tirx.const(item, dtype) if isinstance(item, int) else item.astype(dtype), [index]
        )
    return array.data


def encode_im2col(arguments: Sequence[Any]) -> None:
    """Emits a call of cuTensorMapEncodeIm2col with these arguments."""
    call = T.call_extern("int32", "tvm_fp8_encode_im2col", *map(_argument, arguments))
    with T.attr(0, "pragma_import_llvm", ir.StringImm(_CALL)), T.Assert(call == 0, _FAILED):
        pass
