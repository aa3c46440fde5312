"""Every flag or command that a message of the two commands advises works on the input that got the message.

Each case in `advice_cases.py` makes an input, runs a command and finds the message. The advice is then taken out of
the message's text and followed. The last test reads the source, so that a new message cannot be added without a case.
"""

import ast
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from advice_cases import CASES, COMMANDS, NOT_FOLLOWED, run_shell
from support.sources import png, put

from stoker.fields import ImageField
from stoker.tools import write_dataset

ROOT = Path(__file__).parents[2]
FLAGS_WITHOUT_VALUES = {"--skip-bad", "--overwrite", "--sidecars", "--webdataset", "--no-orientation", "--stats"}
FLAGS_WITHOUT_VALUES |= {"--numeric-labels", "--class-per-source", "--shuffle"}


def run(words, capsys):
    code = COMMANDS[words[0]](words[1:] + ["--workers=1"] * (words[0] == "write_dataset"))
    return code, "\n".join(capsys.readouterr())


def whole(command, output):
    words = shlex.split(command)
    return words if words[0] in COMMANDS else ["write_dataset", *words, output]


def advised_flags(message, given, values):
    """Each flag in the message that was not given, with its value."""
    for match in re.finditer(r"(--[a-z-]+)(?: ((?:'[^']*'|[^\s'])+))?", re.sub(r"`[^`]*`", "", message)):
        flag, text = match[1], values.get(match[1], match[2] or "")
        text = text if len(text) == 1 else text.rstrip(".,;")
        if flag not in given or (flag == "--column" and "=" in text and text not in given):
            yield [flag] if flag in FLAGS_WITHOUT_VALUES else [flag, *shlex.split(text)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.says)
def test_following_the_advice_works(case, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, {"a.png": png(0), "b.png": png(1), "pets/cat/1.png": png(2), "pets/dog/1.png": png(3)})
    for name, content in (case.files or {}).items():
        if callable(content):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            content(tmp_path / name)
        else:
            put(tmp_path, {name: content.encode() if isinstance(content, str) else content})
    given = whole(case.command, "first.stoker")
    message = max((line for line in run(given, capsys)[1].splitlines() if case.says in line), key=len)
    message, _, commands = message.partition("run: ")
    for command in filter(None, commands.split(" && ")):
        code, output = run(shlex.split(command), capsys)
        assert code == 0 and case.says not in output, output
    for advice in re.findall(r"`([^`=]*)`", message.replace("`classes=`", "")):
        assert re.match(f".*{re.sub('FOLDER|FIRST', '[^ ]+', re.escape(advice))}", case.shell[0])
        run_shell(case.shell[0])
        assert run(whole(case.shell[1], "after.stoker"), capsys)[0] == 0
    for number, flag in enumerate(advised_flags(message, given, case.values or {})):
        words = [word for word in whole(case.command, f"{number}.stoker") if word not in case.replaces.split()]
        code, output = run(words + flag, capsys)
        # A sample that is skipped is still listed with its cause.
        assert code == 0 and (flag == ["--skip-bad"] or case.says not in output), f"{flag}: {output}"


def test_the_variable_that_raises_a_limit_works(tmp_path, monkeypatch, capsys):
    words = ["write_dataset", str(put(tmp_path / "in", {"a.png": png(0)})), str(tmp_path / "a.stoker")]
    monkeypatch.setenv("STOKER_MAX_IMAGE_PIXELS", "5")
    monkeypatch.setenv(*re.search(r"(STOKER_\w+)=(\d+)", run(words, capsys)[1]).groups())
    assert run(words, capsys)[0] == 0


@pytest.mark.skipif(not sys.platform.startswith("linux"), reason="the workers must be forked")
def test_the_flag_that_a_dead_worker_advises_works(tmp_path, monkeypatch, capsys):
    parent, encode_image = os.getpid(), ImageField.encode
    monkeypatch.setattr(
        ImageField, "encode", lambda *args: encode_image(*args) if os.getpid() == parent else os._exit(9)
    )
    words = [str(put(tmp_path / "in", {"a.png": png(0)})), str(tmp_path / "a.stoker"), "--codec=raw"]
    assert write_dataset.main([*words, "--workers=2"]) == 1
    assert write_dataset.main([*words, *re.search(r"--workers \d", capsys.readouterr().err)[0].split()]) == 0


def messages_of(source):
    """The text of each string that is no docstring and no help, with {} for the parts that are computed."""
    left_out = set()
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            left_out.add(node.value)
        elif isinstance(node, ast.FunctionDef) and node.name == "build_parser":
            left_out.update(ast.walk(node))
        elif isinstance(node, ast.JoinedStr) and node not in left_out:
            left_out.update(node.values)
            computed = ["{--column}" if "column_flag" in ast.dump(part) else "{}" for part in node.values]
            pairs = zip(node.values, computed, strict=True)
            yield "".join(part.value if isinstance(part, ast.Constant) else other for part, other in pairs)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in left_out:
            yield node.value


def test_every_message_with_a_flag_or_a_command_has_a_case():
    sources = [*(ROOT / "tools").rglob("*.py"), *(ROOT / "fields/image").glob("*.py")]
    sources.remove(ROOT / "tools/compile_kernels.py")  # test_compile_kernels.py follows that command's advice.
    messages = {text for source in sources for text in messages_of(source) if re.search(r"--[a-z]|`[a-z{]|run: ", text)}
    for source in (ROOT / "dataset_format").rglob("*.py"):
        messages.update(text for text in messages_of(source) if re.search("`(write|dump)_dataset", text))
    # What has fewer than two words of its own is a piece of a command that another message completes.
    sentences = {text for text in messages if len(re.findall(r"(?<![\w-])[A-Za-z]\w+", text)) > 1}
    known = [case.says for case in CASES] + NOT_FOLLOWED
    assert len(sentences) > 60
    assert sorted(text for text in sentences if not any(words in text for words in known)) == []
