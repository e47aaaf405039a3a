"""Calling a user's function on traced values, and explaining what it could not do with them."""

import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from gpustats._compiler.tape import Tape, Untraceable
from gpustats._compiler.values import STACK_INSTEAD, UNSUPPORTED, USE_RNG

_NOT_THEIRS = tuple(
    f"{Path(str(file)).parent}{os.sep}"
    for file in (np.__file__, scipy.__file__, Path(__file__).parent)
)

# Phrases in the errors of Python and NumPy, and what they mean for a traced function.
_SIGNS = {
    **dict.fromkeys(
        ("'Traced'", "not have enough dimensions"),
        "This is one number. In a model, declare a vector or a matrix with shapes=.",
    ),
    **dict.fromkeys(
        ("ufunc", "dtype('O')", "used as indices"),
        f"This function is not supported. {UNSUPPORTED} {STACK_INSTEAD} {USE_RNG}",
    ),
}


def call_traced(function: Callable[..., Any], tape: Tape, *arguments: Any) -> Any:
    """Calls the function. If it cannot be traced, the error shows the user's line."""
    tape.complaint = ""
    try:
        return function(*arguments)
    except (TypeError, ValueError, IndexError) as error:
        complaint = str(error) if isinstance(error, Untraceable) else tape.complaint
        complaint = complaint or next(
            (own for sign, own in _SIGNS.items() if sign in str(error)), ""
        )
        if not complaint:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [
            f
            for f in frames
            if not f.filename.startswith(_NOT_THEIRS) and not f.filename.endswith(".pyx")
        ]
        frame = (theirs or frames)[-1]
        where = f'"{frame.filename}", line {frame.lineno}, in {frame.name}'
        raise TypeError(f"Cannot trace {where}:\n    {frame.line}\n{complaint}") from None
