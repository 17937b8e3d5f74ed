"""Choosing the chunk and the runs at once, and shrinking them until the round fits."""

from dataclasses import replace
from types import SimpleNamespace

import flax.linen as nn
import jax
import pytest

import fedjax_act as fa
from fedjax_act.config.assembly import resolve_parts
from fedjax_act.config.config import Config
from fedjax_act.config.form import Form
from fedjax_act.config.settle import resolve
from fedjax_act.config.trials import MethodTraits
from fedjax_act.config.user_code import UserCode
from fedjax_act.nn.cost import Cost
from fedjax_act.storage.lock import lock_unused
from fedjax_act.training import compiled as compiling
from fedjax_act.training import tuning
from fedjax_act.training.active_run import Run
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.loop import train
from tests.runs import assert_same_run, read

CONVNET4 = Cost(parameters=587_850, features=393_226, operations=0)


@pytest.mark.parametrize(
    ("backend", "devices", "options", "chunk", "runs"),
    [
        ("gpu", 1, {}, 20, 1),  # 21 clients keep it busy.
        ("gpu", 4, {}, 5, 4),
        ("gpu", 1, {"participation": 1}, 20, 1),
        ("gpu", 1, {"client_chunk": 7}, 7, 3),
        ("cpu", 1, {}, 1, 1),
    ],
)
def test_what_keeps_a_device_busy(monkeypatch, backend, devices, options, chunk, runs):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    config = resolve(Config(**options))
    parts = resolve_parts(config, Form((32, 32, 3), classes=10, outputs=10), UserCode())
    dataset = fa.Dataset(train={}, test={}, class_names=())
    traits = MethodTraits(CONVNET4.parameters, 0, 0, 0, personal=False, whole_batch=False)
    chosen = tuning.tune(parts, dataset, CONVNET4, traits, devices)
    assert (chosen.client_chunk, tuning.wanted_runs(config, CONVNET4, chosen)) == (chunk, runs)


@pytest.mark.parametrize(
    ("memory", "runs", "given", "expected"),
    [
        (1000, 8, None, (20, 4)),  # 750 are free, and a run takes 1300 / 8.
        (200, 8, None, (20, 1)),
        (1000, 1, None, (7, 1)),  # 450 are left for temporaries, of which a client takes 50.
        (1000, None, None, (7, None)),
        (100, 1, None, (1, 1)),
        (1000, None, 20, None),
    ],
)
def test_runs_shrink_before_the_chunk_and_what_was_given_never_does(memory, runs, given, expected):
    figures = SimpleNamespace(temp_size_in_bytes=1000, output_size_in_bytes=100)
    fit = tuning.fit_of(SimpleNamespace(memory_analysis=lambda: figures), 100, memory)
    start = tuning.Tuning(client_chunk=20, micro_batch_size=64, eval_batch_size=64)
    smaller = tuning.shrink(Config(client_chunk=given), start, 1, runs, fit)
    assert (smaller and (smaller[0].client_chunk, smaller[1])) == expected


@pytest.fixture
def two_runs(stripes, tmp_path, monkeypatch):
    """They start side by side with two clients each, as on an accelerator."""
    monkeypatch.setattr(tuning, "_room", lambda *_: 2)
    config = Config(dataset=str(stripes), model=f"{__file__}:Linear", crop_padding=0, rounds=2)
    dataset = fa.load_dataset(stripes)

    def train_both(name, runs_at_once=None, **options):
        built = [build_experiment(replace(config, seed=n, **options), dataset) for n in range(2)]
        news, folders = [], [tmp_path / name / str(n) for n in range(2)]
        compiled = CompiledRound(built[0], 2, runs_at_once, news.append)
        pairs = zip(built, folders, strict=True)
        train(compiled, (Run(each, compiled, lock_unused(folder)) for each, folder in pairs))
        return folders, news

    return train_both


class Linear(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(x.reshape(len(x), -1))


def out_of_memory_beyond(monkeypatch, most):
    real = CompiledRound._round_and_arguments

    def round_and_arguments(self, runs):
        def fail(*_):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GiB.")

        is_too_large = self.runs_at_once * self.tuning.client_chunk > most
        return (fail, ()) if is_too_large else real(self, runs)

    monkeypatch.setattr(CompiledRound, "_round_and_arguments", round_and_arguments)


def test_a_round_that_does_not_fit_shrinks_and_gives_the_same_runs(two_runs, monkeypatch):
    roomy, news = two_runs("roomy")
    assert (news, read(roomy[0], "config.json")["device"]["client_chunk"]) == ([], 2)
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "device_memory", lambda: 10_000)
        by_figures = two_runs("by figures")
    out_of_memory_beyond(monkeypatch, 1)
    for folders, news in (by_figures, two_runs("by failing")):
        assert news == [
            "To fit the memory: --client-chunk=2 --runs-at-once=1",
            "To fit the memory: --client-chunk=1",
        ]
        for folder, reference in zip(folders, roomy, strict=True):
            assert read(folder, "config.json")["device"]["client_chunk"] == 1
            assert_same_run(folder, reference, 2e-5)


def test_what_cannot_shrink_fails_and_names_the_flags(two_runs, monkeypatch):
    out_of_memory_beyond(monkeypatch, 1)
    folders, news = two_runs("fixed", runs_at_once=2, client_chunk=2)
    summary = read(folders[1], "summary.json")
    assert (summary["status"], news) == ("failed", [])
    assert "9 GiB. Lower --runs-at-once in a sweep, --client-chunk" in summary["reason"]
