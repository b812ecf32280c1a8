include(FetchContent)
set(INSTALL_GTEST OFF)
set(BUILD_GMOCK OFF)
FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest.git
                     GIT_TAG v1.15.2 GIT_SHALLOW ON FIND_PACKAGE_ARGS NAMES GTest)
FetchContent_MakeAvailable(googletest)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
add_executable(tilefuse_tests ${test_sources})
target_include_directories(tilefuse_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(tilefuse_tests PRIVATE ${TILEFUSE_FLAGS} $<$<CONFIG:Release>:-O1>)
target_link_libraries(tilefuse_tests PRIVATE tilefuse GTest::gtest_main)
if(TILEFUSE_SANITIZE)
  target_precompile_headers(tilefuse_tests PRIVATE <gtest/gtest.h> <random>)
endif()

include(GoogleTest)
gtest_discover_tests(tilefuse_tests DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 300)

# Sanitizers add symbols of their own, and do not run under an emulator.
if(NOT TILEFUSE_SANITIZE)
  add_test(NAME Build.KernelSymbolsCarryTheirInstructionSet
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:tilefuse_kernels>"
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
  find_program(QEMU qemu-x86_64)
  if(QEMU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_test(NAME Build.RunsOnAnEmulatedCpuWithoutAvx
             COMMAND ${QEMU} -cpu qemu64 $<TARGET_FILE:tilefuse_tests>
                     --gtest_filter=Context.*:Example.*)
  endif()
endif()
