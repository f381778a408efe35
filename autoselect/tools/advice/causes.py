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


def flat_index(visits: Sequence[Visit], access: Access) -> Term | None:
    """A regular range that its address takes apart into rows and columns, by `//` and `%`."""

    def dividends(terms: set[Term], *ops: str) -> set[Term]:
        steps = (term for term in terms if term.op in ops)
        return {s.args[0] for s in steps if s.args[0].is_tile and s.args[0].is_regular}

    everything = {term for visit in visits for term in visit.of.values()}
    own = dividends(parts([access.address], opaque=("load",)), "div", "mod")
    return next(iter(own & dividends(everything, "div") & dividends(everything, "mod")), None)


def _steps_along_a_row(term: Term) -> Iterator[list[Term]]:
    """For each range that runs along an address's last axis, the scalars that multiply it."""
    tiles = [arg for arg in term.args if arg.is_tile]
    if term.op == "lanes":
        yield []
    elif term.op == "mul" and len(tiles) == 1:
        scalars = [arg for arg in term.args if not arg.is_tile]
        yield from ([*factors, *scalars] for factors in _steps_along_a_row(tiles[0]))
    elif term.op in _PASSING_ON or (term.op == "shaped" and str(term.value).endswith(":")):
        yield from (factors for tile in tiles for factors in _steps_along_a_row(tile))


def strided(
    visits: Sequence[Visit], constants: Mapping[str, object]
) -> Iterator[tuple[Visit, Access]]:
    """The loads and stores whose elements lie apart along their last axis."""

    def is_one(factor: Term) -> bool:
        if factor.op in ("named", "argument", "cast"):
            return is_one(factor.args[0])
        return (
            constants.get(str(factor.value)) if factor.op == "parameter" else factor.literal
        ) == 1

    for visit in visits:
        for access in visit.accesses:
            if not all(all(map(is_one, each)) for each in _steps_along_a_row(access.address)):
                yield visit, access


def splits(visits: Sequence[Visit]) -> Iterator[tuple[Visit, ast.Call]]:
    for visit in visits:
        calls = (n for n in ast.walk(visit.function.definition) if isinstance(n, ast.Call))
        yield from ((visit, call) for call in calls if getattr(call.func, "attr", "") == "split")
