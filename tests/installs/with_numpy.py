"""An installed tilefuse works with NumPy alone, and has its stubs and its C package."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np

import tilefuse

assert importlib.util.find_spec("torch") is None
x = np.random.default_rng(0).standard_normal((8, 64), np.float32)
with tilefuse.profile() as profile:
    np.testing.assert_allclose(tilefuse.linear(x, tilefuse.pack(x)), x @ x.T, atol=1e-4)
assert "linear" in profile.table()

package = Path(tilefuse.__file__).parent
for file in (
    "py.typed",
    "_native.pyi",
    "lib/libtilefuse.so",
    "lib/cmake/tilefuse/tilefuse-config.cmake",
    "include/tilefuse/c_api.h",
):
    assert (package / file).is_file(), file

command = [sys.executable, "-m", "tilefuse"]
subprocess.run([*command, "check", "--cases", "3"], check=True, stdout=subprocess.DEVNULL)
assert (
    "pip install 'tilefuse[hf]'"
    in subprocess.run([*command, "compare"], capture_output=True, text=True).stderr
)
print("With NumPy alone: passed")
