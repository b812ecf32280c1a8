// The version, and the mark of what the shared library exports. For C and C++.
#pragma once

#define TILEFUSE_VERSION "0.1.0"
#define TILEFUSE_API __attribute__((visibility("default")))
