"""Loading a library again changes where its code finds its kernels, even while another thread runs it."""

import threading
from collections.abc import Callable
from pathlib import Path

import tvm
from tvm.runtime import Module

_loaded: dict[str, Module] = {}
_loading = threading.Lock()


def load_once(path: Path, load: Callable[[str], Module] = tvm.runtime.load_module) -> Module:
    """The file's name must identify its content. The library stays loaded until the process ends."""
    with _loading:
        if path.name not in _loaded:
            _loaded[path.name] = load(str(path))
        return _loaded[path.name]
