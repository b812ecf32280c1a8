cmake_minimum_required(VERSION 3.24)
project(squared_relu LANGUAGES CXX)

find_package(tilefuse REQUIRED)
tilefuse_add_plugin(squared_relu SOURCES operator.cpp KERNELS kernel.cpp)
