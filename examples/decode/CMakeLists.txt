cmake_minimum_required(VERSION 3.24)
project(decode LANGUAGES CXX)

find_package(tilefuse REQUIRED)
find_package(nlohmann_json 3 REQUIRED)
add_executable(decode main.cpp)
target_link_libraries(decode PRIVATE tilefuse::tilefuse nlohmann_json::nlohmann_json)
