# Finds the PyTorch of the Python that is being built for, and links its libraries directly.
# PyTorch's own CMake package would ask for a CUDA toolkit wherever its wheel supports CUDA.
#
# Defines TORCH_VERSION and the targets torch::core, torch::threads and torch::python.

execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import torch; print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';')"
  OUTPUT_VARIABLE torch_facts
  OUTPUT_STRIP_TRAILING_WHITESPACE
  RESULT_VARIABLE torch_missing)
if(torch_missing)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install it first: pip install torch")
endif()
list(POP_FRONT torch_facts torch_root TORCH_VERSION torch_cxx11_abi)
message(STATUS "Building for PyTorch ${TORCH_VERSION}")
# Installing another PyTorch changes this file, and so configures the build again.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)

function(torch_library name result)
  set(${result} ${torch_root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}
      PARENT_SCOPE)
endfunction()
torch_library(c10 c10)
torch_library(torch_cpu torch_cpu)
torch_library(torch_python torch_python)

add_library(torch::core INTERFACE IMPORTED)
target_include_directories(torch::core INTERFACE
                           ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)
target_compile_definitions(torch::core INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_cxx11_abi})
target_link_libraries(torch::core INTERFACE ${torch_cpu} ${c10})

# at::parallel_for is OpenMP in a header, and must share PyTorch's runtime. Where the wheel does not
# bring GCC's, the engine's own kernels run on one thread.
add_library(torch::threads INTERFACE IMPORTED)
file(GLOB torch_gomp ${torch_root}/lib/libgomp*)
if(torch_gomp AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(torch::threads INTERFACE -fopenmp)
  target_link_libraries(torch::threads INTERFACE ${torch_gomp})
endif()

# The bindings use the pybind11 in PyTorch's headers, since they share its types and exceptions.
add_library(torch::python INTERFACE IMPORTED)
target_link_libraries(torch::python INTERFACE torch::core ${torch_python})
