"""Which TVM dtype is which format, and `register`, which adds one through TVM's custom-datatype hooks."""

import re
import threading

import tvm_ffi
from tvm import ir

from ..numerics.formats import BUILT_IN, Format, claim_name, get_format

_FIRST_CUSTOM_CODE, _LAST_CUSTOM_CODE = 129, 255
# The FFI prints a custom dtype without its width.
_SMALL_FLOAT = re.compile(r"float[468]_e\dm\d(?:b11)?(?:fnuz|fnu|fn)?|custom\[(\w+)\]")

_custom: list[Format] = []
_registering = threading.Lock()


def register(format: str | Format) -> str:
    """Makes a format a TVM datatype, and gives its name there, such as "custom[e2m5]8".

    A built-in format keeps TVM's own name for it. Registering a format again does no harm.
    """
    fmt = get_format(format)
    with _registering:
        if fmt not in _custom and len(_custom) > _LAST_CUSTOM_CODE - _FIRST_CUSTOM_CODE:
            raise ValueError(f"TVM has room for {len(_custom)} custom datatypes, and they are all taken")
        claim_name(fmt)
        if fmt.name in BUILT_IN and fmt.name != "tf32":
            return fmt.name
        if fmt not in _custom:
            _custom.append(fmt)
    return f"custom[{fmt.name}]{fmt.storage.removeprefix('uint')}"


def registered_formats() -> list[Format]:
    """In the order of their codes."""
    return list(_custom)


@tvm_ffi.register_global_func("dtype.get_custom_type_code", override=True)
def _type_code(name: str) -> int:
    names = [fmt.name for fmt in _custom]
    if name not in names:
        raise ValueError(f"custom[{name}] is not a datatype yet: pass its Format to tvm_fp8.register")
    return _FIRST_CUSTOM_CODE + names.index(name)


@tvm_ffi.register_global_func("dtype.get_custom_type_name", override=True)
def _type_name(code: int) -> str:
    return _custom[code - _FIRST_CUSTOM_CODE].name


def format_of(ty: ir.Type) -> Format | None:
    """The format of a scalar or vector type, if it is a small float or a custom datatype."""
    match = _SMALL_FLOAT.match(str(ty.dtype)) if isinstance(ty, ir.PrimType) else None
    if match is None:
        return None
    fmt = get_format(match[1] or match[0])
    if match[1] and f"uint{ty.dtype.bits}" != fmt.storage:
        raise ValueError(f"custom[{fmt.name}] has the wrong width here: write it as {register(fmt)!r}")
    return fmt


def travels_as_codes(fmt: Format) -> bool:
    """Whether compiled functions take unsigned integers for it.

    TVM's runtime packs 4 and 6 bits tightly, and cannot carry a custom dtype from one process to another.
    """
    return fmt.bits != 8 or fmt.name not in BUILT_IN
