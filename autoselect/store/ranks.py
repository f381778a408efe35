"""Agreement between the ranks of a torch.distributed job, through its key-value store.

There is no collective, so a rank never waits for another. The first decision offered for a key
is the one that all adopt.
"""

import json
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from autoselect.errors import summary
from autoselect.notices import warn_once
from autoselect.store.decision import Decision, Key
from autoselect.store.records import from_json, to_json

WAIT_S = 5.0

_given_up_on: list[Any] = []


def job_store() -> Any:
    if not (dist.is_available() and dist.is_initialized()):
        return None
    store = dist.distributed_c10d._get_default_store()
    return None if store in _given_up_on else store


def _ask(request: Callable[[Any], bytes | None]) -> Decision | None:
    store = job_store()
    if store is None:
        return None
    answers: list[Decision | Exception | None] = []

    def ask() -> None:
        try:
            text = request(store)
            answers.append(from_json(Decision, json.loads(text)) if text else None)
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


def adopted(key: Key) -> Decision | None:
    name = f"autoselect/{key.id}"
    return _ask(lambda store: store.get(name) if store.check([name]) else None)


def offer(decision: Decision) -> Decision:
    """The job's decision for this key: `decision`, unless another rank was first."""
    text = json.dumps(to_json(decision))
    return _ask(lambda store: store.compare_set(f"autoselect/{decision.id}", "", text)) or decision
