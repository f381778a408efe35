from autoselect.precision.gate import GATE_VERSION
from autoselect.precision.verdict import Example
from autoselect.selection.store.decision import Decision, Outcome
from tests.processes import ROOT

OLD_CACHE = ROOT / "tests" / "fixtures" / "format-1" / "cache"


def decision(number=0, **changes):
    """Made-up figures, for tests of storing and showing."""
    candidates = (
        Outcome("torch", "slower", 40.0, 0.01, spread_us=(39.0, 42.0)),
        Outcome("fast", "won", 10.0, 0.2, spread_us=(9.5, 11.0)),
        Outcome(
            "ratio",
            "rejected",
            reason="NaN at x=89, expected 1",
            example=Example("x=89", "NaN", "1"),
        ),
    )
    fields = {
        "subject": f"op{number % 7}",
        "kind": "op",
        "device": f"chip {number % 2}",
        "dtype": ("float32", "bfloat16", "float16")[number % 3],
        "size": str(number),
        "tolerance": "default",
        "source": "0" * 32,
        "toolchain": {"torch": "2.13.0", "gate": str(GATE_VERSION)},
        "shape": (number + 1,),
        "winner": "fast",
        "settings": {"threads": 2},
        "speedup": 4.0,
        "tuned_at": "2026-12-25T10:00:00.123Z",
        "candidates": candidates,
        "formula": "x + 1",
    }
    return Decision(**fields | changes)
