"""Runs warming jobs, sharing them with the other ranks of a job if there are any."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from autoselect.backends import backend_for
from autoselect.core.errors import AutoselectWarning, ToolchainError, summary
from autoselect.core.keys import Key
from autoselect.core.settings import configure
from autoselect.runtime.dispatcher import forget_all_plans, undisturbed
from autoselect.selection import resolution, storage
from autoselect.selection.store import ranks
from autoselect.selection.store.decision import Decision, Miss
from autoselect.tools.report.wording import printable
from autoselect.tools.warming.jobs import Job

# After this long, a key that another rank claimed is tuned here instead.
PEER_WAIT_S = 300.0


@dataclass
class Result:
    decisions: list[Decision] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@contextmanager
def _settings_of(miss: Miss | None) -> Iterator[None]:
    threads = torch.get_num_threads()
    recorded = {"tolerance": miss.tolerance, "shape_key": miss.shape_key} if miss else {}
    with configure(mode="tune", **recorded), undisturbed():  # type: ignore[arg-type]
        try:
            if miss and miss.threads != threads:
                torch.set_num_threads(miss.threads)
            yield
        finally:
            if torch.get_num_threads() != threads:
                torch.set_num_threads(threads)


def _await_peer(key: Key, deadline: float) -> None:
    while ranks.job_store() and ranks.adopted(key) is None and time.monotonic() < deadline:
        time.sleep(0.05)


def _keep(decision: Decision, job: Job) -> None:
    """Also when it came from memory, a bundle or another rank."""
    if resolution.is_worth_storing(decision):
        if storage.with_cache(lambda cache: cache.get(Decision, decision.id)) != decision:
            storage.with_cache(lambda cache: cache.put({decision.id: decision}))
        if miss := job.miss:
            storage.with_cache(lambda cache: cache.remove(Miss, miss.key_id))


def _warm(job: Job, device: torch.device, peer_deadline: float | None) -> Decision | None:
    """With no deadline, a job that another rank has claimed is left, and gives None."""
    with _settings_of(job.miss), backend_for(device).as_current():
        subject = job.subject(device)
        if not ranks.claim(subject.key):
            if peer_deadline is None:
                return None
            _await_peer(subject.key, peer_deadline)
        choice = resolution.resolve(subject, warming=True)
        assert choice is not None
        _keep(choice.decision, job)
        return choice.decision


def run(jobs: list[Job], device: torch.device, show_progress: bool) -> Result:
    """A job that fails is reported, and the rest go on. Raises ToolchainError."""
    backend_for(device)
    result = Result()
    decided: dict[Job, Decision | None] = {}
    console = Console(stderr=True, quiet=not show_progress)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    # Refreshing in the background would take a core from the race.
    with Progress(*columns, TimeElapsedColumn(), console=console, auto_refresh=False) as progress:
        task = progress.add_task("warming", total=len(jobs))
        for last_pass in (False, True):
            deadline = time.monotonic() + PEER_WAIT_S if last_pass else None
            for job in [job for job in jobs if job not in decided]:
                progress.update(task, description=printable(str(job)), refresh=True)
                try:
                    if (decision := _warm(job, device, deadline)) is None:
                        continue
                    decided[job] = decision
                except (ToolchainError, AutoselectWarning):
                    raise
                except Exception as error:
                    decided[job] = None
                    result.failures.append(f"{job}: {summary(error)}")
                progress.advance(task)
        progress.update(task, description="warmed", refresh=True)
    forget_all_plans()  # Some may follow a disturbed decision that has now been replaced.
    result.decisions = list({d.id: d for job in jobs if (d := decided[job])}.values())
    return result
