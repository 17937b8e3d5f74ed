"""The arrays in an `.npz`: their headers first, and never a pickle."""

import zipfile
from typing import IO, NamedTuple

import numpy as np

from fedjax_act.data.memory import allocate
from fedjax_act.errors import InputError

_BLOCK_BYTES = 2**24


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype


def array_names(archive: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_header(archive: zipfile.ZipFile, name: str) -> Header:
    with archive.open(f"{name}.npy") as member:
        return _header(member, name)


def read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        shape, fortran_order, dtype = _header(member, name)
        if dtype.kind not in "biuf":
            member.seek(0)
            try:
                return np.lib.format.read_array(member, allow_pickle=False)
            except ValueError:
                raise EOFError(f"{name} ends early") from None
        # Numbers go straight to where they stay, which may be a mapped file.
        array = allocate(shape[::-1] if fortran_order else shape, dtype)
        for start in range(0, array.nbytes, _BLOCK_BYTES):
            block = array.reshape(-1).view(np.uint8)[start : start + _BLOCK_BYTES]
            if len(content := member.read(len(block))) < len(block):
                raise EOFError(f"{name} ends early")
            block[:] = np.frombuffer(content, np.uint8)
        return array.T if fortran_order else array


def _header(member: IO[bytes], name: str) -> Header:
    try:
        first = np.lib.format.read_magic(member) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        header = Header(*read(member))
    except ValueError as error:
        raise zipfile.BadZipFile(f"{name}: {error}") from None
    if header.dtype.hasobject:
        raise InputError(
            f"{name} cannot be read: it holds pickled objects, which are never loaded. Save text "
            "with .astype(str), and images of mixed sizes as files in folders."
        )
    return header
