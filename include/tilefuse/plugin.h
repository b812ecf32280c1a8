// What makes a shared library a plug-in. docs/custom-operators.md has the steps.
#pragma once

#include "tilefuse/operator.h"

// Definitions cross to the library as C++ objects, so both sides must lay them out alike. The
// number goes up with any change to a struct of operator.h.
#if defined(_LIBCPP_VERSION)
#define TILEFUSE_PLUGIN_VERSION TILEFUSE_VERSION " (interface 1, libc++)"
#elif _GLIBCXX_USE_CXX11_ABI && !defined(_GLIBCXX_DEBUG)
#define TILEFUSE_PLUGIN_VERSION TILEFUSE_VERSION " (interface 1, libstdc++)"
#else
#define TILEFUSE_PLUGIN_VERSION TILEFUSE_VERSION " (interface 1, libstdc++ in another mode)"
#endif

/// Once in a plug-in, before a function body that returns its OperatorDefinitions.
#define TILEFUSE_PLUGIN                                                    \
  static std::vector<tilefuse::OperatorDefinition> tilefuse_definitions(); \
  extern "C" TILEFUSE_API const char* tilefuse_plugin_version() {          \
    return TILEFUSE_PLUGIN_VERSION;                                        \
  }                                                                        \
  extern "C" TILEFUSE_API void tilefuse_plugin_operators(                  \
      std::vector<tilefuse::OperatorDefinition>* all) {                    \
    *all = tilefuse_definitions();                                         \
  }                                                                        \
  static std::vector<tilefuse::OperatorDefinition> tilefuse_definitions()

#define TILEFUSE_KERNEL_FOR(isa, name) \
  namespace tilefuse::isa {            \
  void name(const KernelTask& task);   \
  }

/// Declares the kernel `name` of a file in KERNELS, and defines the Kernels `name`_kernels.
#ifdef __x86_64__
#define TILEFUSE_DECLARE_KERNEL(name)                                            \
  TILEFUSE_KERNEL_FOR(portable, name)                                            \
  TILEFUSE_KERNEL_FOR(avx2, name)                                                \
  TILEFUSE_KERNEL_FOR(avx512, name) constexpr tilefuse::Kernels name##_kernels { \
    tilefuse::portable::name, tilefuse::avx2::name, tilefuse::avx512::name       \
  }
#else
#define TILEFUSE_DECLARE_KERNEL(name) \
  TILEFUSE_KERNEL_FOR(portable, name) \
  constexpr tilefuse::Kernels name##_kernels { tilefuse::portable::name }
#endif
