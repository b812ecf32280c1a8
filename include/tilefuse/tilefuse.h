// The whole C++ interface for callers. Plug-ins include plugin.h and kernel.h, and C has c_api.h.
#pragma once

#include "tilefuse/attention.h"
#include "tilefuse/context.h"
#include "tilefuse/conv.h"
#include "tilefuse/error.h"
#include "tilefuse/graph.h"
#include "tilefuse/kv_cache.h"
#include "tilefuse/linear.h"
#include "tilefuse/moe.h"
#include "tilefuse/norm.h"
#include "tilefuse/page_allocator.h"
#include "tilefuse/profile.h"
#include "tilefuse/qkv.h"
#include "tilefuse/registry.h"
#include "tilefuse/rope.h"
#include "tilefuse/tensor.h"
#include "tilefuse/weight.h"
