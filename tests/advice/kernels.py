"""Small kernel files, and `advise` on them."""

import json
import subprocess
import textwrap

from typer.testing import CliRunner

from autoselect.tools.cli import app

IMPORTS = "import triton\nimport triton.language as tl\n"
HEAD = f"""{IMPORTS}raise SystemExit("this file must not be run")


@triton.jit
def k(X, O, n, s):
    c = tl.arange(0, 1024)
"""
FIRST = HEAD.count("\n") + 1
LOAD = "x = tl.load(X + c).to(tl.float32)"


def kernel(*lines):
    return HEAD + textwrap.indent("\n".join(lines), "    ") + "\n"


def advise(*arguments, status=0):
    done = CliRunner().invoke(app, ["advise", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def report(*arguments, status=0):
    return json.loads(advise(*arguments, "--format", "json", status=status).stdout)


def diff(*arguments):
    """With every tensor stated to hold float32."""
    return advise(*arguments, "--diff", "--dtype", "fp32").stdout_bytes


def apply(patch, folder):
    subprocess.run(["git", "apply", "-"], input=patch, cwd=folder, check=True)
