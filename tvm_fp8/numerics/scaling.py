"""Scales: `value = data * scale`, with one scale for each block of a matrix.

A tensor of any rank counts as the matrix whose rows run along its last axis.
"""

import dataclasses
import functools
import json
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from .formats import BUILT_IN, E4M3, E8M0, NATIVE, Format, is_built_in

Scaling = Literal["tensor", "row", "mx", "mx-up", "nvfp4"] | tuple[int, int]

# The least normal float32. It keeps the scale of a zero block finite and safe to divide by.
MIN_SCALE = 2.0**-126

ScaleRounding = Literal["nearest", "exponent", "up", "up to a power of two", "exponent of two bits"]


@dataclass(frozen=True)
class BlockFormat:
    """Which elements share a scale, and how that scale is found and stored.

    `scale_rounding` says how the block's largest magnitude becomes a scale, where `max` is the elements':

    - "nearest": largest / max, rounded to the nearest scale.
    - "up": largest / max, rounded up, so that no element saturates.
    - "up to a power of two": the same, for a scale that is stored as float32.
    - "exponent": 2 ^ (floor(log2(largest)) - floor(log2(max))), as in the OCP Microscaling specification.
    - "exponent of two bits": the same, after rounding largest to two significant bits, with a tie going up.
    """

    shape: tuple[int | None, int | None]  # rows and columns, with None for all of them
    scale_format: Format | None = None  # None is float32
    scale_rounding: ScaleRounding = "nearest"
    # A second scale, in float32, for the whole tensor, which brings the others into their format's range.
    has_tensor_scale: bool = False
    is_joined: bool = False  # several tensors were joined, and each row keeps its own tensor's scale


BLOCK_FORMATS = {
    "tensor": BlockFormat((None, None)),
    "row": BlockFormat((1, None)),
    "mx": BlockFormat((1, 32), E8M0, "exponent"),
    "mx-up": BlockFormat((1, 32), E8M0, "up"),
    "mx-compressed": BlockFormat((1, 32), E8M0, "exponent of two bits"),  # as compressed-tensors has it
    "ue8m0": BlockFormat((1, 128), None, "up to a power of two"),  # as DeepGEMM has it
    "nvfp4": BlockFormat((1, 16), E4M3, has_tensor_scale=True),
    "nvfp4-joined": BlockFormat((1, 16), E4M3, has_tensor_scale=True, is_joined=True),
}
_PUBLIC = ("tensor", "row", "mx", "mx-up", "nvfp4")  # the only names that a user may pass
_JOINED: dict[Any, str] = {"tensor": "row", "nvfp4": "nvfp4-joined"}
_MAX_BLOCK = 2**15


def check_scaling(scaling: Any) -> Scaling:
    is_pair = isinstance(scaling, tuple | list) and len(scaling) == 2
    if is_pair and all(
        isinstance(size, numbers.Integral) and 0 < int(size) <= _MAX_BLOCK for size in scaling
    ):
        return int(scaling[0]), int(scaling[1])
    if not isinstance(scaling, str) or scaling not in _PUBLIC:
        raise ValueError(
            f"scaling must be {', '.join(map(repr, _PUBLIC))} or a block such as (1, 128), of up to "
            f"{_MAX_BLOCK} each way, not {scaling!r}"
        )
    return scaling  # type: ignore[return-value]


def stored_scaling(scaling: Any) -> Scaling:
    is_named = isinstance(scaling, str) and scaling in BLOCK_FORMATS
    return scaling if is_named else check_scaling(scaling)


def scaling_name(scaling: Scaling) -> str:
    return scaling if isinstance(scaling, str) else "{}x{}".format(*scaling)


