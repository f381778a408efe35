"""What `advise` is asked, and what it answers. These cross between processes."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from autoselect.backends.instructions import A3, NVIDIA, InstructionSet
from autoselect.core.tolerance import Tolerance
from autoselect.kernel.document import Span
from autoselect.kernel.rewrites import Substitution
from autoselect.kernel.sites import Spot
from autoselect.precision.demands import Demand, Unstated
from autoselect.selection.recipe import Candidate, Origin, Pick
from autoselect.tools.advice.launches import Launch, LaunchCall
from autoselect.tools.advice.stated import Stated

Kind = Literal["unsafe", "buffer", "recompile", "scalar", "structure", "faster"]
#: In the order of their weight.
KINDS: tuple[Kind, ...] = ("unsafe", "buffer", "recompile", "scalar", "structure", "faster")


@dataclass(frozen=True)
class Request:
    #: For floats whose dtype nothing states.
    dtype: str
    tolerance: str | Tolerance
    given: Stated
    has_compiler: bool
    lists_all: bool
    #: Whether the user gave `dtype`. Otherwise it is a guess.
    states_dtype: bool = False
    target: Literal["a3", "sm_90"] = "a3"
    #: By a kernel's file and name. They take the place of the launches in the source.
    recorded: dict[tuple[str, str], list[Launch]] = field(default_factory=dict)
    #: In the copy for one kernel: its launches in other files than its own.
    calls_elsewhere: tuple[LaunchCall, ...] = ()

    @property
    def instructions(self) -> InstructionSet:
        return A3 if self.target == "a3" else NVIDIA


class Address(NamedTuple):
    """A site, in terms that another process can find it by."""

    file: str
    span: Span
    name: str

    @classmethod
    def of(cls, site: Spot) -> "Address":
        return cls(site.document.path, site.span, site.name)


class Use(NamedTuple):
    """Of a site, by one kernel."""

    rules: Demand
    #: Whether its operands are of the types that its other forms are for.
    suits_other_forms: bool
    #: The guesses at its operands, and at where its value goes.
    guessed_operands: frozenset[Unstated]
    guessed_destinations: frozenset[Unstated]
    #: The arguments that it is stored through.
    outputs: frozenset[str] = frozenset()


class Passed(NamedTuple):
    """A passage's other form, and the guessed types that it suits one kernel by."""

    text: str
    guesses: frozenset[Unstated]


@dataclass(frozen=True)
class Finding:
    kind: Kind
    file: str
    line: int
    message: str
    #: Orders the findings of one kind.
    size: float = 0
    picks: dict[Address, Substitution] = field(default_factory=dict)
    #: The promise that the line must make before the picks may be applied.
    condition: str | None = None
    #: Whether the picks have earned a place in a patch.
    is_proven: bool = False
    is_minor: bool = False
    #: The steps or instructions that it concerns, in all programs of all launches.
    work: float = 0
    kernel: str | None = None
    #: Whether the picks give the very same bits, wherever those go.
    is_exact: bool = False
    #: The guessed types that must be stated before the picks may be applied.
    guesses: frozenset[Unstated] = frozenset()

    #: The scalars whose values must be stated first.
    unstated: frozenset[Unstated] = frozenset()
    #: Code of a better shape, for a finding that has no patch.
    sketch: str | None = None
    #: Whether `--check` fails on it, unless it is minor.
    fails_check: bool = False
    #: A kernel's findings with one cause are told as one, under the first.
    cause: str | None = None

    @property
    def origin(self) -> Origin | None:
        picks = (Pick(each.variant, form=each.form) for each in self.picks.values())
        return Candidate(tuple(picks)).origin if self.picks else None

    @property
    def needs(self) -> list[str]:
        valued = {scalar.name for scalar in self.unstated}  # A value states a type too.
        guesses = {guess for guess in self.guesses if guess.name not in valued}
        return sorted({guess.flag for guess in guesses | self.unstated}, reverse=True)

    @property
    def has_patch(self) -> bool:
        return self.is_proven and not self.condition and not self.needs


@dataclass(frozen=True)
class Alternative:
    """`admitted_by` is the profile under which an unsafe one would pass, if there is one."""

    variant: str
    formula: str
    is_safe: bool
    reason: str | None
    admitted_by: str | None
    published_gain: str | None
    instructions: str | None


@dataclass(frozen=True)
class SiteReport:
    file: str
    line: int
    op: str
    text: str
    dtype: str
    dtype_is_assumed: bool
    #: A step that only an exact form may feed.
    feeds: str | None
    instructions: str | None
    alternatives: list[Alternative]


@dataclass(frozen=True)
class Count:
    """The instructions in a kernel's main loop, or with no loop in all of it."""

    #: The guessed constants that tell it from the kernel's other counts.
    case: dict[str, str]
    is_main_loop: bool
    before: int
    #: With every change that needs no further promise or value.
    after: int


@dataclass(frozen=True)
class KernelReport:
    file: str
    name: str
    line: int
    compiled: bool
    reason: str | None
    #: Each guess, by the name that `--arg` takes.
    assumed: dict[str, str] = field(default_factory=dict)
    #: On a GPU, for each set of arguments that it was compiled with.
    counts: list[Count] = field(default_factory=list)
    #: Why it does not compile, if no guess of ours is to blame. `--check` fails on it.
    fault: str | None = None


@dataclass
class Advice:
    kernels: list[KernelReport] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    sites: list[SiteReport] = field(default_factory=list)
    #: Variants that some kernel gains nothing by, or with None, sites that it must keep.
    vetoes: set[tuple[Address, str | None]] = field(default_factory=set)
    uses: dict[Address, Use] = field(default_factory=dict)
    #: By each function that was reached, the passages' texts that suit its types there.
    passages: dict[Address, dict[Address, Passed]] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
