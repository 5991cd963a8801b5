# Each folder of src is a layer: an object library that may include only the layers that it names,
# and theirs. Object libraries keep the operators' static registrations from the linker's pruning.

# wholebatch_layer(<folder> [TORCH] [USES <folder>...])
function(wholebatch_layer name)
  cmake_parse_arguments(layer "TORCH" "" "USES" ${ARGN})
  set(target wholebatch_${name})
  file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  file(GLOB headers CONFIGURE_DEPENDS src/${name}/*.h)

  set(below ${name})
  foreach(used IN LISTS layer_USES)
    list(APPEND below ${wholebatch_below_${used}})
  endforeach()
  list(REMOVE_DUPLICATES below)
  set(wholebatch_below_${name} ${below} PARENT_SCOPE)

  set(stamp ${PROJECT_BINARY_DIR}/${name}.includes)
  set(script ${PROJECT_SOURCE_DIR}/cmake/CheckIncludes.cmake)
  add_custom_command(
    OUTPUT ${stamp}
    COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/src/${name} "-DALLOWED=${below}"
            -DTORCH=${layer_TORCH} -P ${script}
    COMMAND ${CMAKE_COMMAND} -E touch ${stamp}
    DEPENDS ${sources} ${headers} ${script}
    COMMENT "Checking the includes of src/${name}"
    VERBATIM)

  add_library(${target} OBJECT ${sources} ${stamp})
  target_include_directories(${target} PUBLIC src include)
  if(layer_TORCH)
    target_link_libraries(${target} PUBLIC torch::core)
  endif()
endfunction()

# Links these layers into a library or a program, with all that they use.
function(wholebatch_link target)
  set(layers)
  foreach(name IN LISTS ARGN)
    list(APPEND layers ${wholebatch_below_${name}})
  endforeach()
  list(REMOVE_DUPLICATES layers)
  list(TRANSFORM layers PREPEND wholebatch_)
  target_link_libraries(${target} PRIVATE ${layers})
endfunction()
