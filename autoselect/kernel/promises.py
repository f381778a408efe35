"""What a line's comment promises of its values. Some forms are right only under such a promise."""

import ast
import re

from autoselect.kernel.document import Document
from autoselect.precision.sites import MODERATE, NO_NAN

FITS_INT32, FITS_24_BITS = "fits-int32", "fits-24-bits"
CONDITIONS = {
    NO_NAN: "no NaN comes here",
    FITS_INT32: "every integer on this line fits int32",
    FITS_24_BITS: "every integer on this line is below 2^24 in size, as the A3 divides in float32",
    MODERATE: "no factor or divisor here is beyond 2^±40, other than 0 and inf",
}
_WORDS = re.compile(r"\bautoselect:\s*([\w-]+(?:\s*,\s*[\w-]+)*)", re.IGNORECASE)


def words_in(comment: str) -> set[str]:
    listed = ",".join(_WORDS.findall(comment)).lower().replace("_", "-")
    return set(re.findall(r"[\w-]+", listed))


def made_for(statement: ast.stmt, document: Document) -> frozenset[str]:
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
    words = {word for line in lines for word in words_in(document.comments.get(line, ""))}
    implied = {FITS_INT32} if FITS_24_BITS in words else set()
    return frozenset(words & CONDITIONS.keys() | implied)
