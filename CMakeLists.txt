cmake_minimum_required(VERSION 3.24)
project(jax_ext LANGUAGES NONE)

set(JAX_EXT_CUDA "$ENV{JAX_EXT_CUDA}" CACHE STRING "ON, OFF, or empty to build kernels if nvcc is found")
set(JAX_EXT_ARCHS "$ENV{JAX_EXT_ARCHS}" CACHE STRING "Such as 86 or 80;90, or 'all'; empty for this machine's GPUs")
set(JAX_EXT_FAMILIES "rays;scatter;bev;sparse;pixels" CACHE STRING "Folders of cuda/ to compile")

# The environment outranks what an earlier build left in the cache.
foreach(option JAX_EXT_CUDA JAX_EXT_ARCHS)
  if(DEFINED ENV{${option}})
    set(${option} "$ENV{${option}}")
  endif()
endforeach()

if(JAX_EXT_CUDA STREQUAL "")
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(JAX_EXT_CUDA ON)
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)  # look again next time
  endif()
endif()
if(NOT JAX_EXT_CUDA)
  message(STATUS "jax_ext: building without CUDA kernels; every op will run as plain jnp")
  return()
endif()

if(JAX_EXT_ARCHS STREQUAL "")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE found RESULT_VARIABLE failed ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" found "${found}")
  string(REPLACE "." "" found "${found}")
  list(FILTER found EXCLUDE REGEX "^[0-7][0-9]$")
  if(failed OR NOT found)
    set(found 80)  # its PTX runs on every later GPU
  endif()
  set(JAX_EXT_ARCHS ${found})
elseif(JAX_EXT_ARCHS STREQUAL "all")
  set(JAX_EXT_ARCHS 80 86 89 90 100 120)
endif()
string(REGEX MATCHALL "[0-9]+" archs "${JAX_EXT_ARCHS}")
list(REMOVE_DUPLICATES archs)
list(SORT archs COMPARE NATURAL)
list(GET archs -1 ptx_arch)
list(TRANSFORM archs APPEND "-real" OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES "${ptx_arch}-virtual")

enable_language(CXX CUDA)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # so that the module loads where there is no driver
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
function(ask_python result code)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} "${answer}" PARENT_SCOPE)
endfunction()
ask_python(nanobind_ROOT "import nanobind; print(nanobind.cmake_dir())")
ask_python(jaxlib_dir "import jaxlib; print(jaxlib.__path__[0])")
ask_python(jaxlib_version "import jaxlib.version; print(jaxlib.version.__version__)")
find_package(nanobind CONFIG REQUIRED)

set(patterns cuda/common/*.cu cuda/common/*.cc)
foreach(family IN LISTS JAX_EXT_FAMILIES)
  list(APPEND patterns cuda/${family}/*.cu)
endforeach()
file(GLOB sources CONFIGURE_DEPENDS ${patterns})

# A top-level module, so that it is still found when a checkout's jax_ext/ shadows the installed one.
nanobind_add_module(_jax_ext_kernels NOMINSIZE cuda/module.cc ${sources})
target_include_directories(_jax_ext_kernels PRIVATE cuda)
target_include_directories(_jax_ext_kernels SYSTEM PRIVATE "${jaxlib_dir}/include"
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_jax_ext_kernels PRIVATE
                       $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -Xfatbin=-compress-all>)
list(JOIN archs "," arch_list)
set_source_files_properties(cuda/module.cc PROPERTIES COMPILE_DEFINITIONS
  "JAX_EXT_JAXLIB=\"${jaxlib_version}\";JAX_EXT_NVCC=\"${CMAKE_CUDA_COMPILER_VERSION}\";JAX_EXT_ARCHS=\"${arch_list}\"")
install(TARGETS _jax_ext_kernels LIBRARY DESTINATION .)
