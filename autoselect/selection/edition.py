"""Names the gate that gave a verdict, so that a change to it makes stored verdicts stale."""

import functools
from importlib import resources

from autoselect.digest import digest

# Every file that holds probes, references or bounds, or the rule that compares them.
GATE_FILES = (
    *("dtypes.py", "tolerance.py", "ops.py", "selection/gate.py", "selection/probes.py"),
    *("selection/rows.py", "selection/slack.py", "catalogue/row_ops.py"),
    *("pointwise/trial_data.py", "catalogue/definition.py", "catalogue/subject.py"),
    *("region/cases.py", "region/expectation.py", "region/site_code.py", "region/subject.py"),
    *("region/training.py", "kernel/sandbox.py", "kernel/site_gate.py", "formula/evaluation.py"),
    *("region/periodic.py", "kernel/compounds.py"),
)


@functools.cache
def gate_edition() -> str:
    package = resources.files("autoselect")
    return digest([(package / name).read_text(encoding="utf-8") for name in GATE_FILES])
