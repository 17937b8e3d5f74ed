"""Sets that tensorflow-datasets has prepared, read from the disk alone and without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_act.data.dataset import Dataset
from fedjax_act.data.memory import check_fits
from fedjax_act.data.sources.arrays import read_column
from fedjax_act.data.sources.assemble import Part, assemble
from fedjax_act.data.sources.decoding import decoders
from fedjax_act.data.sources.image_file import Encoded
from fedjax_act.data.sources.labels import natural_order, some
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import choose_splits, name_splits
from fedjax_act.errors import InputError


def load_tfds(name: str, reading: Reading) -> Dataset:
    """`name` is NAME, NAME/CONFIG, or either with :VERSION."""
    folder = _locate(name, reading.data_dir)
    try:
        import tensorflow_datasets as tfds  # Slow to import.
    except ImportError:
        raise InputError('it needs tensorflow-datasets: pip install ".[tfds]"') from None
    try:
        # By its folder, because a builder found by name may look for the set online.
        builder: Any = tfds.builder_from_directory(folder)
        info = builder.info
        image = _feature(info, tfds.features.Image, "image")
        label = _feature(info, tfds.features.ClassLabel, "label")
        splits = list(name_splits(list(info.splits)).values()) or list(info.splits)
        _check_size(info, splits, info.features[image].shape, reading.image_size)
        examples = {split: list(_examples(builder, split)) for split in splits}
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Its readers raise many kinds.
        cause = str(error).partition("\n")[0]
        raise InputError(f"{folder} is damaged ({cause}). Prepare it again.") from None
    columns = {split: _column(own, label) for split, own in examples.items()}
    labels = {split: own for split, own in columns.items() if own is not None and own.min() >= 0}
    chosen = choose_splits({split: labels.get(split) for split in splits}, reading)
    files = [
        [Encoded(f"image {n} of {split}", each[image][0]) for n, each in enumerate(examples[split])]
        for split in chosen.values()
    ]
    parts = {
        role: Part(
            labels=labels[split],
            where=f"example {{}} of {split}".format,
            owners=_column(examples[split], "client_id"),
            read=read,
        )
        for (role, split), read in zip(chosen.items(), decoders(files, reading), strict=True)
    }
    return assemble(parts, info.features[label].names, reading)


def _locate(name: str, data_dir: Path | None) -> Path:
    root = data_dir or Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")).expanduser()
    path, _, version = name.partition(":")
    found = [
        file.parent
        for depth in ("*", "*/*")
        for file in (root / path).glob(f"{depth}/features.json")
        if version in ("", file.parent.name) and "incomplete" not in file.parent.name
    ]
    if not found:
        raise InputError(
            f"it is not prepared in {root}, and nothing is downloaded for it. Name its folder "
            f"with --data-dir, or where TensorFlow is installed, run: tfds build {name}"
        )
    if len(configs := sorted({folder.parent.name for folder in found})) > 1:
        raise InputError(f"it has the configs {some(configs, 10)}. Name one: tfds:{path}/CONFIG")
    return max(found, key=lambda folder: natural_order(folder.name))


def _feature(info: Any, kind: type, usual: str) -> str:
    found = [name for name, feature in info.features.items() if isinstance(feature, kind)]
    for name in (*(info.supervised_keys or ()), usual, *(found if len(found) == 1 else ())):
        if name in found:
            return name
    raise InputError(f"it needs one {usual} feature, and has {some(found) or 'none'}.")


def _check_size(info: Any, splits: list[str], shape: tuple[Any, ...], size: int | None) -> None:
    count = sum(info.splits[split].num_examples for split in splits)
    height, width, channels = (side or 1 for side in ((size, size, shape[2]) if size else shape))
    stored = sum(info.splits[split].num_bytes for split in splits)
    check_fits(stored + count * height * width * channels, f"its {count:,} images")


def _examples(builder: Any, split: str) -> Iterator[dict[str, list[Any]]]:
    """Each feature's stored values. Images stay encoded."""
    from tensorflow_datasets.proto import tf_example_pb2

    count, files = 0, builder.info.splits[split].filepaths
    kind = builder.info.file_format.value if builder.info.file_format else "tfrecord"
    if kind == "tfrecord":
        records = (record for file in files for record in _tfrecords(Path(file)))
    else:
        source = builder.as_data_source(split).data_source
        records = (source[row] for row in range(len(source)))
    for record in records:
        features = tf_example_pb2.Example.FromString(record).features.feature  # type: ignore
        yield {k: list(getattr(v, v.WhichOneof("kind")).value) for k, v in features.items()}
        count += 1
    if count != builder.info.splits[split].num_examples:
        raise EOFError(f"{split} has {count} of {builder.info.splits[split].num_examples} examples")


def _tfrecords(path: Path) -> Iterator[bytes]:
    """The library reads these only through TensorFlow. Each is framed by a length and checksums."""
    with path.open("rb") as file:
        while frame := file.read(12):
            length = min(struct.unpack("<QI", frame)[0], path.stat().st_size)
            if len(record := file.read(length + 4)) < length + 4:
                raise EOFError(f"{path.name} ends early")
            yield record[:-4]


def _column(examples: list[dict[str, list[Any]]], feature: str) -> np.ndarray | None:
    if not examples or feature not in examples[0]:
        return None
    return read_column(feature, np.array([example[feature] for example in examples]), len(examples))
