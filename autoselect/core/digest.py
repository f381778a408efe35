"""Short, stable names for content."""

import hashlib
import json


def digest(*parts: object) -> str:
    """`parts` must be JSON values, so that every process and release gets the same answer."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]
