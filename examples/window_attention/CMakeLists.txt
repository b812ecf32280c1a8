cmake_minimum_required(VERSION 3.24)
project(window_attention LANGUAGES CXX)

find_package(tilefuse REQUIRED)
tilefuse_add_plugin(window_attention SOURCES operator.cpp KERNELS kernel.cpp)
