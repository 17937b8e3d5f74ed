"""Results that are written as they come, so that a command that was stopped goes on from there."""

import hashlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Saved:
    """A JSON file of results by name, under the conditions in which all of them were measured."""

    def __init__(self, path: Path, **conditions: Any) -> None:
        self._path, self._conditions = path, conditions
        self.results: dict[str, Any] = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            found = json.loads(path.read_text())
            for name, value in conditions.items():
                if found.get(name) != value:
                    sys.exit(
                        f"{path} was measured with {name} {found.get(name)!r}, and now it is "
                        f"{value!r}. Remove that file, or give another --out."
                    )
            self.results = found["results"]

    def get(self, name: str, measure: Callable[[], Any]) -> Any:
        """Returns the saved result, or else measures and saves it."""
        if name not in self.results:
            self.put(name, measure())
        return self.results[name]

    def put(self, name: str, result: Any) -> None:
        self.results[name] = result
        content = self._conditions | {"results": self.results}
        unfinished = self._path.with_suffix(".unfinished")
        unfinished.write_text(json.dumps(content, indent=1) + "\n")
        unfinished.replace(self._path)


def code_checksum() -> str:
    """Returns a checksum of the package's source, so that no file mixes two versions' results."""
    package = Path(__file__).parents[2] / "fedjax_act"
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".cc", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]
