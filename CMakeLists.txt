# Compiles the kernels. build_backend/ runs this, once it has chosen nvcc and the architectures.
cmake_minimum_required(VERSION 3.24)
project(jax_ext LANGUAGES NONE)

set(JAX_EXT_ARCHITECTURES 80 CACHE STRING "Compute capabilities in rising order, such as 80;90")
list(GET JAX_EXT_ARCHITECTURES -1 ptx_arch)
list(TRANSFORM JAX_EXT_ARCHITECTURES APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES "${ptx_arch}-virtual")

enable_language(CXX CUDA)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the module loads where there is no driver
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(jaxlib_dir "import jaxlib; print(jaxlib.__path__[0])")
ask_python(jaxlib_version "import jaxlib.version; print(jaxlib.version.__version__)")
find_package(nanobind CONFIG REQUIRED)

add_library(kernel_options INTERFACE)
target_include_directories(kernel_options INTERFACE cuda)
target_include_directories(kernel_options SYSTEM INTERFACE "${jaxlib_dir}/include"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(kernel_options INTERFACE
                       $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)

# Every folder of cuda/ is compiled, so a new file or family needs no change here.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS cuda/*.cu cuda/*.cc)
set(portable_sources ${sources})
list(FILTER portable_sources EXCLUDE REGEX "_sm[0-9]+a\\.cu$")

# A top-level module, so that it is still found when a checkout's jax_ext/ shadows the installed one.
nanobind_add_module(_jax_ext_kernels STABLE_ABI NOMINSIZE ${portable_sources})
target_link_libraries(_jax_ext_kernels PRIVATE kernel_options)

# A file such as conv_sm90a.cu uses instructions that only one architecture has, such as wgmma. It is
# compiled for that one alone, and only if the build includes it. JAX_EXT_SM90A is then defined.
foreach(arch IN LISTS JAX_EXT_ARCHITECTURES)
  set(specific_sources ${sources})
  list(FILTER specific_sources INCLUDE REGEX "_sm${arch}a\\.cu$")
  if(specific_sources)
    add_library(sm${arch}a OBJECT ${specific_sources})
    # CMake 3.24 and 3.25 do not know the suffix, so nvcc is told directly.
    set_target_properties(sm${arch}a PROPERTIES CUDA_ARCHITECTURES OFF)
    target_compile_options(sm${arch}a PRIVATE --generate-code=arch=compute_${arch}a,code=sm_${arch}a)
    target_link_libraries(sm${arch}a PRIVATE kernel_options)
    target_link_libraries(_jax_ext_kernels PRIVATE sm${arch}a)
    target_compile_definitions(kernel_options INTERFACE JAX_EXT_SM${arch}A)
  endif()
endforeach()

list(JOIN JAX_EXT_ARCHITECTURES "," arch_list)
set_source_files_properties(cuda/module.cc PROPERTIES COMPILE_DEFINITIONS
  "JAX_EXT_JAXLIB=\"${jaxlib_version}\";JAX_EXT_NVCC=\"${CMAKE_CUDA_COMPILER_VERSION}\";JAX_EXT_ARCHS=\"${arch_list}\"")
install(TARGETS _jax_ext_kernels LIBRARY DESTINATION .)
