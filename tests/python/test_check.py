"""`tilefuse check`. Plug-ins are loaded in other processes, so that this one's list stays short."""

import json
import shlex
import shutil
import subprocess

import pytest

import tilefuse
from installed import TOOLS, built
from tilefuse import _native
from tilefuse._cli.main import main

BUILT_IN = [name for name, op in tilefuse.operators().items() if op.is_built_in]


def check(*arguments):
    return subprocess.run([TOOLS / "tilefuse", "check", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_operator_passes_on_every_path(name, capsys):
    assert main(["check", name, "--cases", "25", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["isa"] for row in rows] == _native.available_isas()
    assert all(row["error"] <= row["bound"] for row in rows)


def test_the_examples_pass():
    names = ("squared_relu", "linear_attention", "window_attention")
    done = check(*(f"--plugin={built(f'{name}.so')}" for name in names), "--cases", "40")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("40 passed") == 3 * len(_native.available_isas())


def test_each_planted_fault_is_found():
    done = check("--plugin", built("odd.so"), "--json")
    rows = json.loads(done.stdout)
    faults = {
        (row["op"], row["isa"]): row["first_failure"]["fault"] for row in rows if row["failures"]
    }
    expected = {
        "wrong_in_a_tail": "out is wrong",
        "forgets_a_row": "out is wrong",
        "writes_past_a_row": "memory around the elements of out was written",
        "depends_on_threads": "three threads give other bits than one",
    }
    everywhere = {
        (op, isa): fault for op, fault in expected.items() for isa in _native.available_isas()
    }
    assert faults == everywhere | {("wrong_on_portable", "portable"): "out is wrong"}
    assert done.returncode == 1
    assert "every_nth" not in done.stderr


def test_the_printed_command_gives_the_failure_again(tmp_path):
    plugin = shutil.copy(built("odd.so"), tmp_path / "it's $(odd); a.so")
    first = check("wrong_in_a_tail", "--plugin", plugin, "--isa", "portable")
    *_, case, command = first.stdout.splitlines()
    again = check(*shlex.split(command)[2:])
    assert again.returncode == 1
    assert "1 of 1 FAILED" in again.stdout
    assert again.stdout.splitlines()[-2:] == [case, command]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["liner"], "OPERATOR is 'liner'; expected one of attention"),
        (["--isa", "neon64"], "--isa is 'neon64'; expected one of portable"),
        (["--plugin", "missing.so"], "missing.so is no file"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(["check", *arguments]) == 1
    assert message in capsys.readouterr().err
