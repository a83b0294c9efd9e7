"""Every patch to TVM and every workaround for it. Each has a test that fails once TVM no longer needs it.

Only the modules imported here change TVM itself, once for the process. The others are functions to call.
"""

from . import versions  # noqa: F401  (must run before TVM is imported)

# isort: split
from . import call_stack, cuda_compiler  # noqa: F401
