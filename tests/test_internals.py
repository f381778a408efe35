"""The private names of torch and Triton live in modules of their own."""

import re

from tests.processes import ROOT, finish, start


def test_no_other_module_names_anything_private_of_torch_or_triton():
    private = re.compile(r"\b(torch|triton)(\.\w+)*(\.| import )_[A-Za-z]|\._(version|base)\b")
    files = (ROOT / "autoselect").rglob("*.py")
    naming = {file.name for file in files if private.search(file.read_text())}
    assert naming - {"sitecustomize.py"} == {  # It runs before torch can be imported.
        *(
            "torch_internals.py",
            "dynamo_internals.py",
            "break_internals.py",
            "number_internals.py",
            "numpy_internals.py",
            "patch_internals.py",
            "triton_internals.py",
        )
    }


def test_missing_private_name_gives_torchs_result_and_one_warning():
    program = (
        "import torch; del torch._C._is_tracing; from autoselect import decisions, ops\n"
        "x = torch.randn(9)\n"
        "print([torch.equal(ops.tanh(x), x.tanh()) for _ in range(2)], decisions())"
    )
    done = finish(start(["-c", program]))
    assert done.stdout == "[True, True] []\n"
    assert done.stderr.count("has no torch._C._is_tracing") == 1
