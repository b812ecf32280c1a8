"""What is installed beside the Python package, and what happens without the optional ones."""

import os
import re

import pytest

import tilefuse
from installed import PREFIX, ROOT, TOOLS, built, output_of
from support import run_python

LIBRARY = PREFIX / "lib" / "libtilefuse.so"


def test_the_prefix_and_the_version():
    assert output_of(TOOLS / "tilefuse", "info", "--prefix") == str(PREFIX)
    assert (
        f'"{tilefuse.__version__}"' in (PREFIX / "include" / "tilefuse" / "version.h").read_text()
    )


def test_the_library_exports_just_what_the_headers_declare():
    headers = [
        path for path in (ROOT / "include" / "tilefuse").iterdir() if path.name != "plugin.h"
    ]
    text = re.sub(r"//.*|#.*", "", "\n".join(path.read_text() for path in headers))
    declared = set(re.findall(r"(?<!class )TILEFUSE_API[^(;]*?(~?\w+=?)\(", text))
    symbols = output_of("nm", "--dynamic", "--defined-only", "--demangle", LIBRARY).splitlines()
    names = {re.sub(r"\[abi:\w+\]|\(.*", "", line.split(" ", 2)[2]) for line in symbols}
    classes = {name.rpartition("::")[2] for name in names if " for " in name}
    assert {name.rpartition("::")[2] for name in names if " for " not in name} == declared
    assert classes <= set(re.findall(r"class TILEFUSE_API (\w+)", text))


def test_a_c_program_builds_with_pkg_config(tmp_path):
    environment = os.environ | {
        "PKG_CONFIG_PATH": str(LIBRARY.parent / "pkgconfig"),
        "LD_LIBRARY_PATH": str(LIBRARY.parent),
    }
    flags = output_of("pkg-config", "--cflags", "--libs", "tilefuse", env=environment).split()
    strict = ("-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror")
    output_of(
        "cc",
        *strict,
        ROOT / "examples" / "c_call" / "main.c",
        *flags,
        "-pthread",
        "-o",
        tmp_path / "main",
    )
    assert re.fullmatch(
        r"128 0, with [1-9]\d+ bytes of scratch", output_of(tmp_path / "main", env=environment)
    )
    assert output_of(built("c_call")).startswith("128 0")


def test_a_plug_in_needs_no_library_of_ours():
    assert "tilefuse" not in output_of("readelf", "--dynamic", built("window_attention.so"))


@pytest.mark.parametrize(
    ("missing", "call", "message"),
    [
        ("torch", "tilefuse.explain(len)", "explain needs torch: pip install 'tilefuse[hf]'"),
        (
            "torch",
            "import tilefuse.compat",
            "tilefuse.compat needs torch: pip install 'tilefuse[hf]'",
        ),
        (
            "torch",
            "import tilefuse.torch_ops",
            "tilefuse.torch_ops needs torch: pip install 'tilefuse[hf]'",
        ),
        ("torch", "tilefuse.load('.')", "load needs torch: pip install 'tilefuse[hf]'"),
        (
            "matplotlib",
            "tilefuse.profile().draw_roofline('a.png')",
            "draw_roofline needs matplotlib: pip install 'tilefuse[bench]'",
        ),
    ],
)
def test_a_missing_package_is_named(missing, call, message):
    code = f"""
        import sys
        sys.modules[{missing!r}] = None
        import tilefuse
        try:
            {call}
        except ModuleNotFoundError as error:
            print(error)
    """
    assert run_python(code) == message
