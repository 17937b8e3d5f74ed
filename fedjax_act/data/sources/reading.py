"""How a source is to be read, and where its reader sends what the user should know."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

Notify: TypeAlias = Callable[[str], None]

WARNING = "Warning: "  # starts the news that the data may have been misread


@dataclass(frozen=True, kw_only=True)
class Reading:
    """`load_dataset` describes these. `source` is what the messages call the data."""

    source: str
    notify: Notify
    data_dir: Path | None = None
    image_size: int | None = None
    layout: str | None = None
    sample_shape: str | None = None
    input_columns: tuple[str, ...] = ()
    label_column: str | None = None
    client_column: str | None = None
    split_column: str | None = None
    validation: float = 0.0
    classes: tuple[str, ...] = ()
    input_range: tuple[float, ...] = ()
    private: bool = False
    lenient: bool = False

    def note(self, news: str) -> None:
        self.notify(f"{self.source}: {news}")

    def warn(self, doubt: str) -> None:
        self.notify(f"{WARNING}{self.source}: {doubt}")
