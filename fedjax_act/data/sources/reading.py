"""How a source is to be read, and where its reader sends what the user should know."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from fedjax_act.data.strata import CLASSES, LabelKind
from fedjax_act.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".data", ".parquet")
TABLE_OPTIONS = (
    *("sample_shape", "header", "input_columns", "categories"),
    *("label_column", "client_column", "split_column", "text_column"),
)
TEXT_OPTIONS = ("tokenizer", "max_tokens", "vocabulary")
USUAL_VOCABULARY = 4000
FOLDER_OPTIONS = ("layout", *TABLE_OPTIONS)

Notify: TypeAlias = Callable[[str], None]
Reader: TypeAlias = Callable[[np.ndarray], np.ndarray]  # from rising row numbers to their samples


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Holds the checked options of `load_dataset`, which describes them.

    Attributes:
        source: What the messages call the data.
        labels: What the task takes the labels for.
        init: The source of the run's first weights, whose tokeniser suits them.
        follows_seed: Whether `holdout_seed` is a run's own seed, which other runs do not share.
        private: Whether the result's form, and each client's samples, must not depend on any other
            client's values.
    """

    source: str
    notify: Notify
    data_dir: Path | None = None
    image_size: int | None = None
    layout: str | None = None
    sample_shape: str | None = None
    header: bool | None = None
    input_columns: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    label_column: str | None = None
    client_column: str | None = None
    split_column: str | None = None
    text_column: str | None = None
    tokenizer: str | None = None
    init: str | None = None
    max_tokens: int | None = None
    vocabulary: int = USUAL_VOCABULARY
    labels: LabelKind = CLASSES
    validation: float = 0.0
    holdout_seed: int = 0
    follows_seed: bool = False
    classes: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    input_range: tuple[float, ...] = ()
    private: bool = False
    lenient: bool = False

    def validates(self, has_clients: bool) -> bool:
        """Tells whether a validation split that the source brings is to be used."""
        return bool(self.validation) or (has_clients and not self.lenient)

    def note(self, news: str) -> None:
        self.notify(f"{self.source}: {news}")

    def refuse_unless_lenient(self, message: str) -> None:
        if not self.lenient:
            raise InputError(message)
