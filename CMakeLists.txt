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

# The planner uses the standard library alone.
file(GLOB plan_sources CONFIGURE_DEPENDS src/plan/*.cpp)
add_library(wholebatch_plan STATIC ${plan_sources})
target_include_directories(wholebatch_plan PUBLIC src)

# So does what the front ends share: budgets and reports.
file(GLOB common_sources CONFIGURE_DEPENDS src/common/*.cpp)
add_library(wholebatch_common OBJECT ${common_sources})
target_include_directories(wholebatch_common PUBLIC include)
target_link_libraries(wholebatch_common PUBLIC wholebatch_plan)

# An object library, so that the linker keeps the operators' static registrations.
file(GLOB core_sources CONFIGURE_DEPENDS
     src/aten/*.cpp src/block/*.cpp src/group/*.cpp src/record/*.cpp src/rules/*.cpp
     src/run/*.cpp src/watch/*.cpp)
add_library(wholebatch_core OBJECT ${core_sources})
target_include_directories(wholebatch_core PUBLIC include)
target_link_libraries(wholebatch_core PUBLIC wholebatch_plan torch::core)
target_precompile_headers(wholebatch_core PRIVATE [["aten/pch.h"]])

file(GLOB kernel_sources CONFIGURE_DEPENDS src/kernels/*.cpp)
add_library(wholebatch_kernels OBJECT ${kernel_sources})
target_link_libraries(wholebatch_kernels PUBLIC wholebatch_plan torch::core torch::threads)
target_compile_options(wholebatch_kernels PRIVATE -O3 -fopenmp-simd -fno-math-errno -fno-trapping-math
                       -ffp-contract=fast)
target_precompile_headers(wholebatch_kernels PRIVATE [["aten/pch.h"]])

set(engine_objects wholebatch_common wholebatch_core wholebatch_kernels)
include(cmake/Library.cmake)

if(Python_FOUND)
  file(GLOB binding_sources CONFIGURE_DEPENDS python/csrc/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE ${engine_objects} torch::python)

  # The planner for JAX. It takes pybind11 from PyTorch's headers, and links no PyTorch library.
  file(GLOB planner_sources CONFIGURE_DEPENDS python/csrc/planner/*.cpp)
  Python_add_library(_planner MODULE WITH_SOABI ${planner_sources})
  target_include_directories(_planner SYSTEM PRIVATE ${torch_root}/include)
  target_link_libraries(_planner PRIVATE wholebatch_common)

  file(WRITE ${PROJECT_BINARY_DIR}/_built_for.py "TORCH_VERSION = \"${TORCH_VERSION}\"\n")
  install(TARGETS _C _planner DESTINATION wholebatch)
  install(FILES ${PROJECT_BINARY_DIR}/_built_for.py DESTINATION wholebatch)
endif()

if(WHOLEBATCH_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(plan_tests ${test_sources})
  target_link_libraries(plan_tests PRIVATE wholebatch_plan)
  add_test(NAME plan_tests COMMAND plan_tests)
endif()
