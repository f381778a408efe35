"""Why no kernel runs, in words."""

import torch

from autoselect.core.keys import Key
from autoselect.selection import fit
from autoselect.selection.store.decision import Decision, Outcome

_NEARLY_EQUAL = 0.9

OFF = "the mode is off"
CAPTURING = "nothing is tuned or loaded while a graph is being captured"
STRANDED = "this process was forked while another thread was importing or tracing"
WATCHED = "anomaly detection is on, or a hook of yours packs the saved tensors"
ONLY_TORCH_KNOWS = (
    "it runs under a tracer, a transform or a dispatch mode, or a tensor is empty, sparse, "
    "nested or a subclass"
)
WAITING = "tuning was put off, and will be tried again"
GIVEN_UP = "tuning was put off under a checkpoint, whose two passes must run the same code"


def for_miss(key: Key) -> str:
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and no bundle has a decision for it"
    return f"a frozen miss: {fit.why_missed(key)}"


def _has_lost(outcome: Outcome) -> bool:
    """A leader that the last check rejected has a time too."""
    return outcome.status == "slower" and bool(outcome.time_us)


def for_loss(decision: Decision) -> str:
    """Where the incumbent has won."""
    if decision.launch_bound:
        return "launch-bound: the kernel is faster, but saves less than its launch costs"
    incumbent, *rivals = decision.candidates
    timed = [(rival.time_us or 0.0, rival.name) for rival in rivals if _has_lost(rival)]
    if timed and incumbent.time_us:
        best_us, best = min(timed)
        times = f"{incumbent.name} took {incumbent.time_us:g} us, and {best} {best_us:g} us"
        if decision.disturbed:
            return f"its race met a busy machine, so the times mean little ({times})"
        if incumbent.time_us <= best_us:
            return f"{incumbent.name} is faster: {times}"
        if best_us < incumbent.time_us * _NEARLY_EQUAL:
            return f"the times were too unsteady for {best} to win round after round ({times})"
        return f"{best} is too close to {incumbent.name} to win: {times}"
    rejected = [rival for rival in rivals if rival.status == "rejected"]
    if rejected and all(rival.status not in ("slower", "untimed") for rival in rivals):
        first = rejected[0]
        return f"the gate rejected every candidate that ran, as {first.name}: {first.reason}"
    told = next((f"{rival.name}: {rival.reason}" for rival in rivals if rival.reason), None)
    return f"no candidate could be raced ({told})" if told else "there is no other way to write it"
