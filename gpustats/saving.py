"""Keeping models and results in files. docs/scaling.md describes the format."""

import contextlib
import json
import os
import secrets
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpustats import distributions, gp
from gpustats._format import VERSION, Decoder, Encoder, Lender, MissingModelError
from gpustats._runtime import checks
from gpustats._version import __version__

_HEADER = "gpustats"


def save(path: str | os.PathLike[str], value: Any) -> None:
    """Write a model, a fit or another result as an ``.npz`` file, with no pickle inside.

    The file appears whole or not at all, and opens in every later release, with or without a GPU.

    Parameters
    ----------
    path : str or path
        It is used as it is: no suffix is added.
    value : object
        Or a dict, list or tuple of such, of arrays, and of numbers and strings.

    Examples
    --------
    >>> import tempfile, gpustats
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/prior.npz", gpustats.gp.RBF(2.0))
    ...     load(f"{folder}/prior.npz")
    RBF(lengthscale=2, variance=1)
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is of type {type(path).__name__}; call save(path, value).")
    encoder = Encoder()
    header = {"format": VERSION, "writer": __version__, "value": encoder.encode(value, "value")}
    arrays: dict[str, Any] = {_HEADER: np.frombuffer(json.dumps(header).encode(), np.uint8)}
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot save {path}: there is no folder {target.parent}.")
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            np.savez(file, **arrays | encoder.arrays)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(
    path: str | os.PathLike[str],
    *,
    model: Lender | Sequence[Lender] | None = None,
    classes: Iterable[type[gp.Covariance | distributions.Distribution]] = (),
) -> Any:
    """Read what `save` wrote. All arrays come back as NumPy's, and no code from the file is run.

    Parameters
    ----------
    path : str or path
    model : smc.Model, kalman.Model or infer.Model, optional
        A file cannot hold the functions of a model of your own. This one lends them, and the
        file gives the parameters. A list lends one of each kind.
    classes : list of subclasses of gp.Covariance or distributions.Distribution
        Likewise for covariances and distributions of your own. They are matched by name.

    Returns
    -------
    object

    Raises
    ------
    ValueError
        If the file is damaged, is not one of ours, or needs a later release.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(f"{folder}/run.npz", {"rates": np.array([1.0, 2.0]), "seed": 7})
    ...     load(f"{folder}/run.npz")
    {'rates': array([1., 2.]), 'seed': 7}
    """
    lenders = model if isinstance(model, list | tuple) else [model] * (model is not None)
    for lender in lenders:
        checks.require_type(
            lender, "model", Lender, "an smc.Model, a kalman.Model or an infer.Model"
        )
    if len(by_kind := {type(lender): lender for lender in lenders}) < len(lenders):
        raise ValueError("model has two of one kind; save their results in separate files.")
    lent = checks.as_list(classes)
    bases = gp.Covariance, distributions.Distribution
    if not all(isinstance(kind, type) and issubclass(kind, bases) for kind in lent):
        raise TypeError(
            f"classes is {classes!r}; pass a list of subclasses of gp.Covariance or Distribution."
        )
    header, arrays = _read(path)
    if header["format"] > VERSION:
        raise ValueError(
            f"{path} is in format {header['format']}, from gpustats {header.get('writer')}. This "
            f"release reads up to format {VERSION}: upgrade gpustats."
        )
    try:
        return Decoder(
            arrays, by_kind, {kind.__name__: kind for kind in lent}, header["format"]
        ).decode(header["value"])
    except MissingModelError as error:
        raise ValueError(f"{path} {error}") from None
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its contents do not fit its format.") from error


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    foreign = ValueError(f"{path} was not written by gpustats.save.")
    with open(path, "rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise foreign
        try:
            with zipfile.ZipFile(file) as archive:
                if (name := archive.testzip()) is not None:
                    raise zipfile.BadZipFile(f"{name} fails its checksum")
                if f"{_HEADER}.npy" not in archive.namelist():
                    raise foreign
                arrays = {
                    name.removesuffix(".npy"): np.lib.format.read_array(
                        archive.open(name), allow_pickle=False
                    )
                    for name in archive.namelist()
                }
            header = json.loads(arrays.pop(_HEADER).tobytes())
            return header | {"format": int(header["format"])}, arrays
        except MemoryError:
            raise
        except Exception as error:  # A broken archive can fail in many ways.
            if error is foreign:
                raise
            raise ValueError(f"{path} is damaged or cut short ({error}).") from error
