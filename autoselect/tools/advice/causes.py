"""What in a kernel's source makes the compiler loop over elements, or pad a tile."""

import ast
from collections.abc import Iterator, Mapping, Sequence

from autoselect.kernel.term_reading import Access, Visit
from autoselect.kernel.terms import Term, parts

_PASSING_ON = ("add", "sub", "neg", "offset", "cast", "argument", "either", "carried", "unsure")


def terms_on(visits: Sequence[Visit], file: str, line: int) -> set[Term]:
    """Those of the expressions that cover a line."""
    own = (visit for visit in visits if visit.function.document.path == file)
    spanning = ((at, x) for visit in own for at, x in visit.of.items() if hasattr(at, "lineno"))
    return {term for at, term in spanning if at.lineno <= line <= (at.end_lineno or 0)}


def ranges_of(terms: set[Term]) -> set[Term]:
    """The `tl.arange`s that they are made from."""
    return {term for term in parts(terms) if term.op == "lanes"}


def follows_data(access: Access) -> bool:
    """Whether loaded values place its elements, so that no regular range could hold them."""
    loads = (term for term in parts([access.address]) if term.op == "load" and term.is_tile)
    return any(loads)


def _along_a_row(term: Term, op: str) -> Iterator[tuple[Term, list[Term]]]:
    """Each such step that runs along an address's last axis, with the scalars that multiply it."""
    tiles = [arg for arg in term.args if arg.is_tile]
    if term.op == op:
        yield term, []
    elif term.op == "mul" and len(tiles) == 1:
        scalars = [arg for arg in term.args if not arg.is_tile]
        yield from ((step, [*factors, *scalars]) for step, factors in _along_a_row(tiles[0], op))
    elif term.op in _PASSING_ON or (term.op == "shaped" and str(term.value).endswith(":")):
        yield from (found for tile in tiles for found in _along_a_row(tile, op))


def _is_one(factor: Term, constants: Mapping[str, object], unknown_strides: int = 0) -> bool:
    if factor.op in ("named", "argument", "cast"):
        return _is_one(factor.args[0], constants, unknown_strides)
    if factor.op != "parameter":
        return factor.literal == 1
    name = str(factor.value)
    return constants.get(name, unknown_strides * ("stride" in name.lower())) == 1


def flat_index(
    visits: Sequence[Visit], access: Access, constants: Mapping[str, object]
) -> Term | None:
    """A regular range that `//` and `%` take apart into rows, and columns that lie together."""
    terms = (term for visit in visits for term in visit.of.values())
    divided = {term.args[0] for term in terms if term.op == "div" and term.args[0].is_regular}
    for remainder, factors in _along_a_row(access.address, "mod"):
        if remainder.args[0] in divided and all(_is_one(each, constants) for each in factors):
            return remainder.args[0]
    return None


def strided(
    visits: Sequence[Visit], constants: Mapping[str, object]
) -> Iterator[tuple[Visit, Access]]:
    """The loads and stores whose elements lie apart. A stride that nobody states may well be 1."""
    for visit in visits:
        for access in visit.accesses:
            factors = (f for _, each in _along_a_row(access.address, "lanes") for f in each)
            if not all(_is_one(factor, constants, unknown_strides=1) for factor in factors):
                yield visit, access


def splits(visits: Sequence[Visit]) -> Iterator[tuple[Visit, ast.Call]]:
    for visit in visits:
        calls = (n for n in ast.walk(visit.function.definition) if isinstance(n, ast.Call))
        yield from ((visit, call) for call in calls if getattr(call.func, "attr", "") == "split")
