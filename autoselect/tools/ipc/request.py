"""What the command asks of each process, through its environment."""

import json
import os
from typing import Any, NamedTuple

_VARIABLE = "AUTOSELECT_RUN"


class Request(NamedTuple):
    #: Where the ledgers go: of what was selected, and with `--record` of every launch.
    calls_folder: str | None = None
    launches_folder: str | None = None
    packages: tuple[str, ...] = ()
    #: The decorator's, for the modules that the program calls. None leaves those alone.
    options: dict[str, Any] | None = None

    def to_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(self)}


# As it was when this was imported: a program may clear its environment later.
GIVEN = Request(*json.loads(os.environ.get(_VARIABLE, "[]")))
