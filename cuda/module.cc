// The extension module: handler capsules, their workspace sizes and the facts of the build.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "common/dry_run.h"

namespace nb = nanobind;

NB_MODULE(_jax_ext_kernels, m) {
  nb::dict handlers;
  for (const auto& [name, registration] : jax_ext::registry()) {
    handlers[name.c_str()] = nb::capsule(reinterpret_cast<void*>(registration.entry));
  }
  m.attr("handlers") = handlers;
  m.def("workspace_bytes", &jax_ext::workspace_bytes);
  m.attr("jaxlib_version") = JAX_EXT_JAXLIB;
  m.attr("nvcc_version") = JAX_EXT_NVCC;
  m.attr("architectures") = JAX_EXT_ARCHS;
  // The newest CUDA that the driver supports, such as 13000, or 0 where there is no driver.
  m.def("driver_version", [] {
    int version = 0;
    jax_ext::check(cudaDriverGetVersion(&version));
    return version;
  });
}
