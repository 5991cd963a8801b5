# Links PyTorch's libraries directly, for this build and for the projects that use the installed
# package. PyTorch's own CMake package would ask for a CUDA toolkit wherever PyTorch supports CUDA.

# Sets `result` to the first of the other arguments that is a LibTorch, or its share/cmake folder.
function(wholebatch_find_torch result)
  foreach(hint IN LISTS ARGN)
    foreach(folder ${hint} ${hint}/../..)
      if(EXISTS ${folder}/include/torch/headeronly/version.h)
        file(REAL_PATH ${folder} folder)
        set(${result} ${folder} PARENT_SCOPE)
        return()
      endif()
    endforeach()
  endforeach()
  set(${result} "" PARENT_SCOPE)
endfunction()

# Sets `result` to the release of the LibTorch in `root`, such as 2.16.0.
function(wholebatch_torch_release root result)
  file(STRINGS ${root}/include/torch/headeronly/version.h parts
       REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  list(TRANSFORM parts REPLACE ".* " "")
  list(JOIN parts . release)
  set(${result} ${release} PARENT_SCOPE)
endfunction()

function(wholebatch_torch_library root name result)
  set(${result} ${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}
      PARENT_SCOPE)
endfunction()

# Defines the target torch::core.
function(wholebatch_import_torch root)
  wholebatch_torch_library(${root} c10 c10)
  wholebatch_torch_library(${root} torch_cpu torch_cpu)
  add_library(torch::core INTERFACE IMPORTED)
  target_include_directories(torch::core INTERFACE
                             ${root}/include ${root}/include/torch/csrc/api/include)
  target_compile_definitions(torch::core INTERFACE _GLIBCXX_USE_CXX11_ABI=1)
  target_link_libraries(torch::core INTERFACE ${torch_cpu} ${c10})
endfunction()
