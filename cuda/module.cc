// The extension module: handler capsules and the facts of the build.
#include <nanobind/nanobind.h>

#include "common/call.h"

namespace nb = nanobind;

NB_MODULE(_jax_ext_kernels, m) {
  nb::dict handlers;
  for (const auto& [name, entry] : jax_ext::registry()) {
    handlers[name] = nb::capsule(reinterpret_cast<void*>(entry));
  }
  m.attr("handlers") = handlers;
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
