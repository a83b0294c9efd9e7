"""The protocol through which selection, the kernel cache, tuning, records and `explain` see an operator."""

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tvm import ir, tirx
from tvm.target import Target

from ...lowering.targets import is_cuda
from ...numerics.formats import Format
from .tensors import Tensors, parameter
from .variant import Range, Variant, dispatch

_CPU_ROWS = ((1, 1), (2, 16), (17, 64), (65, 128), (129, 256), (257, 512))
_GPU_ROWS = (*_CPU_ROWS, (513, 1024), (1025, 2048), (2049, 4096))
_OTHER_SIZES = ((1, 16),)


class Operand(NamedTuple):
    shape: tuple[Any, ...]
    dtype: str


class Operator(abc.ABC):
    """What a kernel computes, less its free sizes. Its `str` is what `explain` shows.

    It is hashable and picklable, and its `repr` is complete, since the kernel cache goes by that.
    """

    outputs: ClassVar[tuple[str, ...]] = ("out",)
    scratch: ClassVar[tuple[str, ...]] = ()  # the outputs that a kernel uses only while it runs
    # How far two right kernels' outputs may differ, beyond one step, as a share of their mean magnitude.
    noise: ClassVar[float] = 2**-10
    # The inputs that the tuner fills with values of either sign. Others, such as scales, get powers of two.
    signed_inputs: ClassVar[tuple[str, ...]] = ("x", "w")

    @property
    def sizes(self) -> tuple[str, ...]:
        """The names of the free sizes, which may change from call to call. The first counts rows."""
        return ("M",)

    @property
    @abc.abstractmethod
    def key(self) -> str:
        """What tuning records are stored under: see `make_key`. It must never change."""

    @property
    def title(self) -> str:
        """What tuning results show. It tells apart any two operators whose keys differ."""
        return str(self)

    @abc.abstractmethod
    def operands(self, *sizes: Any) -> dict[str, Operand]:
        """The kernel's arguments, in order."""

    @property
    def formats(self) -> Mapping[str, Format]:
        """The formats of the operands that a kernel reads or writes as codes."""
        return {}

    @abc.abstractmethod
    def variants(self, target: Target) -> list[Variant]:
        """The default schedules. The last one takes any sizes."""

    def candidates(self, target: Target) -> list[Variant]:
        """What the tuner may put in their place. Each is right for any sizes within its limits."""
        return []

    def tuning_ranges(self, target: Target) -> list[Sequence[Range]]:
        """For each free size, the ranges that are tuned apart."""
        return [_GPU_ROWS if is_cuda(target) else _CPU_ROWS, *[_OTHER_SIZES] * (len(self.sizes) - 1)]

    def sample_integers(self, name: str, points: Sequence[Sequence[int]]) -> Any:
        """The integers with which the tuner fills an input, to time it at these rising sizes.

        It repeats them. The default of 1 suits an index.
        """
        return 1

    def sizes_in(self, shapes: Mapping[str, Sequence[Any]]) -> Sequence[Any]:
        """The free sizes, from the shapes of the operands. Rows may be spread over several axes."""
        return [math.prod(list(shapes[self.outputs[0]])[:-1])]

    def has_output(self, tensors: Tensors) -> ir.Expr:
        """Whether there is anything to write. If not, no kernel is launched."""
        return tirx.all(*(extent > 0 for extent in tensors.extents))

    @property
    def unit_operands(self) -> dict[str, Operand]:
        """The operands with each free size at 1, which is enough for their names, dtypes and ranks."""
        return self.operands(*[1] * len(self.sizes))

    def tensors(self, params: Mapping[str, ir.Var]) -> Tensors:
        return Tensors(
            self.sizes_in({name: each.shape for name, each in params.items()}), params, self.formats
        )

    def function(self, variants: Sequence[Variant]) -> tirx.PrimFunc:
        """A function of the operands, for any sizes."""
        operands = self.operands(*(tirx.Var("size", "int64") for _ in self.sizes))
        # TVM may simplify a formula for a shape within one branch, and then loses track of the buffer.
        for name in operands.keys() & set(self.scratch):
            shape = [
                size if isinstance(size, int) else tirx.Var("size", "int64") for size in operands[name].shape
            ]
            operands[name] = Operand(tuple(shape), operands[name].dtype)
        params = {name: parameter(shape, dtype, name) for name, (shape, dtype) in operands.items()}
        tensors = self.tensors(params)
        func = dispatch(variants, tensors, list(params.values()), self.has_output(tensors))
        return func.with_attr("global_symbol", "main")


def make_key(name: str, **fields: object) -> str:
    """A field that is None, False or empty is left out, so that a new option orphans no record."""
    kept = {field: value for field, value in fields.items() if value is not False and value not in (None, "")}
    return " ".join(
        [name, *(field if value is True else f"{field}={value}" for field, value in kept.items())]
    )
