"""The table of the ONNX operators that are imported.

A converter's signature says what it understands. Its positional parameters are the node's inputs, and its
keyword parameters the attributes, whose annotations (`Literal` or `bool`) may limit their values. It may
also ask for `opset`, the version of the operator, and for `outputs`, how many the node has.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, get_args, get_origin

from .builder import unsupported

# An operator that a later opset has changed is refused, until its converter is tested against that.
NEWEST_OPSET = 29

_Converter = TypeVar("_Converter", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class Entry:
    since: int  # the first version that is understood
    convert: Callable[..., Any] | None = None  # without one, ONNX's own function body stands in
    widens: bool = False  # 16-bit floats are computed in float32, and rounded once
    limits: str = ""  # for the manual

    def in_float32(self, compute: Callable[[list], list], inputs: Sequence[Any]) -> list:
        if not self.widens or (narrow := inputs[0].dtype) not in ("float16", "bfloat16"):
            return compute(list(inputs))
        results = compute([each and each.widened() for each in inputs])
        return [each.astype(narrow) if each and each.is_float else each for each in results]

    def __call__(
        self, inputs: Sequence[Any], attributes: Mapping[str, Any], opset: int, outputs: int
    ) -> list:
        assert self.convert is not None
        signature = inspect.signature(self.convert)
        for name, value in attributes.items():
            _check_attribute(signature.parameters.get(name), name, value)
        asked = {"opset": opset, "outputs": outputs}
        keywords = {
            **attributes,
            **{name: asked[name] for name in asked.keys() & signature.parameters.keys()},
        }
        try:
            signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise unsupported(f"its converter does not take these inputs: {error}") from None
        result = self.convert(*inputs, **keywords)
        return list(result) if isinstance(result, tuple) else [result]


def _check_attribute(parameter: inspect.Parameter | None, name: str, value: Any) -> None:
    if parameter is None or parameter.kind != parameter.KEYWORD_ONLY or name in ("opset", "outputs"):
        raise unsupported(f"the attribute {name} is not supported")
    kind = parameter.annotation
    allowed = (0, 1) if kind is bool else get_args(kind) if get_origin(kind) is Literal else None
    if allowed is not None and value not in allowed:
        raise unsupported(f"{name}={value!r} is not supported, only {' or '.join(map(repr, allowed))}")


TABLE: dict[str, Entry] = {}


def converter(
    name: str, since: int = 1, *, widens: bool = False, limits: str = ""
) -> Callable[[_Converter], _Converter]:
    def register(convert: _Converter) -> _Converter:
        TABLE[name] = Entry(since, convert, widens, limits)
        return convert

    return register


def function_bodies(*names: str, since: int = 1) -> None:
    TABLE.update(dict.fromkeys(names, Entry(since, widens=True)))
