"""Reading a record, and matching it to kernels."""

import copy
import json
import math
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoselect.backends.targets import a3
from autoselect.core.errors import InputError
from autoselect.tools.advice import workers
from autoselect.tools.advice.findings import Advice
from autoselect.tools.advice.launches import Launch
from autoselect.tools.advice.recorded import Matching
from autoselect.tools.advice.stated import Type
from autoselect.tools.advice.survey import Survey
from autoselect.tools.recording import record
from autoselect.tools.recording.journal import Line
from autoselect.tools.recording.merging import merged
from tests.advice.kernels import IMPORTS
from tests.commands import cli

SOURCE = f"""{IMPORTS}
@triton.jit
def k(x, n, eps, other, TYPE: tl.constexpr, ACT: tl.constexpr):
    tl.store(x, n)
"""
ARGUMENTS = {
    **{"x": {"tensor": "float16", "shape": [4, 8]}, "n": 5, "eps": {"float": "inf"}},
    **{"other": {"other": "TensorDescriptor"}, "TYPE": {"dtype": "bf16"}, "ACT": "1 + 1"},
}


def kernel(file="lib/k.py", calls=3, name="k", arguments=ARGUMENTS):
    launch = {"grid": [4, 2], "arguments": arguments, "options": {"multibuffer": False}}
    launch |= {"calls": calls - 1, "similar_calls": 1}
    return {"name": name, "file": file, "calls": calls, "launches": [launch]}


def text_of(*kernels, **options):
    return json.dumps({"format": 1, "recorded_kernels": kernels}, **options)


@pytest.fixture
def advise(monkeypatch):
    """Gives what the examination would get, and the messages."""
    monkeypatch.setattr(a3, "is_installed", lambda: False)
    asked = []

    def examine_all(tasks, request, set_up):
        asked.append((tasks, request.recorded))
        return [Advice()]

    monkeypatch.setattr(workers, "examine_all", examine_all)

    def run(text, files=("lib/k.py",), status=0, source=SOURCE):
        for file in map(Path, files):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(source)
        Path("r.json").write_bytes(text.encode())
        told = cli("advise", ".", "--launches", "r.json", status=status).stderr
        run.tasks, found = asked.pop() if asked else ([], {})
        here = Path.cwd().resolve()
        return {str(Path(file).relative_to(here)): v for (file, _), v in found.items()}, told

    return run


def test_launch_reaches_the_request_however_the_file_was_saved(advise):
    stated = {"x": Type("*fp16"), "n": 5, "eps": math.inf, "TYPE": Type("bf16"), "ACT": "1 + 1"}
    expected = {"lib/k.py": [Launch(stated | {"multibuffer": False}, (4, 2), 3)]}
    resaved = "\ufeff" + text_of(kernel(), indent=4, sort_keys=True).replace("\n", "\r\n")
    assert advise(text_of(kernel())) == advise(resaved) == (expected, "")


@pytest.mark.parametrize(
    ("recorded", "files", "calls", "told"),
    [
        (["a/k.py", "b/k.py"], ["new/a/k.py", "new/b/k.py"], [2, 3], ""),
        (["k.py", "b/k.py"], ["new/k.py", "new/b/k.py"], [2, 3], ""),
        (["k.py"], ["k.py", "b/k.py"], [2, None], ""),
        (["a/k.py", "b/k.py"], ["b/k.py"], [3], "not found in these paths: k (a/k.py)"),
        (["old/k.py"], ["new/k.py"], [2], "a part of the path: k (old/k.py) to new/k.py"),
        (["k.py", "j.py"], ["a/k.py", "b/k.py", "j.py"], [None, None, 3], "tie with others: k (k"),
    ],
)
def test_record_goes_to_the_longest_common_end_of_a_path(advise, recorded, files, calls, told):
    text = text_of(*(kernel(file, count) for count, file in enumerate(recorded, 2)))
    found, stderr = advise(text, files)
    assert [found[file][0].calls if file in found else None for file in files] == calls
    assert told in stderr and bool(told) == bool(stderr)


def test_launched_kernel_is_examined_as_one_though_another_calls_it(advise):
    caller = "@triton.jit\ndef outer(x):\n    k(x, 1, 1, 1, 1, 1)\n"
    advise(text_of(kernel()), source=SOURCE + caller)
    assert {task.name for task in advise.tasks if task.is_kernel} == {"k", "outer"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (text_of(kernel())[:-9], "damaged, or not a record"),
        ("[" * 100_000, "damaged, or not a record"),
        ('{"format": 1, "decisions": []}', "not a record of launches"),
        ('{"format": 2, "recorded_kernels": {}}', "its format is 2"),
        (text_of(), "it holds no launch"),
        (text_of(kernel(calls=0)), "kernel 1: launch 1: calls should be a whole number"),
        (text_of(kernel(arguments={"x": {"tensor": 1}})), "x should be a value, a tensor"),
        (text_of(kernel(name="j")), "none of its launches matches"),
        (text_of(kernel(arguments=ARGUMENTS | {"m": 1})), "has no parameter `m`"),
        (text_of(kernel(arguments={"x": 1})), "`n` was not recorded"),
    ],
    ids=range(10),
)
def test_file_that_cannot_be_used_is_named_with_the_cause(advise, text, cause):
    _, told = advise(text, status=2)
    assert cause in told and "r.json: " in told


def test_file_past_the_limit_is_not_read_and_none_is_written(monkeypatch):
    with Path("r.json").open("wb") as file:
        file.truncate(2**32)
    with pytest.raises(InputError, match="larger than the limit of 32 MiB"):
        record.read(Path("r.json"))
    monkeypatch.setattr(record, "MAX_BYTES", 2000)
    launches = ({"grid": [n], "arguments": {}, "options": {}} for n in range(200))
    kernels = merged(Line("k.py", "k", launch, "alike", 2, 0) for launch in launches)
    Path("r.json").write_bytes(record.to_bytes(kernels))
    [kept] = record.read(Path("r.json"))
    assert kept.calls == sum(each.calls + each.similar_calls for each in kept.launches) == 400


def _places(value):
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        yield from _places(value[key]) if isinstance(value[key], dict | list) else ()


KEYS = st.sampled_from(["tensor", "shape", "float", "dtype", "other", "num_warps"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=200)
@given(data=st.data())
def test_mutated_record_is_matched_or_gives_an_input_error(data):
    document = {"format": 1, "recorded_kernels": [copy.deepcopy(kernel("k.py"))]}
    holder, key = data.draw(st.sampled_from(list(_places(document))))
    holder[key] = data.draw(VALUES)
    if data.draw(st.integers(0, 5)) == 1:
        del holder[key]
    content = bytearray(json.dumps(document).encode())
    if data.draw(st.integers(0, 5)) == 1:
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    Path("r.json").write_bytes(content)
    Path("k.py").write_text(SOURCE)
    try:
        kernels = record.read(Path("r.json"))
    except InputError as error:
        assert str(error).startswith("r.json: ")
    else:
        found = Matching(kernels, Survey([Path("k.py")]).functions).launches
        assert all(launch.calls > 0 for launches in found.values() for launch in launches)
