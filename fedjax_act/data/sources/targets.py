"""Reading labels as the measurements that a regression predicts."""

import numpy as np

from fedjax_act.data.sources.labels import Where, as_number, map_distinct
from fedjax_act.errors import InputError

_LARGEST = 1e18  # Its square still fits a float32.


def as_targets(labels: np.ndarray, where: Where) -> np.ndarray:
    """Returns numbers, or text that spells them, as float32."""
    numbers = labels
    if labels.dtype.kind == "U":
        numbers = map_distinct(lambda text: float(as_number(text) or 0), labels)
        numbers[map_distinct(lambda text: as_number(text) is None, labels)] = np.nan
    is_usable = np.abs(numbers.astype(np.float64)) < _LARGEST
    if not is_usable.all():
        row = int(is_usable.argmin())
        raise InputError(
            f"{where(row)} has the label {labels[row].item()!r}, and a regression needs a plain "
            f"number below {_LARGEST:g}. Mend that sample or, for classes, leave --task out."
        )
    return numbers.astype(np.float32)
