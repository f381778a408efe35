"""`autoselect warm`. The command supervises, and a second process does the work."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from autoselect.core import settings
from autoselect.core.dtypes import parse_dtype
from autoselect.core.errors import InputError
from autoselect.selection import watch
from autoselect.selection.store.cache import DiskCache
from autoselect.selection.store.decision import Decision, Miss
from autoselect.tools import report
from autoselect.tools.cli.console import Dtypes, Imports, Ops, import_modules, items, tell
from autoselect.tools.warming.supervisor import supervise

if TYPE_CHECKING:
    from autoselect.tools.warming.jobs import Job


_NOTHING_NEW = (
    "its keys were all tuned before, or none of its code goes through autoselect. For an unedited "
    "program, write `autoselect warm -- autoselect run SCRIPT`"
)


@dataclass(frozen=True)
class Invocation:
    """The command line before `--`, and the user's program after it."""

    arguments: list[str]
    program: list[str] | None


def _supervise(program: list[str]) -> int:
    current = settings.current()
    environment = {**os.environ, **settings.to_environment(current), "AUTOSELECT_MODE": "tune"}
    return supervise(program, environment, current.budget_s)


def _warm_program(program: list[str], cache: DiskCache) -> None:
    before = {decision.id: decision for decision in cache.all(Decision)}
    status = _supervise(program)
    new = [decision for decision in cache.all(Decision) if before.get(decision.id) != decision]
    for miss in cache.all(Miss):
        if cache.get(Decision, miss.key_id):
            cache.remove(Miss, miss.key_id)
    print(report.render(new, "table") if new else "", end="")
    tell(f"new decisions: {len(new)}, in {cache.folder}")
    if not new and not status:
        tell(_NOTHING_NEW)
    if status:
        tell(f"{program[0]} ended with status {status}")
        raise typer.Exit(1)


def _workload_jobs(path: Path, ops: list[str] | None, dtypes: list[str] | None) -> "list[Job]":
    from autoselect.tools.warming.jobs import parse_op
    from autoselect.tools.warming.workload import read_workload

    wanted_ops = {parse_op(name) for name in ops or []}
    wanted_dtypes = {parse_dtype(name) for name in dtypes or []}
    chosen = [
        job
        for job in read_workload(path)
        if (not ops or job.op in wanted_ops) and (not dtypes or job.dtype in wanted_dtypes)
    ]
    if not chosen:
        raise InputError(f"{path}: no row is left by --ops and --dtypes")
    return chosen


def command(
    context: typer.Context,
    workload: Annotated[
        Path | None, typer.Argument(help="CSV with op, dtype, shape; --ops and --dtypes filter it.")
    ] = None,
    ops: Ops = None,
    dtypes: Dtypes = None,
    shapes: Annotated[list[str] | None, typer.Option(help="Such as 4096x4096,1..512x768.")] = None,
    device: Annotated[str | None, typer.Option(help="npu, cuda, cpu, or npu:1.")] = None,
    imports: Imports = None,
    misses: Annotated[bool, typer.Option("--misses", help="What frozen mode missed.")] = False,
) -> None:
    """Tune ahead of time. `warm -- COMMAND` tunes whatever that program uses."""
    invocation: Invocation = context.obj
    cache = DiskCache(settings.current().cache_dir)
    if invocation.program is not None:
        if not invocation.program or len(invocation.arguments) > 1:
            raise InputError("write `autoselect warm -- COMMAND`, with a command and no options")
        cache.put({})
        _warm_program(invocation.program, cache)
        return
    if workload and shapes:
        raise InputError("a workload file has its own shapes; give it or --shapes, not both")
    if not watch.is_supervised():
        status = _supervise([sys.executable, "-m", "autoselect", *invocation.arguments])
        if status < 0:
            tell(f"warming was ended ({signal.strsignal(-status)}); run it again to resume")
        raise typer.Exit(1 if status < 0 else status)

    from autoselect.selection.store import ranks
    from autoselect.tools.warming import jobs, runner

    import_modules(imports)
    cache = DiskCache(settings.current().cache_dir)  # A module may have configured another.
    chosen_device = jobs.parse_device(device)
    wanted, skipped = jobs.from_misses(cache.all(Miss) if misses else [], chosen_device)
    if workload:
        wanted += _workload_jobs(workload, items(ops), items(dtypes))
    elif ops or dtypes or shapes or not misses:
        wanted += jobs.combinations(items(ops), items(dtypes), items(shapes), chosen_device)
    cache.put({})  # Warming into a cache that cannot keep it is a failed job.
    ranks.join_launched_job()
    is_first_rank = os.environ.get("RANK", "0") == "0"
    result = runner.run(wanted, chosen_device, show_progress=is_first_rank and bool(wanted))
    if is_first_rank and result.decisions:
        print(report.render(result.decisions, "table"), end="")
    for line in (*skipped, *result.failures, *([] if wanted or skipped else ["no misses"])):
        tell(line)
    unstored = [d for d in result.decisions if cache.get(Decision, d.id) is None]
    if unstored:
        tell(f"{len(unstored)} decisions were not stored")
    raise typer.Exit(1 if result.failures or unstored else 0)
