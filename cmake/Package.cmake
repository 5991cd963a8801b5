# What the build adds to the Python package: engines, the planner for JAX, and the sources from
# which `python -m wholebatch.build` compiles another engine.

if(WHOLEBATCH_ENGINES)
  install(DIRECTORY ${WHOLEBATCH_ENGINES}/ DESTINATION wholebatch/_engines)
else()
  file(GLOB binding_sources CONFIGURE_DEPENDS python/csrc/*.cpp)
  Python_add_library(_C MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_C PRIVATE torch::python)
  wholebatch_link(_C block watch)
  install(TARGETS _C DESTINATION wholebatch/_engines/${TORCH_VERSION} COMPONENT engine)
endif()

# It takes pybind11 from PyTorch's headers, and links no PyTorch library.
file(GLOB planner_sources CONFIGURE_DEPENDS python/csrc/planner/*.cpp)
Python_add_library(_planner MODULE WITH_SOABI ${planner_sources})
target_include_directories(_planner SYSTEM PRIVATE ${torch_root}/include)
wholebatch_link(_planner common)
install(TARGETS _planner DESTINATION wholebatch)

install(FILES CMakeLists.txt pyproject.toml DESTINATION wholebatch/_source)
install(DIRECTORY cmake include src DESTINATION wholebatch/_source)
install(DIRECTORY python/csrc DESTINATION wholebatch/_source/python)
