"""Prints the time for a token at growing lengths. Takes the path of linear_attention.so."""

import sys
import timeit
from functools import partial

import numpy as np

import tilefuse

attend = tilefuse.load_plugin(sys.argv[1]).linear_attention
for tokens in (1024, 4096, 16384, 65536):
    q, k, v, out = np.random.default_rng(0).standard_normal((4, 1, 8, tokens, 64), np.float32)
    seconds = min(timeit.repeat(partial(attend, q, k, v, out=out), number=1, repeat=9))
    print(f"{tokens:6} tokens: {seconds / tokens * 1e6:.2f} us each")
