"""What the selector needs from the thing that it selects for: an op, a region or a kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from autoselect.backends.protocol import Device, LaunchSettings, LaunchSpace
from autoselect.core import settings
from autoselect.core.keys import Key
from autoselect.precision.verdict import Verdict
from autoselect.selection.recipe import Candidate
from autoselect.selection.search import SearchSpace
from autoselect.selection.store.decision import Decision, Miss

Runner = Callable[[], object]


@dataclass(frozen=True, eq=False)
class Built:
    """A candidate as code. It holds nothing of the call that it was built for."""

    candidate: Candidate
    #: Digests the generated code.
    code: str
    #: For the report.
    formula: str
    patch: str | None = field(default=None, kw_only=True)


SomeBuilt = TypeVar("SomeBuilt", bound=Built)


class Subject(ABC, Generic[SomeBuilt]):
    key: Key
    device: Device
    location: str | None = None
    launch_space: LaunchSpace = {}  # noqa: RUF012
    #: Why candidates cannot be timed here, if they cannot.
    untimed: str | None = None
    #: The caller's, until `release`.
    operands: Sequence[Any]

    @abstractmethod
    def prepare(self) -> tuple[int, ...]:
        """Makes what tuning needs and gives the shape that is timed. May raise PostponedError."""

    @abstractmethod
    def search_space(self) -> SearchSpace: ...

    @abstractmethod
    def build(self, candidates: Sequence[Candidate]) -> Sequence[SomeBuilt | Exception]:
        """A recipe may come from a file: one that does not fit gives an exception."""

    def machine_code(self, built: SomeBuilt, settings: LaunchSettings) -> str:
        """Compiles it, on any thread. Two candidates share this only if they are one program."""
        return built.code

    @abstractmethod
    def gate(self, built: SomeBuilt, settings: LaunchSettings) -> Verdict: ...

    @abstractmethod
    def confirm(self, built: SomeBuilt, settings: LaunchSettings) -> Verdict:
        """The last check, of the winner at the real shape and through the path that serves it."""

    def gate_invented(self, built: SomeBuilt, settings: LaunchSettings) -> Verdict:
        """Of a stored winner's own formulas. Unlike a variant, they come from the file itself."""
        return self.gate(built, settings)

    def gate_for_caller(self, built: SomeBuilt, settings: LaunchSettings) -> Verdict:
        """What is left to check of a winner that was chosen for another caller."""
        return Verdict(0.0)

    @abstractmethod
    def runner(self, built: SomeBuilt, settings: LaunchSettings) -> Runner:
        """One call through the path that serves it, on data that may be overwritten."""

    @abstractmethod
    def incumbent_runner(self) -> Runner: ...

    def dispatched_incumbent(self) -> Runner | None:
        """The incumbent as it runs once it has won, if reaching it is a real part of the cost."""
        return None

    def baselines(self, admitted: Collection[str]) -> dict[str, Runner]:
        """What people might call instead of the incumbent, without our dispatch."""
        return {}

    def launch_space_of(self, candidate: Candidate) -> LaunchSpace:
        return {} if candidate.is_implementation else self.launch_space

    def incumbent_error(self) -> float | None:
        return None

    def incumbent_code(self) -> str | None:
        """Its machine code, where that is known, so that a candidate equal to it is not raced."""
        return None

    def miss(self) -> Miss:
        key, tensors = self.key, [x for x in self.operands if isinstance(x, Tensor)]
        return Miss(
            *(key.id, key.subject, key.kind, key.dtype, tensors[0].device.type, key.tolerance),
            *(settings.current().shape_key, torch.get_num_threads()),
            shapes=tuple(tuple(x.shape) for x in tensors),
            strides=tuple(x.stride() for x in tensors),
        )

    def release(self) -> None:
        """A failure's traceback may outlive the call, and must not keep its tensors alive."""
        self.operands = ()


AnySubject = Subject[Any]


@dataclass(frozen=True)
class Choice:
    """A decision with its winner built. With none, the incumbent runs."""

    decision: Decision
    built: Any = None
