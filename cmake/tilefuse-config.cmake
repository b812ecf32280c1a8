# Gives the target tilefuse::tilefuse, and the function tilefuse_add_plugin.
include(${CMAKE_CURRENT_LIST_DIR}/tilefuse-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/tilefuse-plugin.cmake)
set(TILEFUSE_KERNEL_HEADERS ${CMAKE_CURRENT_LIST_DIR}/../../../include/tilefuse/detail CACHE INTERNAL "")
