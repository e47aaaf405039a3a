"""Short reprs: small arrays are spelled out, and large ones give their shape."""

import textwrap
from typing import Any

import numpy as np

from gpustats._runtime import keys
from gpustats._runtime.arrays import to_host

_MOST_ENTRIES, _MOST_ITEMS = 12, 8
_WIDTH = 88


class Items:
    """Keys or names, of which a repr shows the first and the last."""

    def __init__(self, items: np.ndarray) -> None:
        self._items = items

    @classmethod
    def of(cls, items: Any) -> "Items | None":
        return None if items is None else cls(np.asarray(items))

    def __repr__(self) -> str:
        flat = self._items.reshape(-1)
        words = [*map(keys.spelled, flat if len(flat) <= _MOST_ITEMS else flat[[0, 1, 2, -1]])]
        if len(flat) > _MOST_ITEMS:
            words.insert(-1, "...")
        return f"[{', '.join(words)}]" if self._items.ndim else words[0]


def spell(value: Any) -> str:
    if isinstance(value, dict):
        return _enclosed("{", [f"{name!r}: {spell(entry)}" for name, entry in value.items()], "}")
    if not hasattr(value, "ndim") and not isinstance(value, float):
        return repr(value)
    if np.ndim(value) and value.dtype.kind == "U":
        counted = zip(*np.unique(value, return_counts=True), strict=True)
        return f"<{', '.join(f'{count:,} {word}' for word, count in counted)}>"
    if getattr(value, "size", 1) > _MOST_ENTRIES:
        return f"<{value.shape} {value.dtype}>"
    array = np.asarray(to_host(value))
    digits: Any = {"float_kind": ("{:.4g}" if array.ndim else "{:.6g}").format, "bool": str}
    return " ".join(np.array2string(array, separator=", ", formatter=digits).split())


def record(kind: type, fields: dict[str, Any]) -> str:
    """With the family's name, and without the fields that are None."""
    entries = [f"{name}={spell(value)}" for name, value in fields.items() if value is not None]
    package, _, module = kind.__module__.partition(".")
    family = module.partition(".")[0] + "." if package == "gpustats" and module[0] != "_" else ""
    return _enclosed(f"{family}{kind.__name__}(", entries, ")")


def _enclosed(opening: str, entries: list[str], closing: str) -> str:
    line = opening + ", ".join(entries) + closing
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    return "\n".join([opening, *(textwrap.indent(f"{e},", "    ") for e in entries), closing])
