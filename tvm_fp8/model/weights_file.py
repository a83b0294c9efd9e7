"""A safetensors file, written and read in pieces. The library would hold all of it in the host's memory."""

import functools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from rich.filesize import decimal
from tvm.runtime import Device, Tensor

from ..compat.current_gpu import restoring_current_gpu
from ..relax.weights import Weight
from ..runtime import memory

_PIECE = 8 << 20  # bytes
_MOST_HEADER_BYTES = 100_000_000  # as in the safetensors library
_DTYPES = {
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BF16": "bfloat16", "F16": "float16",
    "F32": "float32", "F64": "float64", "BOOL": "bool", "U8": "uint8", "I8": "int8", "I16": "int16",
    "I32": "int32", "I64": "int64", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def pieces(weights: Mapping[str, Tensor]) -> Iterator[bytes]:
    """The file's content. Wide dtypes come first, which aligns every tensor."""
    sizes = {name: np.dtype(str(each.dtype)).itemsize for name, each in weights.items()}
    header, end = {}, 0
    for name in sorted(weights, key=lambda name: (-sizes[name], name)):
        shape, dtype = list(weights[name].shape), _NAMES[str(weights[name].dtype)]
        start, end = end, end + sizes[name] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in header:
        tensor, size = weights[name], sizes[name] * math.prod(weights[name].shape)
        for start in range(0, size, _PIECE):
            with restoring_current_gpu(tensor.device):
                piece = tensor._create_view([min(_PIECE, size - start)], "uint8", start).numpy()
            yield piece.tobytes()


def _header(file: BinaryIO) -> tuple[dict[str, Any], int]:
    """The tensors' entries, and the header's own length in bytes."""
    length = int.from_bytes(file.read(8), "little")
    try:
        return dict(json.loads(file.read(min(length, _MOST_HEADER_BYTES)))), length
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{file.name} is cut short or changed: its header is not JSON") from error


def check_size(path: Path, device: Device) -> None:
    with path.open("rb") as file:
        header, length = _header(file)
    try:
        size = max(
            (each["data_offsets"][1] for name, each in header.items() if name != "__metadata__"), default=0
        )
    except (LookupError, TypeError) as error:
        raise ValueError(f"{path} is cut short or changed: its header lacks a tensor's place") from error
    if (found := path.stat().st_size) != 8 + length + size:
        raise ValueError(f"{path} is cut short or changed: it has {found} bytes, not {8 + length + size}")
    if size > (total := memory.total_bytes(device)):
        raise MemoryError(f"{path} has {decimal(size)}, and {memory.name_of(device)} has {decimal(total)}")


def read(file: BinaryIO, names: Sequence[str], device: Device) -> dict[str, Tensor]:
    """Raises KeyError or TypeError if the file is not as it should be."""
    size, (header, length) = os.fstat(file.fileno()).st_size, _header(file)

    def piece(start: int, end: int, _: Device) -> np.ndarray:
        return np.frombuffer(os.pread(file.fileno(), min(_PIECE, end - start), 8 + length + start), np.uint8)

    tensors = {}
    for name in names:
        (start, end), shape = header[name]["data_offsets"], tuple(header[name]["shape"])
        if not 0 <= start <= end <= size - 8 - length:
            raise TypeError(f"{name} lies outside {file.name}")
        parts = [functools.partial(piece, each, end) for each in range(start, end, _PIECE)]
        weight = Weight(shape, _DTYPES[header[name]["dtype"]], parts)
        if weight.nbytes != end - start or min(shape, default=0) < 0:
            raise TypeError(f"{name} in {file.name} does not have the bytes for its shape")
        tensors[name] = weight.load(device)
    return tensors
