cmake_minimum_required(VERSION 3.24)
project(wholebatch LANGUAGES CXX)

option(WHOLEBATCH_TESTS "Build the C++ tests" OFF)
option(WHOLEBATCH_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(WHOLEBATCH_SANITIZE)
  # PyTorch hides the type information that the vptr check would look for.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O0 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()

include(cmake/Torch.cmake)

include(cmake/Layers.cmake)

# docs/architecture.md says what each is for.
wholebatch_layer(ir)
wholebatch_layer(passes USES ir)
wholebatch_layer(plan USES passes)
wholebatch_layer(common USES plan)
wholebatch_layer(aten TORCH USES ir)
wholebatch_layer(kernels TORCH USES aten)
wholebatch_layer(rules TORCH USES kernels)
wholebatch_layer(record TORCH USES rules plan)
wholebatch_layer(run TORCH USES rules common)
wholebatch_layer(dist TORCH USES record run)
wholebatch_layer(block TORCH USES dist)
wholebatch_layer(scope TORCH USES block)
wholebatch_layer(watch TORCH USES aten common)

target_precompile_headers(wholebatch_aten PRIVATE [["aten/pch.h"]])
foreach(name rules record run dist block scope watch)
  target_precompile_headers(wholebatch_${name} REUSE_FROM wholebatch_aten)
endforeach()
target_precompile_headers(wholebatch_kernels PRIVATE [["aten/pch.h"]])
target_link_libraries(wholebatch_kernels PUBLIC torch::threads ${CMAKE_DL_LIBS})
# The source of the GPU's kernel goes into the library as text, for NVRTC.
file(READ src/kernels/draw_element.h text)
file(CONFIGURE OUTPUT generated/draw_element_text.h @ONLY
     CONTENT "inline constexpr const char* kDrawElementText = R\"text(@text@)text\";\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS src/kernels/draw_element.h)
target_include_directories(wholebatch_kernels PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_compile_options(wholebatch_kernels PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math
                       -ffp-contract=fast)

include(cmake/Library.cmake)

if(Python_FOUND)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/csrc/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE torch::python)
  wholebatch_link(_C block watch)

  # The planner for JAX. It takes pybind11 from PyTorch's headers, and links no PyTorch library.
  file(GLOB planner_sources CONFIGURE_DEPENDS python/csrc/planner/*.cpp)
  Python_add_library(_planner MODULE WITH_SOABI ${planner_sources})
  target_include_directories(_planner SYSTEM PRIVATE ${torch_root}/include)
  wholebatch_link(_planner common)

  file(WRITE ${PROJECT_BINARY_DIR}/_built_for.py "TORCH_VERSION = \"${TORCH_VERSION}\"\n")
  install(TARGETS _C _planner DESTINATION wholebatch)
  install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION wholebatch)
endif()

if(WHOLEBATCH_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(plan_tests ${test_sources})
  wholebatch_link(plan_tests plan)
  add_test(NAME plan_tests COMMAND plan_tests)
endif()
