# Fails if a file of FOLDER includes a layer that is not ALLOWED, or PyTorch unless TORCH is set.
#
#   cmake -DFOLDER=src/plan "-DALLOWED=plan;passes;ir" -DTORCH=OFF -P CheckIncludes.cmake

cmake_minimum_required(VERSION 3.24)

file(GLOB files ${FOLDER}/*.h ${FOLDER}/*.cpp)
foreach(file IN LISTS files)
  file(STRINGS ${file} lines REGEX "^#include ")
  foreach(line IN LISTS lines)
    if(line MATCHES "\"([^/\"]+)/")
      if(NOT CMAKE_MATCH_1 IN_LIST ALLOWED AND NOT CMAKE_MATCH_1 STREQUAL "wholebatch")
        list(JOIN ALLOWED ", " names)
        message(SEND_ERROR "${file}: ${line} goes against the layers. It may use: ${names}.")
      endif()
    elseif(NOT TORCH AND line MATCHES "<(ATen|c10|torch)/")
      message(SEND_ERROR "${file}: ${line} is PyTorch's, and this layer builds without it.")
    endif()
  endforeach()
endforeach()
