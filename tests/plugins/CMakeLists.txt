# Plug-ins for the tests, built with the examples against the installed package.
cmake_minimum_required(VERSION 3.24)
project(tilefuse_test_plugins LANGUAGES C CXX)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Werror)
find_package(tilefuse REQUIRED)
add_subdirectory(../../examples examples)

tilefuse_add_plugin(odd SOURCES odd.cpp KERNELS odd_kernels.cpp)
foreach(name old_version duplicate)
  add_library(${name} MODULE ${name}.cpp)
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_link_libraries(${name} PRIVATE tilefuse::tilefuse)
endforeach()
add_executable(c_call ../../examples/c_call/main.c)
target_link_libraries(c_call PRIVATE tilefuse::tilefuse pthread)
