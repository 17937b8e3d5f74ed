"""How a source is to be read, and where its reader sends what the user should know."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from fedjax_act.errors import InputError

Notify: TypeAlias = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """`load_dataset` describes these. `source` is what the messages call the data.

    Attributes:
        private: Whether the result's form, and each client's samples, must not depend on any other
            client's values.
        lenient: Whether to read doubtful data without refusing it, for a run that began so.
    """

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

    @property
    def states_classes(self) -> bool:
        """Whether the classes are given, and so are not the labels that happen to be present."""
        return bool(self.classes) or self.private

    def note(self, news: str) -> None:
        self.notify(f"{self.source}: {news}")

    def refuse(self, message: str) -> None:
        """It refuses doubtful data. Under `lenient` it returns, and the reader goes on."""
        if not self.lenient:
            raise InputError(message)
