"""The secret from which a private run draws its noise and cohorts, and the file that keeps it."""

import os
import secrets
from pathlib import Path

import numpy as np

from fedjax_act.errors import InputError
from fedjax_act.storage.run_folder import SECRET, write_atomically

_BYTES = 32


def new_secret() -> np.ndarray:
    return _as_words(secrets.token_bytes(_BYTES))


def write_secret(folder: Path, secret: np.ndarray) -> None:
    """Only the file's owner can read it, from its first byte on."""
    path = folder / SECRET
    write_atomically(path, f"{secret.astype('<u4').tobytes().hex()}\n".encode(), mode=0o600)
    if os.name == "posix" and path.stat().st_mode & 0o077:
        path.unlink()
        raise OSError(f"Others could read {path}, as on any such disk. Name another --out.")


def read_secret(folder: Path) -> np.ndarray:
    path = folder / SECRET
    try:
        content = bytes.fromhex(path.read_text())
    except OSError as error:
        problem = error.strerror
    except ValueError:
        problem = "It is damaged"
    else:
        if len(content) == _BYTES:
            return _as_words(content)
        problem = "It is damaged"
    raise InputError(
        f"{path}: {problem}. The run's noise and cohorts follow it, so put it back to continue."
    )


def _as_words(content: bytes) -> np.ndarray:
    return np.frombuffer(content, "<u4").astype(np.uint32)
