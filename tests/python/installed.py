"""The examples and the tests' plug-ins, built against the installed package."""

import fcntl
import functools
import subprocess
import sys
from pathlib import Path

from tilefuse import _native

ROOT = Path(__file__).parents[2]
PREFIX = Path(_native.__file__).parent
TOOLS = Path(sys.executable).parent


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@functools.cache
def _build():
    folder = ROOT / "build" / "plugins"
    settings = (f"-Dtilefuse_ROOT={PREFIX}", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Tests run in several processes.
        output_of(
            TOOLS / "cmake",
            "-G",
            "Ninja",
            "-S",
            ROOT / "tests" / "plugins",
            "-B",
            folder,
            *settings,
        )
        output_of(TOOLS / "cmake", "--build", folder)
    return folder


def built(name):
    (path,) = (path for path in _build().rglob(name) if path.is_file())
    return path
