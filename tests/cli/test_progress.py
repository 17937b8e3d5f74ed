from types import SimpleNamespace

import pytest

from fedjax_act.tasks.scores import Score
from fedjax_act.training.progress import RoundDisplay

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_shows_the_accuracy_and_the_time_left(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TTY_INTERACTIVE", terminal)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("TERM", "xterm")
    line = {"round": 1, "seconds": 360.0, "train_loss": 1.5, "test_accuracy": 0.25}
    progress = SimpleNamespace(round=0, config={"rounds": 11, "timing": "none"}, metrics=line)
    display = RoundDisplay(Score("accuracy", higher_is_better=True, percent=True))
    for hook in (display.on_start, display.on_record, display.on_end):
        hook(progress)
    output = capsys.readouterr().out
    assert "loss 1.5, accuracy 25.0%, 1:00:0" in output
    assert ("━" in output) == (terminal == "1")
