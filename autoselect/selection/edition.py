"""Names the gate that gave a verdict, so that a change to it makes stored verdicts stale."""

import functools
from importlib import resources

from autoselect.digest import digest

# Every file that holds probes, references or bounds, or the rule that compares them.
GATE_FILES = (
    *("dtypes.py", "tolerance.py", "ops.py", "selection/gate.py", "selection/probes.py"),
    *("pointwise/trial_data.py", "op/definition.py", "op/subject.py", "formula/evaluation.py"),
    *("model/cases.py", "model/expectation.py", "model/site_code.py", "model/subject.py"),
    *("model/training.py", "kernel/sandbox.py", "kernel/site_gate.py"),
)


@functools.cache
def gate_edition() -> str:
    package = resources.files("autoselect")
    return digest([(package / name).read_text(encoding="utf-8") for name in GATE_FILES])
