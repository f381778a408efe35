"""Compiling one kernel for the target: with which arguments, and with which edits."""

import itertools
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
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
from autoselect.tools.advice import branches, stated
from autoselect.tools.advice.arguments import Arguments, Guess, complete
from autoselect.tools.advice.files import reread
from autoselect.tools.advice.findings import Request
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

    def _guesses(self, known: Stated, branch: Stated) -> Iterator[Arguments]:
        """Smaller tiles and narrower floats come later, for when the first do not compile."""
        sizes = _SIZES_OF_MATRICES if self.usage.has_matrices else _SIZES_OF_ROWS
        dtype, tried = self._request.dtype, []
        narrower = ["bfloat16"] if dtype == "float32" else ["float32"]
        for each, size in itertools.product([dtype, *narrower], sizes):
            arguments = complete(self.usage, known, Guess(size, each, branch))
            if arguments not in tried:
                tried.append(arguments)
                yield arguments

    def _first_that_compiles(
        self, known: Stated, branch: Stated, done: list[Arguments]
    ) -> Trial | None:
        for arguments in self._guesses(known, branch):
            if arguments in done or self._has_timed_out:
                return None
            done.append(arguments)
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

    def run(self) -> tuple[list[Trial], list[Trial]]:
        """Those that advice is drawn from, and one for each further autotune configuration."""
        kernel, given = self.kernel, self._request.given
        launches = stated.from_launches(kernel) or [{}]
        usual, done = stated.from_signature(kernel), list[Arguments]()
        main: list[Trial] = []
        further: list[Trial] = []
        for configuration in stated.from_autotune(kernel) or [{}]:
            knowns = [usual | launch | configuration | given for launch in launches]
            cases = [
                (k, b) for k in knowns for b in branches.cases(kernel.definition, self.usage, k)
            ]
            if main and self._request.target != "a3":
                break  # The further ones only show whether a tile fits the A3's buffer.
            found = [
                self._first_that_compiles(*case, done)
                for case in cases[: 1 if main else _MAX_TRIALS]
            ]
            if not main and not any(found):  # Its flags may exclude each other.
                unset: Stated = dict.fromkeys(self.usage.flags, False)
                found = [self._first_that_compiles(knowns[0], unset, done)]
            (further if main else main).extend(filter(None, found))
        return main, further
