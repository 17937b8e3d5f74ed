"""Which reader a path of the user's needs. Each is imported only then, since they are slow to."""

import os
from importlib.util import find_spec
from pathlib import Path

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.sources import idx
from fedjax_act.data.sources.labels import natural_order
from fedjax_act.data.sources.reading import Reading
from fedjax_act.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
COLUMN_OPTIONS = ("input_columns", "label_column", "client_column", "split_column")
FOLDER_OPTIONS = ("layout", "sample_shape", *COLUMN_OPTIONS)


def load_folder(root: Path, reading: Reading) -> Dataset:
    from fedjax_act.data.sources.folders import load_folders
    from fedjax_act.data.sources.leaf import find_leaf_files, load_leaf

    if idx.holds_idx(root):
        _takes_only(reading, "IDX files")
        return idx.load_other_idx(root, reading)
    if files := find_leaf_files(root):
        _takes_only(reading, "LEAF's files", "sample_shape")
        return load_leaf(files, reading)
    if tables := _tables_in(root):
        _takes_only(reading, "tables", "sample_shape", *COLUMN_OPTIONS)
        return load_table(root, reading, tables)
    _takes_only(reading, "images", "layout", "sample_shape")
    return load_folders(root, reading)


def load_table(path: Path, reading: Reading, files: list[Path] | None = None) -> Dataset:
    if not find_spec("pyarrow"):
        raise InputError('a table needs pyarrow: pip install ".[tables]"')
    from fedjax_act.data.sources import table

    return table.load_table(path, files or [path], reading)


def _tables_in(root: Path) -> list[Path]:
    """Its Parquet files, or else its CSV files, unless it has an image."""
    from fedjax_act.data.sources.folders import image_suffixes

    found: list[Path] = []
    for folder, children, names in os.walk(root):
        if linked := [name for name in children if Path(folder, name).is_symlink()]:
            names = [*names, *(file.name for file in Path(folder, linked[0]).glob("**/*"))]
        children[:] = [name for name in children if name[0] not in "._"]
        files = [Path(folder, name) for name in names if name[0] not in "._"]
        if any(file.suffix.lower() in image_suffixes() for file in files):
            return []
        found += [file for file in files if file.suffix.lower() in TABLE_SUFFIXES and file.exists()]
    parquet = [file for file in found if file.suffix.lower() == ".parquet"]
    return sorted(parquet or found, key=lambda file: natural_order(str(file)))


def _takes_only(reading: Reading, contents: str, *options: str) -> None:
    for name in FOLDER_OPTIONS:
        if getattr(reading, name) and name not in options:
            fix = "Leave it out"
            if name in COLUMN_OPTIONS:
                fix += ", or give the table's own file as --dataset"
            reading.refuse(f"it holds {contents}, which take no --{name.replace('_', '-')}. {fix}.")
