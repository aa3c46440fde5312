"""The two commands keep their flags, with their choices and defaults. Additions are allowed."""

import contextlib
import io
import re
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
from lock_records import SEQUENCES, recorded
from support import encode, picture

COMMANDS = ["write_dataset", "dump_dataset"]
#: The help gives these flags' choices in prose.
CHOICES_IN_PROSE = {
    "--column": [f"name={kind}" for kind in ("int", "float", "text", "json", "bytes", "image", "mask", "drop")],
    "--decimal": [".", ","],
}


def run(command, *words):
    """The exit code and the output of a command, called as its installed script calls it."""
    main = entry_points(group="console_scripts")[command].load()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return main([str(word) for word in words]), output.getvalue()


def flags_of(command):
    """For each flag in the help: whether it takes a value, and the choices and the default that the help states."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", "1000")
        patch.setenv("PYTHON_COLORS", "0")
        _, text = run(command, "--help")
    flags = {}
    for head, description in re.findall(r"(?m)^  (-\S+(?: \S+)*)(.*(?:\n {3,}\S.*)*)", text):
        for spelling in head.split(", "):
            name, _, value = spelling.partition(" ")
            flag = flags[name] = {"value": "optional" if value.startswith("[") else "required" if value else "none"}
            if choices := value[1:-1].split(",") if value.startswith("{") else CHOICES_IN_PROSE.get(name):
                flag["choices"] = choices
            if default := re.search(r"\(default: (\w+)\)|(\w+) \(default\)", description):
                flag["default"] = default[1] or default[2]
    return flags


def observe(folder):
    return {command: flags_of(command) for command in COMMANDS}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags_choices_and_defaults(command):
    current = flags_of(command)
    for name, flag in recorded("commands")[command].items():
        assert name in current
        assert current[name]["value"] == flag["value"], name
        if "default" in flag:
            assert current[name].get("default") == flag["default"], name
        # Flags are parsed from left to right, so a refused value ends the command before the help is printed.
        for choice in flag.get("choices", ()):
            assert run(command, name, choice, "--help")[0] == 0, f"{name} {choice}"
        if "choices" in flag:
            assert run(command, name, "nonsense", "--help")[0] == 2, name


@pytest.mark.parametrize(
    ("given", "defaults"),
    [("", "--codec auto --mode RGB"), ("--codec jpeg", "--quality 90"), ("--shuffle", "--seed 0")],
)
def test_leaving_out_a_flag_writes_the_same_file_as_its_released_default(given, defaults, tmp_path):
    for number in range(6):
        path = tmp_path / "images" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode(picture(80, 80, number), "PNG"))
    for name, flags in [("implicit.stoker", given), ("explicit.stoker", f"{given} {defaults}")]:
        assert run("write_dataset", tmp_path / "images", tmp_path / name, "--workers", 1, *flags.split())[0] == 0
    assert (tmp_path / "implicit.stoker").read_bytes() == (tmp_path / "explicit.stoker").read_bytes()


def test_the_exit_codes_are_0_for_success_1_for_bad_data_and_2_for_bad_usage(tmp_path):
    cut, copy = tmp_path / "cut.stoker", tmp_path / "copy.stoker"
    cut.write_bytes(SEQUENCES.read_bytes()[:-100])
    assert [run("dump_dataset", *words)[0] for words in ([SEQUENCES], [cut], [])] == [0, 1, 2]
    assert [run("write_dataset", *words)[0] for words in ([cut, copy], [SEQUENCES, copy], [])] == [1, 0, 2]


def test_write_dataset_also_runs_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "stoker.tools.write_dataset", "--help"], text=True)
    assert "--shard-size" in output
