"""Compiling one kernel for the target: with which arguments, and with which edits."""

import itertools
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from autoselect.backends.npu import ascend_library_function
from autoselect.backends.targets import a3, sm90, work
from autoselect.core import triton_internals
from autoselect.core.errors import CompileError, summary
from autoselect.kernel import replacement, signatures
from autoselect.kernel.document import Document
from autoselect.kernel.functions import Function, reachable
from autoselect.kernel.rewrites import Rewrite, Substitution
from autoselect.kernel.signatures import Signature
from autoselect.kernel.sites import Spot
from autoselect.tools.advice import branches, launch_calls, stated
from autoselect.tools.advice.arguments import Arguments, Guess, complete
from autoselect.tools.advice.files import reread
from autoselect.tools.advice.findings import Request
from autoselect.tools.advice.launches import Launch, programs_run
from autoselect.tools.advice.rebuilding import Builder
from autoselect.tools.advice.stated import Stated
from autoselect.tools.advice.usage import Usage

_MAX_TRIALS = 5
_SIZES_OF_ROWS, _SIZES_OF_MATRICES = (1024, 64, 16), (64, 32, 16)


@dataclass(frozen=True)
class Trial:
    """The kernel, compiled with one set of arguments. Its loops name real files."""

    arguments: Arguments
    compiled: a3.Compiled | sm90.Compiled
    work: work.Work
    #: The signatures of the sites that these arguments reach.
    seen: dict[Spot, set[Signature]] = field(default_factory=dict)


