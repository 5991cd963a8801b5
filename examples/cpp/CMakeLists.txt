cmake_minimum_required(VERSION 3.24)
project(wholebatch_example LANGUAGES CXX)

find_package(wholebatch 0.1 REQUIRED)

add_executable(train train.cpp)
target_link_libraries(train PRIVATE wholebatch::wholebatch)
