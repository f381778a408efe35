"""One self-contained HTML page. A decision's charts are drawn when it is opened."""

import statistics
from collections.abc import Sequence

import jinja2

from autoselect.core.dtypes import short_name
from autoselect.core.keys import size_in_words
from autoselect.selection.store.decision import Decision, Miss
from autoselect.selection.store.records import to_json
from autoselect.tools.report import wording

_DETAILS = ("formula", "location", "patch", "tolerance", "tuned_at", "candidates")


def _details(decision: Decision) -> dict[str, object]:
    return {name: to_json(getattr(decision, name)) for name in _DETAILS} | {
        "size": size_in_words(decision.size),
        "settings": wording.launch_settings(decision),
        "toolchain": ", ".join(f"{name} {value}" for name, value in decision.toolchain.items()),
    }


def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autoselect.tools.report"), autoescape=True, trim_blocks=True
    )
    return environment.get_template(f"{name}.html.jinja")


def render(decisions: list[Decision], misses: Sequence[Miss]) -> str:
    calm = [decision for decision in decisions if not (decision.disturbed or decision.stale)]
    gains = list(filter(None, map(wording.headline_speedup, calm)))
    return template("page").render(
        tables=wording.misses_table(misses),
        decisions=sorted(decisions, key=wording.headline_speedup, reverse=True),
        machines=dict.fromkeys(map(wording.circumstances, decisions)),
        details=_details,
        wording=wording,
        short_name=short_name,
        calm=len(calm),
        faster=sum(gain > 1 for gain in gains),
        mean_gain=statistics.geometric_mean(gains) if gains else None,
        best_gain=max(gains, default=1.0),
        rejected=sum(c.status == "rejected" for d in decisions for c in d.candidates),
    )
