"""Agreement between the ranks of a torch.distributed job, through its key-value store.

There is no collective, so a rank never waits for another. The first decision offered for a key
is the one that all adopt.
"""

import json
import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from autoselect.core.errors import summary, warn_once
from autoselect.core.keys import Key
from autoselect.selection.store.decision import Decision
from autoselect.selection.store.privacy import shareable
from autoselect.selection.store.records import from_json, to_json

Answer = TypeVar("Answer")

WAIT_S = 5.0
JOIN_WAIT_S = 120.0
_NO_DECISION = "none"

_joined: list[Any] = []
_given_up_on: list[Any] = []


def join_launched_job() -> None:
    """For a process that torchrun started, but that has no process group."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and "MASTER_ADDR" in os.environ:
        from torch.distributed.rendezvous import rendezvous

        store, _, _ = next(rendezvous("env://", timeout=timedelta(seconds=JOIN_WAIT_S)))
        _joined.append(store)


def job_store() -> Any:
    store = _joined[0] if _joined else None
    if dist.is_available() and dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
    return None if any(store is failed for failed in _given_up_on) else store


def _ask(request: Callable[[Any], Answer]) -> Answer | None:
    store = job_store()
    if store is None:
        return None
    answers: list[Answer | Exception] = []

    def ask() -> None:
        try:
            answers.append(request(store))
        except Exception as error:
            answers.append(error)

    # The store's own timeout is half an hour, and belongs to the user's job.
    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(WAIT_S)
    answer = answers[0] if answers else TimeoutError(f"no answer in {WAIT_S:g} s")
    if isinstance(answer, Exception):
        _given_up_on.append(store)
        warn_once("ranks", f"the job's store failed, so this rank decides alone: {summary(answer)}")
        return None
    return answer


def _decision(text: bytes) -> Decision:
    return from_json(Decision, json.loads(text))


def adopted(key: Key) -> Decision | None:
    def request(store: Any) -> Decision | None:
        # A swap that never matches only reads. `get` would wait, and torch_npu's `check` raises.
        text = store.compare_set(f"autoselect/{key.id}", _NO_DECISION, _NO_DECISION)
        return None if text in (b"", _NO_DECISION.encode()) else _decision(text)

    return _ask(request)


def offer(decision: Decision) -> Decision:
    """The job's decision for this key: `decision`, unless another rank was first."""

    def request(store: Any) -> Decision:
        text = json.dumps(to_json(shareable(decision)))
        return _decision(store.compare_set(f"autoselect/{decision.id}", "", text))

    return _ask(request) or decision


def claim(key: Key) -> bool:
    """Whether warming this key falls to this rank. It does where there is no job."""
    grouped = dist.is_available() and dist.is_initialized()
    rank = str(dist.get_rank()) if grouped else os.environ.get("RANK", "0")
    owner = _ask(lambda store: store.compare_set(f"autoselect/claim/{key.id}", "", rank))
    return owner is None or owner.decode() == rank
