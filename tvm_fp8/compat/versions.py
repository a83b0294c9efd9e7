"""Refuses TVM installations that are known to crash, before anything imports them."""

from importlib.metadata import PackageNotFoundError, version

_SUPPORTED = {"apache-tvm": "0.27.", "apache-tvm-ffi": "0.1.14."}
_FIX = "pip install 'apache-tvm>=0.27.0.post1,<0.28' 'apache-tvm-ffi>=0.1.14.post0,<0.1.15'"


def check_versions() -> None:
    for package, series in _SUPPORTED.items():
        try:
            found = version(package)
        except PackageNotFoundError:
            raise ImportError(f"tvm_fp8 needs {package}, which is not installed. Run: {_FIX}") from None
        if not found.startswith(series):
            raise ImportError(
                f"tvm_fp8 needs {package} {series}x, not {found}: other pairs of TVM and its FFI "
                f"crash in serialization and scheduling. Run: {_FIX}"
            )


check_versions()
