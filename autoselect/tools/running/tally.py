"""What `explain` counts, kept in each process's ledger and added up afterwards."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from autoselect.runtime import call_counts
from autoselect.runtime.call_counts import CallCounts, Ending, Place
from autoselect.runtime.plan import Plan
from autoselect.selection.store.decision import Decision
from autoselect.selection.store.records import from_json, to_json
from autoselect.tools.ipc import ledger, request

# A program whose places never repeat must not fill the disk.
_MOST_ENTRIES = 100_000


class _Tally(CallCounts):
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.start_anew()

    def start_anew(self) -> None:
        self._ledger = ledger.Ledger(self._folder)
        self._entries: dict[object, Any] = {}

    def _counts_of(self, key: object, content: Callable[[], object]) -> Any:
        if (counts := self._entries.get(key)) is None:
            counts = [0.0, 0.0]
            if len(self._entries) < _MOST_ENTRIES:
                with suppress(OSError):  # It may have outlived the command.
                    counts = self._ledger.new_entry(content())
                self._entries[key] = counts
        return counts

    def add_call(self, place: Place, plan: Plan, work: float) -> None:
        counts = self._counts_of((place, plan), lambda: [place, to_json(plan.decision)])
        counts[0] += 1
        counts[1] += work

    def add_skip(self, place: Place, reason: str) -> None:
        self._counts_of((place, reason), lambda: [place, reason])[0] += 1

    def add_preparing(self, seconds: float) -> None:
        self._counts_of(None, lambda: None)[1] += seconds


def start() -> None:
    """It lasts as long as the process."""
    if folder := request.GIVEN.calls_folder:
        call_counts.active.append(tally := _Tally(folder))
        os.register_at_fork(after_in_child=tally.start_anew)


def read(folder: Path) -> tuple[CallCounts, int]:
    """With the number of processes that counted anything."""
    total, processes = CallCounts(), set()
    for process, content, (calls, amount) in ledger.read(folder):
        processes.add(process)
        if content is None:
            total.preparing_s += amount
            continue
        (*where, ending), outcome = content
        place = Place(*where)._replace(ending=ending and Ending(*ending))
        if isinstance(outcome, str):
            total.skips[place, outcome] += int(calls)
        else:
            plan = Plan(None, decision=from_json(Decision, outcome))
            total.calls[place, plan], total.work[place, plan] = int(calls), amount
    return total, len(processes)
