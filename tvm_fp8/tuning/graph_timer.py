"""A library that times launches as a CUDA graph, which a stock RPC server can load.

Launched one by one, a small kernel takes the host longer than the GPU, and overlaps the one before it
otherwise than in a graph. TVM has no timer that replays one.
"""

from pathlib import Path
from typing import Any

from tvm.runtime import Module
from tvm.support import cc
from tvm_ffi import libinfo

# The driver is looked up at run time, since the machine that builds this may have none.
_SOURCE = """
#include <dlfcn.h>
#include <tvm/ffi/extra/c_env_api.h>

static const char* failed;
static void *stream, *stream_before;

template <typename... Arguments>
static void driver(const char* name, Arguments... arguments) {
  static void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  auto function = reinterpret_cast<int (*)(Arguments...)>(library ? dlsym(library, name) : nullptr);
  if (!failed && (!function || function(arguments...))) failed = name;
}

static int status() {
  const char* parts[] = {"the CUDA driver failed in ", failed};
  if (failed) TVMFFIErrorSetRaisedFromCStrParts("RuntimeError", parts, 2);
  return failed ? -1 : 0;
}

extern "C" int __tvm_ffi_begin_capture(void*, TVMFFIAny*, int32_t, TVMFFIAny*) {
  const unsigned non_blocking = 1, relaxed = 2;
  driver("cuCtxSynchronize");
  driver("cuStreamCreate", &stream, non_blocking);
  driver("cuStreamBeginCapture_v2", stream, relaxed);
  return failed ? status() : TVMFFIEnvSetStream(kDLCUDA, 0, stream, &stream_before);
}

// Gives the seconds of the second of two replays.
extern "C" int __tvm_ffi_time_capture(void*, TVMFFIAny*, int32_t, TVMFFIAny* result) {
  void *graph = nullptr, *ready = nullptr, *start = nullptr, *end = nullptr;
  float milliseconds = 0;
  TVMFFIEnvSetStream(kDLCUDA, 0, stream_before, nullptr);
  driver("cuStreamEndCapture", stream, &graph);
  driver("cuGraphInstantiateWithFlags", &ready, graph, 0ULL);
  driver("cuEventCreate", &start, 0U);
  driver("cuEventCreate", &end, 0U);
  driver("cuGraphLaunch", ready, stream);
  driver("cuEventRecord", start, stream);
  driver("cuGraphLaunch", ready, stream);
  driver("cuEventRecord", end, stream);
  driver("cuEventSynchronize", end);
  driver("cuEventElapsedTime_v2", &milliseconds, start, end);
  driver("cuEventDestroy_v2", start);
  driver("cuEventDestroy_v2", end);
  driver("cuGraphExecDestroy", ready);
  driver("cuGraphDestroy", graph);
  driver("cuStreamDestroy_v2", stream);
  result->type_index = kTVMFFIFloat;
  result->v_float64 = milliseconds / 1e3;
  return status();
}
"""


def build_graph_timer(folder: Path) -> str:
    source, library = folder / "graph_timer.cc", str(folder / "graph_timer.so")
    source.write_text(_SOURCE)
    includes = [f"-I{path}" for path in libinfo.include_paths()]
    cc.create_shared(library, [str(source)], ["-std=c++17", *includes, "-ldl"])
    return library


def graph_seconds(timer: Module, function: Any, *args: Any) -> float:
    timer["begin_capture"]()
    function(*args)
    return float(timer["time_capture"]())
