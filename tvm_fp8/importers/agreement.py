"""Whether two runs of a model agree, and inputs of other sizes to try them on."""

from collections.abc import Mapping

import numpy as np

from .signature import Signature

# Sums in another order move a deep float32 network's output by about 1e-5 of its usual size.
TOLERANCE = 1e-3
_NOISE = 1e-6


def difference(got: np.ndarray, expected: np.ndarray, tolerance: float = TOLERANCE) -> str:
    """Says how they differ, or is empty."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    if "float" in got.dtype.name:
        got, expected = got.astype(np.float64), expected.astype(np.float64)
        # The median, since a mask's huge numbers would hide every other error.
        sizes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
        usual = float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0
        with np.errstate(invalid="ignore"):
            is_wrong = ~np.isclose(got, expected, tolerance, tolerance * usual + _NOISE, equal_nan=True)
    else:
        is_wrong = got != expected
    if not is_wrong.any():
        return ""
    first = tuple(map(int, np.argwhere(is_wrong)[0]))
    return (
        f"differs in {is_wrong.sum()} of {got.size} values: "
        f"at {list(first)} it is {got[first]:.7g}, not {expected[first]:.7g}"
    )


def sizes_of(signature: Signature, inputs: Mapping[str, np.ndarray]) -> dict[str, int]:
    return {
        size: got
        for spec in signature.inputs
        for size, got in zip(spec.shape, inputs[spec.name].shape, strict=True)
        if isinstance(size, str)
    }


def resized(
    signature: Signature, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]
) -> dict[str, np.ndarray]:
    """Cuts or repeats the inputs, so that token ids and masks stay valid.

    Floats that are all alike get noise, since zeros would make most graphs agree.
    """
    random, arrays = np.random.default_rng(0), {}
    for spec in signature.inputs:
        array = inputs[spec.name]
        for axis, size in enumerate(spec.shape):
            if isinstance(size, str):
                array = array.take(range(sizes[size]), axis, mode="wrap")
        if "float" in spec.dtype and array.size:
            is_uniform = array.min() == array.max()
            array = (array + random.uniform(0.1, 1, array.shape) * is_uniform).astype(spec.dtype)
        arrays[spec.name] = np.asarray(array)
    return arrays
