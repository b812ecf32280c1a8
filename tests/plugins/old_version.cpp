#include <tilefuse/version.h>

extern "C" TILEFUSE_API const char* tilefuse_plugin_version() { return "0.0.7"; }
