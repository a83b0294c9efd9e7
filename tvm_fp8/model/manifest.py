"""The schema of a saved model's manifest, in every version. A field with a default came after version 1."""

from pathlib import Path
from typing import Any

import pydantic

from ..importers.signature import Check, Input
from ..quantization.report import Layer


class Part(pydantic.BaseModel):
    file: str
    sha256: str


class DecoderFields(pydantic.BaseModel):
    end_tokens: tuple[pydantic.StrictInt, ...]
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}
    rotary_switch: pydantic.StrictInt | None = None


class Manifest(pydantic.BaseModel):
    version: int
    graph: Part
    weights: Part
    inputs: tuple[Input, ...]
    bounds: dict[str, tuple[int, int | None]]
    report: tuple[Layer, ...]
    quality: dict[str, float] = {}
    arch: str | None = None
    attention: dict[str, str] = {}
    dtype: str | None = None
    dtype_reason: str = ""
    other_weights: dict[str, pydantic.StrictInt] = {}
    decoder: DecoderFields | None = None


class Manifest3(Manifest):
    """Without one of these, a model would silently skip a check."""

    outputs: tuple[str, ...]
    guards: list[Any]
    checks: tuple[Check, ...]
    ignored: tuple[str, ...]


def validated(fields: dict[str, Any], path: Path) -> Manifest:
    schema = Manifest if fields["version"] < 3 else Manifest3
    known = {name: fields[name] for name in schema.model_fields if name in fields}
    try:
        # Within a field, a misspelt key would otherwise lose its value to a default.
        return schema.model_validate(known, extra="forbid")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
