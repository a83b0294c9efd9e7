"""Names the extra that a missing package comes with."""

import importlib.util


def require_extra(purpose: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise ImportError(
            f"{purpose} needs {missing[0]}: install the extra with pip install 'tvm-fp8[{extra}]'"
        )
