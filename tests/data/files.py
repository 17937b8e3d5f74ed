"""Small files for the readers' tests, and the fix that a refusal names."""

import csv
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import fedjax_act as fa


def load(source, **options):
    return fa.load_dataset(source, notify=len, **options)


def refusal(source, match, **options):
    """It returns the arguments that the message offers."""
    with pytest.raises(fa.InputError, match=match) as raised:
        load(source, **options)
    return dict(re.findall(r'(\w+)="(.*?)"', str(raised.value)))


def features(count, columns=3):
    return np.random.default_rng(0).normal(size=(count, columns)).round(3)


def write_csv(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return path


def labelled_csv(path, labels, **columns):
    mass, speed = features(len(labels), 2).T
    return write_csv(path, mass=mass, speed=speed, label=labels, **columns)


def write_parquet(path, labels, names=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    described = {"info": {"features": {"label": {"names": names}}}}
    metadata = {"huggingface": json.dumps(described)} if names else None
    mass, speed = features(len(labels), 2).T
    pq.write_table(
        pa.table({"mass": mass, "speed": speed, "label": labels}, metadata=metadata), path
    )


def write_leaf(root, x, y):
    data = {"al": {"x": np.asarray(x).tolist(), "y": np.asarray(y).tolist()}}
    (root / "all_data").mkdir()
    (root / "all_data/a.json").write_text(json.dumps({"users": ["al"], "user_data": data}))
    return root


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
