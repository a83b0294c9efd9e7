"""The schema of one line in a database of tuning records."""

from typing import Annotated, Any, Literal

import pydantic

_Seconds = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False, strict=True)]
_Step = tuple[str, list[Any], list[Any], list[Any]]  # an instruction, its inputs, attributes and outputs
_Trace = tuple[list[_Step], list[Any]]
_Ranges = Annotated[str, pydantic.Field(pattern=r"^[1-9]\d*-[1-9]\d*( [1-9]\d*-[1-9]\d*)*$")]


class _Notes(pydantic.BaseModel):
    architecture: str
    kernel: str
    config: str
    error: str = ""


class _Notes1(_Notes):
    version: Literal["1"]
    rows: _Ranges


class _Notes2(_Notes):
    version: Literal["2"]
    ranges: _Ranges


# The number of the workload, and then the trace, the times, the target and the arguments.
RECORD: pydantic.TypeAdapter = pydantic.TypeAdapter(
    tuple[int, tuple[_Trace, Annotated[list[_Seconds], pydantic.Field(min_length=1)], Any, Any]]
)
NOTES: pydantic.TypeAdapter = pydantic.TypeAdapter(_Notes1 | _Notes2)
