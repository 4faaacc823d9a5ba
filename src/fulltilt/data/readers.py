"""Chooses the reader for a file by its content."""

from pathlib import Path

from fulltilt.core.errors import InputError
from fulltilt.data import d3rlpy, hdf5
from fulltilt.data.log import Log

_REMEDY = "Give a d3rlpy v1 HDF5 file, or load the arrays and call Dataset.from_arrays."


def read(path: Path) -> Log:
    if not path.is_file():
        raise InputError(f"there is no such file. {_REMEDY}")
    if path.stat().st_size == 0:
        raise InputError("the file is empty. Save or download it again.")
    if hdf5.recognises(path):
        with hdf5.opened(path) as file:
            if d3rlpy.is_v1(file):
                return d3rlpy.read_v1(file)
    raise InputError(f"this is not a format that fulltilt reads. {_REMEDY}")
