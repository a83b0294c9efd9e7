"""What a model accepts and what it gives."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .guards import Guard, holds, sizes_in, spelled

Shape = tuple[int, ...]
_ERRORS = {error.__name__: error for error in (IndexError, ZeroDivisionError, ValueError)}
# Tokenizers and processors give these for their caller's use.
_BOOKKEEPING = (
    *("offset_mapping", "special_tokens_mask", "overflow_to_sample_mapping", "overflowing_tokens"),
    *("num_truncated_tokens", "length", "num_frames"),
)


@dataclass(frozen=True)
class Input:
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string names a size that is free
    rows: int | None = None  # of the embedding table that this input indexes
    default: int | None = None  # what it is filled with when left out

    def check_layout(self, dtype: np.dtype, shape: Shape) -> None:
        is_float = "float" in self.dtype
        if is_float != ("float" in dtype.name) or (not is_float and dtype.kind not in "biu"):
            kind = "floating-point numbers" if is_float else "integers"
            raise TypeError(f"{self.name} must hold {kind}, not {dtype}")
        fixed = (isinstance(size, str) or size == got for size, got in zip(self.shape, shape, strict=False))
        if len(shape) != len(self.shape) or not all(fixed):
            raise ValueError(
                f"{self.name} must have the shape ({', '.join(map(str, self.shape))}), not {shape}"
            )

    def converted(self, array: np.ndarray) -> np.ndarray:
        """Checks the values of an array whose layout is right."""
        is_float = "float" in self.dtype
        if self.rows is not None and array.size and not 0 <= array.min() <= array.max() < self.rows:
            bad = array.min() if array.min() < 0 else array.max()
            raise ValueError(f"{self.name} holds {bad}, but the model knows only 0 to {self.rows - 1}")
        converted = array.astype(self.dtype, order="C", copy=False)
        if not is_float and converted.dtype != array.dtype and (changed := array[converted != array]).size:
            raise ValueError(f"{self.name} holds {changed[0]}, which its dtype, {self.dtype}, cannot")
        return converted

    def integer_range(self) -> tuple[int, int]:
        """The least and the greatest int64 that `converted` accepts."""
        least, most = (0, 1) if self.dtype == "bool" else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        return (least, min(most, 2**63 - 1)) if self.rows is None else (0, min(most, self.rows - 1))


@dataclass(frozen=True)
class Check:
    """The error of a condition that the graph itself tests."""

    error: str
    message: str

    def __post_init__(self) -> None:
        if self.error not in _ERRORS:
            raise TypeError(f"a check raises one of {', '.join(_ERRORS)}, not {self.error!r}")

    def exception(self) -> Exception:
        return _ERRORS[self.error](self.message)


@dataclass(frozen=True)
class Signature:
    """The graph returns a tuple: the outputs, then the verdict of the checks if there are any.

    With one output and no checks, it may return that tensor alone.
    """

    inputs: tuple[Input, ...]
    bounds: Mapping[str, tuple[int, int | None]]  # of each free size, inclusive
    outputs: tuple[str, ...] = ("output",)  # the main one is first
    guards: tuple[Guard, ...] = ()
    checks: tuple[Check, ...] = ()
    ignored: tuple[str, ...] = ()  # inputs that the original accepts and does not read

    def by_name(self, args: tuple, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of a call, in order, without those that are ignored."""
        names = [spec.name for spec in self.inputs]
        if len(args) == 1 and isinstance(batch := next(iter(args)), Mapping):
            args, kwargs = (), {**batch, **kwargs}
        allowed = {*names[len(args) :], *({*self.ignored, *_BOOKKEEPING} - set(names))}
        if len(args) > len(names) or not set(kwargs) <= allowed:
            raise TypeError(
                f"the model takes {', '.join(names)}, each once; it got {len(args)} and {list(kwargs)}"
            )
        given = dict(zip(names, args, strict=False)) | dict(kwargs)
        return {name: given[name] for name in names if given.get(name) is not None}

    def checked_inputs(self, given: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Every input in its own dtype, with the defaults filled in."""
        shapes = self.checked_shapes({name: (array.dtype, array.shape) for name, array in given.items()})
        return [
            spec.converted(given[spec.name])
            if spec.name in given
            else np.full(shape, spec.default, spec.dtype)
            for spec, shape in zip(self.inputs, shapes, strict=True)
        ]

    def checked_shapes(self, given: Mapping[str, tuple[np.dtype, Shape]]) -> list[Shape]:
        """The shape of every input, given or not. Compiled code trusts sizes, so they are checked here."""
        shapes: list[Shape] = []
        sizes: dict[str, int] = {}
        for spec in self.inputs:
            if spec.name in given:
                dtype, shape = given[spec.name]
                spec.check_layout(dtype, shape)
            elif spec.default is None:
                raise TypeError(f"the input {spec.name} is missing")
            else:
                shape = tuple(sizes.get(size, 1) if isinstance(size, str) else size for size in spec.shape)
            shapes.append(shape)
            for size, got in zip(spec.shape, shape, strict=True):
                if isinstance(size, str):
                    self._check_size(spec.name, size, got, sizes.setdefault(size, got))
        for guard in self.guards:
            if not holds(guard, sizes):
                found = " and ".join(f"a {size} of {sizes[size]}" for size in sorted(sizes_in(guard)))
                raise ValueError(f"the inputs have {found}, but the model holds only where {spelled(guard)}")
        return shapes

    def _check_size(self, name: str, size: str, got: int, earlier: int) -> None:
        least, most = self.bounds[size]
        if got != earlier:
            raise ValueError(f"{name} has a {size} of {got}, but an earlier input has {earlier}")
        if got < least or (most is not None and got > most):
            limit = f"at least {least}" if got < least else f"at most {most}"
            raise ValueError(f"{name} has a {size} of {got}, but the model takes {limit}")

    def named_outputs(self, returned: Any) -> dict[str, Any]:
        """Takes what "main" returned, and raises the error of a check that failed."""
        results = results_of(returned)
        if self.checks:
            self.enforce(int(results.pop().numpy()))
        return dict(zip(self.outputs, results, strict=True))

    def enforce(self, verdict: int) -> None:
        """A verdict is the number of the check that failed, counted from one, or else zero."""
        if verdict:
            raise self.checks[verdict - 1].exception()


def results_of(returned: Any) -> list[Any]:
    return [returned] if hasattr(returned, "shape") else list(returned)
