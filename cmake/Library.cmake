# The library for LibTorch programs, and its CMake package. It is made of the same objects as the
# Python extension.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(wholebatch SHARED)
add_library(wholebatch::wholebatch ALIAS wholebatch)
target_link_libraries(wholebatch PUBLIC torch::core)
wholebatch_link(wholebatch scope)
target_compile_features(wholebatch PUBLIC cxx_std_20)
set(headers distributed.h errors.h export.h options.h report.h scope.h)
list(TRANSFORM headers PREPEND include/wholebatch/)
target_sources(wholebatch PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${headers})
set_target_properties(wholebatch PROPERTIES INSTALL_RPATH ${torch_root}/lib)

configure_file(cmake/wholebatchConfig.cmake.in wholebatchConfig.cmake @ONLY)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version ${version})
write_basic_package_version_file(wholebatchConfigVersion.cmake VERSION ${version}
                                 COMPATIBILITY SameMinorVersion)

# It is no part of a wheel.
set(component COMPONENT cpp)
if(SKBUILD)
  set_target_properties(wholebatch wholebatch_scope PROPERTIES EXCLUDE_FROM_ALL ON)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/wholebatch)
install(TARGETS wholebatch EXPORT wholebatchTargets
        LIBRARY ${component} FILE_SET HEADERS ${component})
install(EXPORT wholebatchTargets NAMESPACE wholebatch:: DESTINATION ${package_folder} ${component})
install(FILES cmake/LibTorch.cmake ${PROJECT_BINARY_DIR}/wholebatchConfig.cmake
              ${PROJECT_BINARY_DIR}/wholebatchConfigVersion.cmake
        DESTINATION ${package_folder} ${component})
