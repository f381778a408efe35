"""The tutorial's own files and commands run, and print what it shows."""

import re
import shlex
from pathlib import Path

from tests import commands, processes

TUTORIAL = (processes.ROOT / "docs" / "tutorial.md").read_text()

# For each command, the parts of its output that depend on neither the machine nor the race.
STABLE = {
    "python op.py": [r"^(\w+) (?:won|slower|duplicate)\b", r"^\w+ rejected", r"NaN at .*"],
    "python function.py": [
        r"^SwiGLU +\S*(function\.py:\d+) +(\d+) ",
        r"^Not accelerated",
        r"^sigmoid +\S*(function\.py:\d+) +(\d+) +(.*)",
    ],
    "TRITON_INTERPRET=1 python kernel.py": [r"^.*\S"],
    "autoselect advise kernel.py --dtype fp32": [r"^kernel\.py:(?!.* compiled$).*", r"^  [-+] .*"],
    "autoselect report --ops sigmoid": [r"^sigmoid +(\w+) +(\d\w+) ", r"exp_ratio: .*"],
    "autoselect report -o report.html": [],
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```$", TUTORIAL, re.MULTILINE | re.DOTALL)


def file_name(code):
    """It stands in a comment on the first line."""
    return code.splitlines()[0].removeprefix("# ")


def commands_with_output():
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", "".join(blocks("console")), re.MULTILINE)


def output_of(command, monkeypatch):
    words = shlex.split(command)
    with monkeypatch.context() as patch:
        while "=" in words[0]:
            patch.setenv(*words.pop(0).split("="))
        if words[0] == "autoselect":
            return commands.cli(*words[1:]).stdout
        assert words[0] == "python"
        return processes.run(words[1:]).stdout


def matches(pattern, text):
    return sorted(re.findall(pattern, text, re.MULTILINE))


def test_every_block_is_one_that_is_run():
    assert set(re.findall(r"^```(\w+)", TUTORIAL, re.MULTILINE)) == {"python", "console"}
    assert [command for command, _ in commands_with_output()] == list(STABLE)
    assert all(f"python {file_name(code)}" in " ".join(STABLE) for code in blocks("python"))


def test_commands_print_what_the_tutorial_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # The tutorial shows a machine with no device.
    for code in blocks("python"):
        Path(file_name(code)).write_text(code)

    for command, shown in commands_with_output():
        printed = output_of(command, monkeypatch)
        for pattern in STABLE[command]:
            assert matches(pattern, shown), f"the tutorial shows no {pattern} for {command}"
            assert matches(pattern, printed) == matches(pattern, shown), f"$ {command}\n{printed}"

    page = Path("report.html").read_text()
    assert all(subject in page for subject in ("sigmoid", "silu(x0) * x1", "squash"))