def as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of a tensor of this shape."""
    return math.prod(shape[:-1]), shape[-1]


@dataclass(frozen=True)
class Encoding:
    """How a quantized tensor holds its values. Sizes and positions may be symbolic."""

    format: Format
    scaling: Scaling
    packed: bool = False  # two codes in each byte, with the even column in the low four bits

    def __post_init__(self) -> None:
        if self.packed and self.format.bits != 4:
            raise ValueError(f"only 4-bit codes can be packed, and {self.format.name} has {self.format.bits}")
        if self.packed and (self.block[1] or 0) % 2:
            raise ValueError(f"packed codes need blocks of an even width, not {self.block[1]}")

    @functools.cached_property
    def key(self) -> str:
        """A quick key for eager calls: a string keeps its hash, but a dataclass computes it each time."""
        return repr(self)

    @property
    def block_format(self) -> BlockFormat:
        return BLOCK_FORMATS[self.scaling] if isinstance(self.scaling, str) else BlockFormat(self.scaling)

    @property
    def block(self) -> tuple[int | None, int | None]:
        return self.block_format.shape

    @property
    def scale_format(self) -> Format | None:
        """The format whose codes the scales are, or None if they are float32."""
        return self.block_format.scale_format

    @property
    def scale_rounding(self) -> ScaleRounding:
        return self.block_format.scale_rounding

    @property
    def has_tensor_scale(self) -> bool:
        return self.block_format.has_tensor_scale

    @property
    def parts(self) -> tuple[str, ...]:
        """What the names of a quantized operand's tensors end in: its data, and then its scales."""
        return ("", "_scale", "_tensor_scale")[: 2 + self.has_tensor_scale]

    def data_shape(self, *shape: Any) -> tuple[Any, ...]:
        """The shape in which a tensor's codes are stored."""
        if self.packed and shape[-1] % 2:
            raise ValueError(f"packed codes need an even number of columns, not {shape[-1]}")
        return (*shape[:-1], shape[-1] // 2) if self.packed else shape

    def value_shape(self, *stored: Any) -> tuple[Any, ...]:
        """The shape of a tensor whose codes are stored in this shape."""
        return (*stored[:-1], stored[-1] * 2) if self.packed else stored

    def tensor_scale_shape(self, rows: Any) -> tuple[Any, int]:
        return rows if self.block_format.is_joined else 1, 1

    @property
    def joined(self) -> "Encoding":
        """The encoding of several such matrices, one below another, where each keeps its own scales."""
        return dataclasses.replace(self, scaling=stored_scaling(_JOINED.get(self.scaling, self.scaling)))

    def grid(self, rows: Any, columns: Any) -> tuple[Any, Any]:
        """The shape of the scales. Blocks at the edges may be ragged."""
        down, across = (
            1 if side is None else size if side == 1 else (size + (side - 1)) // side
            for size, side in zip((rows, columns), self.block, strict=True)
        )
        return down, across

    def block_of(self, row: Any, column: Any) -> tuple[Any, Any]:
        down, across = (
            0 if side is None else at // side for at, side in zip((row, column), self.block, strict=True)
        )
        return down, across

    @property
    def data_dtype(self) -> str:
        """The dtype in which kernels take the data.

        Not every library names every format, so most go as codes.
        """
        return self.format.name if self.format in NATIVE else self.format.storage

    @property
    def scale_dtype(self) -> str:
        """The dtype in which kernels take the scales. A scale that has a format goes as its codes."""
        return self.scale_format.storage if self.scale_format else "float32"

    @property
    def multiplies_unscaled(self) -> bool:
        """Whether sums of products of the data are sure to stay within float32's range."""
        return self.format.max < 2**16 and self.format.min_subnormal > 2**-32

    @property
    def scales_the_sum(self) -> bool:
        """Whether one scale spans K, and may wait until the products are summed."""
        return self.block[1] is None and self.multiplies_unscaled

    def to_json(self) -> str:
        """Describes a custom format in full, so that a saved model needs no format to be registered."""
        fmt = self.format.name if is_built_in(self.format) else dataclasses.asdict(self.format)
        return json.dumps(
            {"format": fmt, "scaling": self.scaling} | ({"packed": True} if self.packed else {})
        )

    @staticmethod
    def from_json(text: str) -> "Encoding":
        fields = json.loads(text)
        fmt = BUILT_IN[fields["format"]] if isinstance(fields["format"], str) else Format(**fields["format"])
        return Encoding(fmt, stored_scaling(fields["scaling"]), fields.get("packed", False))

    def __str__(self) -> str:
        name = (
            "e4m3" if self.format == NATIVE[0] else "e5m2" if self.format == NATIVE[1] else self.format.name
        )
        return f"{'packed ' * self.packed}{name} by {scaling_name(self.scaling)}"
