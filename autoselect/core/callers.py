"""Where in the user's program a call comes from."""

import sys
import traceback
from pathlib import Path

import torch

OUR_FOLDER = f"{Path(__file__).parents[1]}/"
LIBRARIES = (f"{Path(torch.__file__).parent}/", OUR_FOLDER)


def users_line() -> str | None:
    """The innermost line on the stack that is neither torch's nor ours."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        file = frame.f_code.co_filename
        if not file.startswith((*LIBRARIES, "<eval_with_key>")):
            return f"{file}:{line}"
    return None
