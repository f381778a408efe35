"""Which launches are recorded, and what is written of them. Either Triton runs these."""

from pathlib import Path

import pytest

from autoselect.backends.targets import a3
from autoselect.tools.recording import record
from tests import processes
from tests.recording.programs import calls_by, recorded, run, write

TUNED = """
def bench(call, quantiles):
    call()
    return [1.0] * 3

def tuned(jit):
    configs = [triton.Config({"N": n}, num_warps=2) for n in (4, 8)]
    return triton.autotune(configs, [], do_bench=bench)(jit)

asked = []
def grid(meta):
    asked.append(1)
    return (32 // meta["N"],)
"""


def test_interpreted_launches_are_counted_without_data_even_if_the_program_fails(tmp_path):
    write(
        TUNED
        + """
# triton-ascend's interpreter refuses some options that its own autotuner gives it.
reserved = getattr(sys.modules["triton.runtime.interpreter"], "RESERVED_KWS", [])
reserved += triton.Config({}).all_kwargs()
for _ in range(2):
    k[grid](x, 1)
assert len(asked) == 2
tuned(k)[grid](x, 2)
triton.heuristics({"N": lambda given: 16})(k)[lambda meta: (1, 2)](x, n=3)
k.run(x, 4, grid=(1,), warmup=True)
k.run(x, 5, grid=(1,), warmup=False)
for odd in (float("nan"), tl.float16, (1, 2.5), k, os.getcwd(), "gelu", 2**70):
    k[(1,)](x, 6, EXTRA=odd)
k[(1,)](x, 7, -8)
"""
    )
    done = run(status=1)
    assert done.stderr.endswith("autoselect: recorded 13 launches of 1 kernel in launches.json\n")
    assert "InterpreterError" in done.stderr and "hooks.py" not in done.stderr
    assert calls_by("n", "N") == {
        **{(1, 8, 4): 2, (2, 4, 8): 1, (3, 16, 1, 2): 1},
        **{(5, 8, 1): 1, (6, 8, 1): 1, (7, -8, 1): 1},
    }
    [kernel] = record.read(Path("launches.json"))
    assert kernel.launches[0].arguments["x"] == {"tensor": "int64", "shape": [4, 8]}
    assert [each.arguments["EXTRA"] for each in kernel.launches if each.arguments["n"] == 6] == [
        *({"float": "nan"}, {"dtype": "fp16"}, [1, 2.5], {"other": "InterpretedFunction"}),
        *({"other": "str"}, "gelu", {"other": "int"}),
    ]
    assert kernel.launches[1].options["num_warps"] == 2
    text = Path("launches.json").read_text()
    assert "31337" not in text and str(tmp_path) not in text


@pytest.mark.slow
def test_launches_of_workers_are_recorded_even_if_they_are_killed():
    write(
        """
        import multiprocessing, subprocess

        def work(n):
            k[(1,)](x, n), k[(1,)](x, 0)
            os.kill(os.getpid(), 9)

        if sys.argv[1:]:
            work(3)
        elif __name__ == "__main__":
            k[(1,)](x, 0)
            for n, method in enumerate(["fork", "spawn"], 1):
                worker = multiprocessing.get_context(method).Process(target=work, args=[n])
                worker.start(), worker.join()
            subprocess.run([sys.executable, __file__, "child"], cwd="/")
        """
    )
    run()
    assert calls_by("n") == {(0, 1): 4, (1, 1): 1, (2, 1): 1, (3, 1): 1}


@pytest.mark.slow
def test_calls_past_the_limit_are_counted_and_a_new_kind_of_launch_is_still_kept():
    write(
        """
        for n in range(1024, 1324):
            k[(0,)](x, n)
        k[(0,)](x, 2**30)
        for extra in range(200):
            k[(0,)](x, 1, EXTRA=extra)
        """
    )
    assert "501 launches of 1 kernel in launches.json; 245 are only counted" in run().stderr
    [kernel] = recorded()
    assert (kernel["calls"], len(kernel["launches"])) == (501, 256)
    assert kernel["launches"][0]["similar_calls"] == 300 - 128 and (2**30, 0) in calls_by("n")


@pytest.mark.slow
def test_selected_kernel_is_recorded_once_as_the_users():
    write(
        """
        from autoselect import autoselect, decisions

        @triton.jit
        def power(x):
            tl.store(x + tl.arange(0, 64), tl.exp2(tl.load(x + tl.arange(0, 64))))

        for kernel in (autoselect(power), autoselect(sys.modules[__name__]).power):
            kernel[(1,)](torch.ones(64)), kernel[(1,)](torch.ones(64))
        assert len(decisions()[0].candidates) > 1
        """
    )
    run()
    assert [(kernel["name"], kernel["calls"]) for kernel in recorded()] == [("power", 4)]


@pytest.mark.slow
@pytest.mark.skipif(a3.is_installed(), reason="triton-ascend has no NVIDIA compiler")
def test_launches_on_a_device_are_counted_from_every_thread_and_fail_as_they_would():
    write(
        TUNED
        + """
import concurrent.futures, pytest
from tests.stand_ins.cuda import cuda_backend
cuda_backend(pytest.MonkeyPatch(), "cpu:0")
k.warmup(x, 2, grid=(1,))
tuned(k)[grid](x, 3)
with concurrent.futures.ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda _: k[grid](x, 4), range(400)))
assert len(asked) == 403
k[(1,)](x, 5, 3)
"""
    )
    plain = processes.run(["program.py"], status=1, env={"INTERPRETS": "0"})
    assert run(status=1, INTERPRETS="0").stderr.splitlines()[:-1] == plain.stderr.splitlines()
    assert calls_by("n", "N") == {(3, 4, 8): 1, (4, 8, 4): 400, (5, 3, 1): 1}
