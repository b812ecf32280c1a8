# The shared library, its headers, and the files by which CMake and pkg-config find them. In a wheel
# they lie inside the Python package, and there are no links for versions, as a wheel cannot hold any.
include(CMakePackageConfigHelpers)

set(nothing ${PROJECT_BINARY_DIR}/nothing.cpp)
file(CONFIGURE OUTPUT ${nothing} CONTENT "")
add_library(tilefuse_shared SHARED ${nothing})
target_link_libraries(tilefuse_shared PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,tilefuse>)
target_link_options(tilefuse_shared PRIVATE LINKER:-Bsymbolic-functions
                    "LINKER:--version-script=${PROJECT_SOURCE_DIR}/src/api/exports.map")
target_compile_features(tilefuse_shared INTERFACE cxx_std_20)
set_target_properties(tilefuse_shared PROPERTIES OUTPUT_NAME tilefuse EXPORT_NAME tilefuse)

set(root "")
if(TILEFUSE_PYTHON)
  set(root tilefuse/)
endif()
install(TARGETS tilefuse_shared EXPORT tilefuse-targets LIBRARY DESTINATION ${root}lib
        INCLUDES DESTINATION ${root}include)
install(EXPORT tilefuse-targets NAMESPACE tilefuse:: DESTINATION ${root}lib/cmake/tilefuse)
install(DIRECTORY include/tilefuse DESTINATION ${root}include)
if(TILEFUSE_DLPACK)
  install(FILES ${TILEFUSE_DLPACK}/dlpack/dlpack.h DESTINATION ${root}include/dlpack)
endif()

# What kernel.h is made of.
set(detail ${root}include/tilefuse/detail)
install(DIRECTORY src/backends/cpu/simd DESTINATION ${detail}/backends/cpu)
foreach(header backends/cpu/kernels/codec backends/cpu/kernels/math backends/cpu/kernels/unit
               core/base core/memory_pool core/rows core/scalar)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES src/${header}.h DESTINATION ${detail}/${folder})
endforeach()

write_basic_package_version_file(tilefuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/tilefuse.pc.in tilefuse.pc @ONLY)
install(FILES cmake/tilefuse-config.cmake cmake/tilefuse-plugin.cmake
              ${PROJECT_BINARY_DIR}/tilefuse-config-version.cmake
        DESTINATION ${root}lib/cmake/tilefuse)
install(FILES ${PROJECT_BINARY_DIR}/tilefuse.pc DESTINATION ${root}lib/pkgconfig)
