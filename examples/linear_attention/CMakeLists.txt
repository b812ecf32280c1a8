cmake_minimum_required(VERSION 3.24)
project(linear_attention LANGUAGES CXX)

find_package(tilefuse REQUIRED)
tilefuse_add_plugin(linear_attention SOURCES operator.cpp KERNELS kernel.cpp)
