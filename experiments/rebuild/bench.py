"""The table of what `fedjax-act bench` measured on an H100."""

from typing import Any

from experiments.rebuild.runs import Results, Rows

_SETTINGS = {
    "client_chunk": "Chunk {}",
    "convolution": "Convolution `{}`",
    "command_buffers": "Command buffers `{}`",
    "runs_at_once": "{} runs at once",
}


def speeds(results: Results) -> Rows:
    """A row for each departure from the first trial, which has the defaults."""
    trials = results.json("bench-h100")["trials"]

    def words(trial: dict[str, Any]) -> str:
        changed = [name for name in _SETTINGS if trial[name] != trials[0][name]]
        return ", ".join(_SETTINGS[name].format(trial[name]) for name in changed) or "The defaults"

    speed = {(words(t), t["precision"]): f"{t['images_per_second']:,.0f}" for t in trials}
    settings, precisions = (list(dict.fromkeys(part)) for part in zip(*speed, strict=True))
    rows = [[row, *(speed.get((row, each), "") for each in precisions)] for row in settings]
    return [["Images a second", *precisions], *rows]