class Trials:
    def __init__(self, kernel: Function, request: Request) -> None:
        self.kernel, self.usage, self._request = kernel, Usage(kernel), request
        #: Of the names outside the kernel.
        self.guesses: dict[str, str] = {}
        #: Why some arguments did not compile, with those.
        self.failures: list[tuple[Arguments, str]] = []
        self._has_timed_out = False
        #: What has been tried, each with the guess that it was made by.
        self._tried: list[tuple[Arguments, Guess]] = []

    def _jit(self, rewrites: Mapping[Document, Rewrite]) -> tuple[Any, Builder]:
        source = reread(self.kernel, rewrites)
        imports = (pair for rewrite in rewrites.values() for pair in rewrite.imports.items())
        builder = Builder(self._request.given, {n: x for n, x in imports if not isinstance(x, str)})
        jit = builder.jit(source)
        self.guesses |= builder.guesses
        return jit, builder

    @staticmethod
    def _for_triton(arguments: Arguments, builder: Builder) -> tuple[dict[str, str], Stated]:
        types = {name: str(each) for name, each in arguments.types.items()}
        return types, {name: builder.real(value) for name, value in arguments.constants.items()}

    def _launch(self, arguments: Arguments, builder: Builder) -> sm90.Launch:
        """Tensors are aligned, and sizes and strides mostly are."""
        types, constants = self._for_triton(arguments, builder)
        aligned = {name for name, each in types.items() if re.fullmatch(r"\*.*|[iu](32|64)", each)}
        self.guesses |= {n: str(v) for n, v in sm90.OPTIONS.items() if n not in arguments.options}
        options = sm90.OPTIONS | arguments.options
        return sm90.Launch(types, constants, aligned - arguments.unaligned, options)

    def compile(self, arguments: Arguments, picks: Mapping[Spot, Substitution]) -> Trial:
        """Raises CompileError."""
        functions = reachable(self.kernel)
        jit, builder = self._jit(replacement.rewrite(functions, picks, ascend_library_function))
        if self._request.target == "sm_90":
            on_gpu = sm90.compile_kernel(jit, self._launch(arguments, builder))
            return Trial(arguments, on_gpu, on_gpu.work)
        types, constants = self._for_triton(arguments, builder)
        compiled = a3.compile_kernel(jit, types, constants, arguments.multibuffer)
        return Trial(arguments, compiled, work.count(compiled.hivm, builder.files))

    def observe(self, trial: Trial, sites: list[Spot]) -> None:
        def trace(rewrites: Mapping[Document, Rewrite]) -> None:
            jit, builder = self._jit(rewrites)
            given = self._for_triton(trial.arguments, builder)
            # The sites before a failure have reported, and the rest are left alone.
            with suppress(Exception):
                if self._request.target == "sm_90":
                    sm90.run_front_end(jit, self._launch(trial.arguments, builder))
                else:
                    triton_internals.ascend_front_end(jit, *given, a3.ARCHITECTURE)

        trial.seen.update(signatures.observe(sites, trace) if sites else {})

    def _guesses(self, launch: Launch, branch: Stated) -> Iterator[tuple[Arguments, Guess]]:
        """Smaller tiles and other types come later, for when the first do not compile."""
        sizes = _SIZES_OF_MATRICES if self.usage.has_matrices else _SIZES_OF_ROWS
        dtype, tried = self._request.dtype, []
        narrower = ["bfloat16"] if dtype == "float32" else ["float32"]
        guesses = [Guess(n, each, branch) for each in (dtype, *narrower) for n in sizes]
        for guess in (*guesses, Guess(sizes[0], dtype, branch, integers="*i64")):
            arguments = complete(self.usage, launch.stated, guess, launch.unvalued)
            if arguments not in tried:
                tried.append(arguments)
                yield arguments, guess

    def _program(self, arguments: Arguments) -> str:
        """Equal for those that compile alike. It is text, since 5 equals 5.0."""
        on_gpu = sorted(arguments.options.items()), sorted(arguments.unaligned)
        options = arguments.multibuffer if self._request.target == "a3" else on_gpu
        return repr((arguments.types, arguments.constants, options))

    def _identity(self, arguments: Arguments) -> tuple[str, frozenset[str]]:
        """A tile that is stated can give a finding that the same tile, guessed, cannot."""
        return self._program(arguments), frozenset(arguments.guessed & self.usage.sizes)

    def _first_that_compiles(self, launch: Launch, branch: Stated) -> Trial | None:
        for arguments, guess in self._guesses(launch, branch):
            done = (self._identity(earlier) for earlier, _ in self._tried)
            if self._identity(arguments) in done or self._has_timed_out:
                return None
            self._tried.append((arguments, guess))
            try:
                return self.compile(arguments, {})
            except CompileError as error:
                self.failures.append((arguments, str(error) + self._place_of(error)))
                self._has_timed_out = isinstance(error.__cause__, subprocess.TimeoutExpired)
            except Exception as error:  # Triton refuses the function itself.
                self.failures.append((arguments, summary(error)))
        return None

    def _place_of(self, error: CompileError) -> str:
        source = triton_internals.failing_line(error.__cause__)
        return f", at `{source[:80]}`" if source else ""

    def launches(self) -> list[list[Launch]]:
        """For each configuration, each with the defaults, the annotations and `--arg`."""
        kernel, request = self.kernel, self._request

        def whole(launch: Launch, configuration: Stated) -> Launch:
            usual = {n: v for n, v in self.usage.defaults.items() if n not in launch.unvalued}
            known = usual | self.usage.annotated | launch.stated | configuration | request.given
            unvalued = {n: number for n, number in launch.unvalued.items() if n not in known}
            return replace(launch, stated=known, unvalued=unvalued)

        if recorded := launch_calls.recorded(kernel, request):
            busiest_first = sorted(recorded, key=lambda launch: -programs_run([launch]))
            return [[whole(launch, {}) for launch in busiest_first]]
        found = [
            launch for call in launch_calls.calls_of(kernel, request) for launch in call.launches
        ]
        return [
            launch_calls.distinct(whole(launch, configuration) for launch in found or [Launch({})])
            for configuration in stated.from_autotune(kernel) or [{}]
        ]

    def _cases(self, launches: list[Launch]) -> Iterator[tuple[Launch, Stated]]:
        """Each launch that differs gets a turn before any gets a second setting of its flags."""
        different: dict[object, Launch] = {}
        for launch in launches:
            first, _ = next(self._guesses(launch, {}))
            key = self._program(first), frozenset(first.guessed & self.usage.constexprs)
            different.setdefault(key, launch)
        settings = [
            [(launch, b) for b in branches.cases(self.kernel.definition, self.usage, launch.stated)]
            for launch in itertools.islice(different.values(), _MAX_TRIALS)
        ]
        return (case for turn in itertools.zip_longest(*settings) for case in turn if case)

    def _attach(self, launches: list[Launch]) -> None:
        """Each launch joins the arguments that it compiles to, with its own guesses."""
        for arguments, guess in self._tried:
            flags = {n: v for n, v in arguments.constants.items() if n in self.usage.flags}
            alike = replace(guess, branch=guess.branch | flags)
            identity, guessed = self._identity(arguments), set[str]()
            for launch in launches:
                own = complete(self.usage, launch.stated, alike, launch.unvalued)
                if self._program(own) == self._program(arguments):
                    arguments.launches.append(launch)
                    guessed |= own.guessed if self._identity(own) == identity else set()
            arguments.guessed |= guessed

    def run(self) -> tuple[list[Trial], list[Trial]]:
        """Those that advice is drawn from, and one for each further autotune configuration."""
        main: list[Trial] = []
        further: list[Trial] = []
        by_configuration = self.launches()
        for launches in by_configuration:
            if main and self._request.target != "a3":
                break  # The further ones only show whether a tile fits the A3's buffer.
            cases = itertools.islice(self._cases(launches), 1 if main else _MAX_TRIALS)
            found = [self._first_that_compiles(*case) for case in cases]
            if not main and not any(found):  # Its flags may exclude each other.
                unset: Stated = dict.fromkeys(self.usage.flags, False)
                found = [self._first_that_compiles(launches[0], unset)]
            (further if main else main).extend(filter(None, found))
        self._attach([launch for launches in by_configuration for launch in launches])
        return main, further
