# A project of its own, which sees wholebatch only as it is installed.
cmake_minimum_required(VERSION 3.24)
project(wholebatch_libtorch_tests LANGUAGES CXX)

find_package(wholebatch REQUIRED)
enable_testing()

add_executable(scope_tests ../cpp/main.cpp models_test.cpp scope_test.cpp)
target_include_directories(scope_tests PRIVATE ../cpp)
target_link_libraries(scope_tests PRIVATE wholebatch::wholebatch)
# LibTorch's headers take far longer to compile than the tests do.
set_target_properties(scope_tests PROPERTIES UNITY_BUILD ON)
add_test(NAME scope COMMAND scope_tests)

add_subdirectory(../../examples/cpp example)
add_test(NAME example COMMAND train)

# The example as it was released, which must keep building against today's headers.
add_executable(released_example ../compatibility/released/train.cpp)
target_link_libraries(released_example PRIVATE wholebatch::wholebatch)
add_test(NAME released_example COMMAND released_example)
