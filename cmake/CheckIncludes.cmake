# Fails if a file of FOLDER includes a layer that is not ALLOWED, or PyTorch unless TORCH is set.
# Outside src/aten, it also fails on a header or a name that is internal to PyTorch.
#
#   cmake -DFOLDER=src/plan "-DALLOWED=plan;passes;ir" -DTORCH=OFF -P CheckIncludes.cmake

cmake_minimum_required(VERSION 3.24)

set(internal_headers
    "torch/csrc/" "/(impl|detail|native)/" "(Impl|TLS)\\.h"
    "/(AutogradState|EmptyTensor|MapAllocator|ThreadLocalDebugInfo)\\.h")
# The public headers bring these along, so a check of includes alone would miss them.
set(internal_names
    "(at|c10)::(impl|detail|native)::" "torch::autograd::" "(Tensor|Storage)Impl" "getIntrusivePtr"
    "DispatchKey")
# What PyTorch's tutorials use to name a process group and to register a kernel.
set(public_uses "torch/csrc/distributed/c10d/[A-Za-z]+\\.hpp|c10::DispatchKey::Composite[A-Za-z]+")

list(JOIN internal_headers "|" internal_headers)
list(JOIN internal_names "|" internal_names)
cmake_path(GET FOLDER FILENAME layer)

function(check_layers file)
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
endfunction()

function(check_internals file)
  file(READ ${file} code)
  string(REGEX REPLACE "//[^\n]*|${public_uses}" "" code "${code}")
  string(REGEX MATCHALL "<(ATen|c10|torch)/[^>\n]+>" headers "${code}")
  list(FILTER headers INCLUDE REGEX "${internal_headers}")
  string(REGEX MATCHALL "${internal_names}" names "${code}")
  list(REMOVE_DUPLICATES names)
  foreach(use IN LISTS headers names)
    message(SEND_ERROR "${file}: ${use} is internal to PyTorch. Wrap its use in src/aten.")
  endforeach()
endfunction()

file(GLOB files ${FOLDER}/*.h ${FOLDER}/*.cpp)
foreach(file IN LISTS files)
  check_layers(${file})
  if(NOT layer STREQUAL "aten")
    check_internals(${file})
  endif()
endforeach()
