cmake_minimum_required(VERSION 3.24)
project(wholebatch LANGUAGES CXX)

option(WHOLEBATCH_TESTS "Build the C++ tests" OFF)
option(WHOLEBATCH_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
# PyTorch's headers take far longer to compile than our files do.
option(CMAKE_UNITY_BUILD "Compile each folder as one file" ON)
set(WHOLEBATCH_TORCH_PACKAGE "" CACHE PATH "The torch package to build for, if not Python's own")
set(WHOLEBATCH_ENGINES "" CACHE PATH "Engines to install in place of the one that this would build")

set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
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
# In a unity build, GCC takes every source file for a header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
if(WHOLEBATCH_SANITIZE)
  # PyTorch hides the type information that the vptr check would look for.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O0 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(${sanitizers})
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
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
  include(cmake/Package.cmake)
endif()

if(WHOLEBATCH_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(plan_tests ${test_sources})
  wholebatch_link(plan_tests plan)
  add_test(NAME plan_tests COMMAND plan_tests)
endif()
