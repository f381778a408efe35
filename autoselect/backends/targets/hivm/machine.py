"""Steps through a compiled kernel, one program of its grid after another."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from autoselect.backends.layout import row_major_strides
from autoselect.backends.npu import UNIFIED_BUFFER_KIB
from autoselect.backends.targets.hivm import library, scalars
from autoselect.backends.targets.hivm.memory import Memory, Memref, memref_types
from autoselect.backends.targets.hivm.syntax import Entry, Operation, read_entry
from autoselect.core.errors import UnsupportedError


@functools.cache
def _bracketed(text: str) -> list[list[str]]:
    return [re.findall(r"[^,\s]+", inside) for inside in re.findall(r"\[([^][]*)\]", text)]


class _Core:
    """One vector core, running one program."""

    def __init__(self, entry: Entry, arguments: dict[str, Any], program: int) -> None:
        self._entry, self._values, self._program = entry, dict(arguments), program
        # NaN in every float type, so that reading what was never written shows.
        stale = torch.full((UNIFIED_BUFFER_KIB * 1024,), 0xFF, dtype=torch.uint8, device="cpu")
        self._buffer = Memory("the Unified Buffer", stale.untyped_storage())

    def run(self, block: Sequence[Operation]) -> list[Any]:
        """Gives what the block yields."""
        for operation in block:
            if operation.name == "scf.for":
                results = self._loop(operation)
            else:
                operands = [self._values[name] for name in operation.operands]
                if operation.name == "scf.yield":
                    return operands
                results = self._step(operation, operands)
            self._values.update(zip(operation.results, results, strict=False))
        return []

    def _loop(self, loop: Operation) -> list[Any]:
        counter, *names = loop.operands
        bounds, carried = names[:3], names[3::2]
        values = [self._values[name] for name in names[4::2]]
        for step in range(*(self._values[name] for name in bounds)):
            self._values.update(zip([counter, *carried], [step, *values], strict=True))
            values = self.run(loop.blocks[0])
        return values

    def _step(self, operation: Operation, operands: list[Any]) -> list[Any]:
        dialect, _, name = operation.name.rpartition(".")
        if dialect in ("arith", "math"):
            return [scalars.arithmetic(operation, operands)]
        if dialect == "memref":
            return self._view(name, operation, operands)
        if dialect == "affine":
            symbols, source = self._entry.maps[operation.text.partition("(")[0]]
            results = scalars.affine(source, dict(zip(symbols, operands, strict=True)))
            return [max(results) if name == "max" else min(results)]
        if name == "call":
            library.routine(operation.text[1:].partition("(")[0])(*operands)
            return []
        if operation.name == "scf.if":
            branches = [*operation.blocks, []]
            return self.run(branches[0] if operands[0] else branches[1])
        if name == "get_block_idx":
            return [self._program]
        if name == "pointer_cast":
            [(shape, dtype)] = memref_types(operation.types)
            dynamic = iter(operands[1:])
            sizes = tuple(next(dynamic) if size is None else size for size in shape)
            return [Memref(self._buffer, operands[0], dtype, sizes, row_major_strides(sizes))]
        if operation.name == "hivm.hir.bitcast":
            return [replace(operands[0], dtype=memref_types(operation.types)[-1][1])]
        raise UnsupportedError(f"the compiled program uses {operation.name}")

    def _view(self, name: str, operation: Operation, operands: list[Any]) -> list[Any]:
        if name == "cast":
            return operands
        source: Memref = operands[1] if name == "store" else operands[0]
        lists = [
            tuple(self._values[word] if word.startswith("%") else int(word) for word in words)
            for words in _bracketed(operation.text)
        ]
        if name == "load":
            value = source.element(lists[0]).read().clone()
            return [value if value.is_floating_point() else int(value)]
        if name == "store":
            source.element(lists[0]).write(torch.as_tensor(operands[0], device="cpu"))
            return []
        if name == "reinterpret_cast":
            return [replace(source, offset=lists[0][0], sizes=lists[1], strides=lists[2])]
        if name == "subview":
            return [source.window(*lists).without_ones(memref_types(operation.types)[-1][0])]
        if name == "collapse_shape":
            return [source.merged([group for group in lists if group])]
        if name == "expand_shape":
            return [source.split([group for group in lists[:-1] if group], lists[-1])]
        if name == "extract_strided_metadata":
            return [source, source.offset, *source.sizes, *source.strides]
        raise UnsupportedError(f"the compiled program uses {operation.name}")


def _argument(position: int, kind: str, given: Any) -> Any:
    if not kind.startswith("memref"):
        return scalars.typed(given, re.split(r"\W", kind)[0])
    start = int(given.storage_offset()) * given.element_size()
    memory = Memory(f"argument {position}", given.untyped_storage(), start)
    return Memref(memory, start, memref_types(kind)[0][1], (given.numel(),), (1,))


class Kernel:
    """Running raises UnsupportedError at an operation that is not known here."""

    def __init__(self, hivm: str) -> None:
        self._entry = read_entry(hivm)

    def run_program(self, program: int, grid: Sequence[int], *arguments: Any) -> None:
        """`arguments` are CPU tensors and numbers, without any that were compiled in."""
        declared = enumerate(zip(self._entry.parameters.items(), [*arguments, *grid], strict=True))
        values = {name: _argument(k, kind, given) for k, ((name, kind), given) in declared}
        _Core(self._entry, values, program).run(self._entry.body)

    def launch(self, grid: Sequence[int], *arguments: Any) -> None:
        for program in range(math.prod(grid)):
            self.run_program(program, grid, *arguments)
