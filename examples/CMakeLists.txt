# All the examples at once. Each folder is also a project of its own.
cmake_minimum_required(VERSION 3.24)
project(tilefuse_examples LANGUAGES CXX)

foreach(example plugin_template linear_attention window_attention decode)
  add_subdirectory(${example})
endforeach()
