# Finds PyTorch: the LibTorch that Torch_ROOT or CMAKE_PREFIX_PATH names, which needs no Python, or
# else the package in WHOLEBATCH_TORCH_PACKAGE, or else that of the Python that is being built for.
#
# Defines torch_root, torch_release and the targets torch::core and torch::threads. With Python, it
# also defines TORCH_VERSION and the target torch::python.

include(cmake/LibTorch.cmake)

if(NOT SKBUILD AND NOT WHOLEBATCH_TORCH_PACKAGE)
  wholebatch_find_torch(torch_root ${Torch_ROOT} ${CMAKE_PREFIX_PATH})
  if(Torch_ROOT AND NOT torch_root)
    message(FATAL_ERROR "${Torch_ROOT} holds no LibTorch 2.11 or later. Name the folder that has its include and lib.")
  endif()
endif()

if(NOT torch_root)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  set(torch_root ${WHOLEBATCH_TORCH_PACKAGE})
  if(NOT torch_root)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.__path__[0])"
      OUTPUT_VARIABLE torch_root
      OUTPUT_STRIP_TRAILING_WHITESPACE
      RESULT_VARIABLE torch_missing)
    if(torch_missing)
      message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install it first: pip install torch")
    endif()
  endif()
  file(STRINGS ${torch_root}/version.py TORCH_VERSION REGEX "^__version__ = ")
  string(REGEX REPLACE "^__version__ = |['\"]" "" TORCH_VERSION "${TORCH_VERSION}")
  if(TORCH_VERSION VERSION_LESS 2.11)
    message(FATAL_ERROR "wholebatch needs PyTorch 2.11 or later, and ${torch_root} is ${TORCH_VERSION}.")
  endif()
endif()

wholebatch_torch_release(${torch_root} torch_release)
message(STATUS "Building for PyTorch ${torch_release} in ${torch_root}")
# Installing another PyTorch changes this file, and so configures the build again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
             ${torch_root}/include/torch/headeronly/version.h)
wholebatch_import_torch(${torch_root})

# at::parallel_for is OpenMP in a header, and must share PyTorch's runtime. Where the wheel does not
# bring GCC's, the engine's own kernels run on one thread.
add_library(torch::threads INTERFACE IMPORTED)
file(GLOB torch_gomp ${torch_root}/lib/libgomp*)
if(torch_gomp AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(torch::threads INTERFACE -fopenmp)
  target_link_libraries(torch::threads INTERFACE ${torch_gomp})
endif()

if(Python_FOUND)
  # The bindings use the pybind11 in PyTorch's headers, since they share its types and exceptions.
  wholebatch_torch_library(${torch_root} torch_python torch_python)
  add_library(torch::python INTERFACE IMPORTED)
  target_link_libraries(torch::python INTERFACE torch::core ${torch_python})
endif()
