"""Judges a formula with no device, at the worst that its instructions are allowed to give."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from autoselect.backends.instructions import InstructionSet
from autoselect.core.dtypes import FLOATS
from autoselect.formula import tree
from autoselect.formula.evaluation import evaluate, ideal_step
from autoselect.formula.tree import Node
from autoselect.precision.values import ValueOracle
from autoselect.precision.verdict import Verdict, worst_of


def _flushed(values: Tensor) -> Tensor:
    return torch.where(values.abs() < FLOATS["float32"].smallest_normal, values * 0, values)


def _step(
    instructions: InstructionSet, off: Node | None, sign: int, node: Node, *args: Tensor
) -> Tensor:
    """The step `off` errs by all that it may, in the direction of `sign`."""
    approximation = instructions.approximations.get(node.op)
    if approximation is None:
        return ideal_step(node, *args)  # type: ignore[no-any-return]
    given = [_flushed(arg) for arg in args] if approximation.flushes_subnormals else args
    if node.op == "exp":  # Such a device has only exp2, and rounds the product.
        result = torch.exp2(given[0] * math.log2(math.e))
    else:
        result = ideal_step(node, *given)
    result = _flushed(result) if approximation.flushes_subnormals else result
    if node is not off:
        return result
    error = (result.double().abs() * approximation.relative).clamp(min=approximation.absolute)
    return torch.where(result.isfinite(), result + sign * error, result).float()


def emulate(formula: Node, operands: Sequence[Tensor], instructions: InstructionSet) -> Tensor:
    """With each instruction correctly rounded, but flushing subnormals if it does."""
    return evaluate(formula, operands, step=partial(_step, instructions, None, 0))


def _contracted(formula: Node) -> Node:
    """With each product fused into the sum that takes it, as a compiler may do."""

    def fuse(node: Node) -> Node:
        if node.op not in ("add", "sub") or node.dtype != "float32":
            return node
        first, second = node.args
        if first.op == "mul":
            return tree.apply("fma", *first.args, second if node.op == "add" else -second)
        if second.op == "mul":
            a, b = second.args
            return tree.apply("fma", a if node.op == "add" else -a, b, first)
        return node

    return tree.transform(formula, fuse)


def _at_error_bounds(
    formula: Node, operands: Sequence[Tensor], instructions: InstructionSet, usual: Tensor
) -> list[Tensor]:
    """The lowest and the highest result, with the effects of all its steps' errors added up."""

    def distance(node: Node, sign: int) -> Tensor:
        off = evaluate(formula, operands, step=partial(_step, instructions, node, sign))
        return (off - usual).abs().nan_to_num(0, 0, 0).float()

    approximate = [node for node in tree.walk(formula) if node.op in instructions.approximations]
    moves = [torch.maximum(distance(node, -1), distance(node, 1)) for node in approximate]
    if not moves:
        return []
    spread = torch.stack(moves).sum(0)
    return [torch.where(spread > 0, usual + sign * spread, usual) for sign in (-1, 1)]


def _verdicts(
    formula: Node,
    oracle: ValueOracle,
    instructions: InstructionSet,
    finish: Callable[[Tensor], Tensor],
) -> Iterator[Verdict]:
    operands = oracle.operands
    usual = emulate(formula, operands, instructions)
    yield oracle.judge([finish(usual)])
    if instructions.has_multiply_add and (fused := _contracted(formula)) is not formula:
        yield oracle.judge([finish(emulate(fused, operands, instructions))])
    # The original is exact only where these same instructions are, so that is not asked again.
    for extreme in _at_error_bounds(formula, operands, instructions, usual):
        verdict = oracle.judge_apart_from_exactness(finish(extreme))
        reason = verdict.reason and f"{verdict.reason}, at the instructions' error bounds"
        yield replace(verdict, reason=reason)


def judge_emulated(
    formula: Node,
    oracle: ValueOracle,
    instructions: InstructionSet,
    excuse: Callable[[Tensor], Tensor] = lambda result: result,
) -> Verdict:
    """The first failure, or else the worst error. Results are rounded to the oracle's dtype."""
    dtype, verdicts = getattr(torch, oracle.dtype), []
    for verdict in _verdicts(formula, oracle, instructions, lambda y: excuse(y.to(dtype))):
        if not verdict.passed:
            return verdict
        verdicts.append(verdict)
    return worst_of(verdicts)
