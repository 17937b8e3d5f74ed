import gc
import logging
import threading
import time
from dataclasses import replace

import jax
import jax.extend.core
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.config import Config
from fedjax_act.config.hyperparameters import TRACED_OPTIONS, structure_of
from fedjax_act.config.presets import PRESETS
from fedjax_act.storage.lock import lock_unused
from fedjax_act.training.active_run import Run
from fedjax_act.training.callbacks import check_callbacks
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from fedjax_act.training.loop import train
from fedjax_act.training.run_cost import count_run_cost


@pytest.fixture
def experiment(stripes):
    small = Config(dataset=str(stripes), model="convnet3", width=2, crop_padding=1, local_epochs=1)
    return lambda **changes: build_experiment(replace(small, **changes), fa.load_dataset(stripes))


def test_later_rounds_neither_compile_nor_hold_more_memory(experiment, tmp_path, caplog):
    built = experiment(clients=500, participation=0.02, rounds=51, lr_milestones=(3, 20))
    live_bytes, compilations = {}, {}

    def observe(progress):
        line = progress.metrics
        if line["round"] in (1, 5, 50):
            time.sleep(0.2)  # The round ahead ends.
            gc.collect()
            live_bytes[line["round"]] = sum(array.nbytes for array in jax.live_arrays())
            compilations[line["round"]] = caplog.text.count("Compiling")

    gc.collect()
    before = sum(array.nbytes for array in jax.live_arrays())
    with caplog.at_level(logging.DEBUG, "jax._src.interpreters.pxla"):
        compiled = CompiledRound(built)
        train(
            compiled,
            [Run(built, compiled, lock_unused(tmp_path), callbacks=check_callbacks(observe))],
        )
    assert live_bytes[50] - before == pytest.approx(live_bytes[5] - before, rel=0.05)
    assert 0 < compilations[1] == compilations[50]


class RaisesInRound2(fa.Callback):
    def __init__(self, error):
        self.error = error

    def on_record(self, progress):
        if progress.round == 2:
            raise self.error


def test_a_failure_is_recorded_and_stops_no_other_run(experiment, tmp_path):
    built = experiment(rounds=5)
    compiled = CompiledRound(built)
    failing = Run(
        built,
        compiled,
        lock_unused(tmp_path / "a"),
        callbacks=[RaisesInRound2(OSError("disk full"))],
    )
    train(compiled, [failing, Run(built, compiled, lock_unused(tmp_path / "b"))])
    failed, other = fa.load_run(tmp_path / "a"), fa.load_run(tmp_path / "b")
    assert (failed.summary["status"], failed.summary["rounds"], failed.round) == ("failed", 2, 2)
    assert "disk full" in failed.summary["reason"]
    assert (other.summary["status"], other.round) == ("finished", 5)


def test_the_next_round_does_not_wait_for_a_rounds_metrics(experiment, tmp_path, monkeypatch):
    built, begun = experiment(rounds=5), threading.Semaphore(0)
    compiled = CompiledRound(built)
    run, train_round, fetch = (
        Run(built, compiled, lock_unused(tmp_path)),
        compiled.train_round,
        compiled.fetch,
    )

    def fetch_metrics_once_the_next_has_begun(tree):
        if isinstance(tree, tuple) and run.rounds_done < 4:
            assert all(begun.acquire(timeout=60) for _ in range(1 + (run.rounds_done == 0)))
        return fetch(tree)

    monkeypatch.setattr(
        compiled, "train_round", lambda lanes: begun.release() or train_round(lanes)
    )
    monkeypatch.setattr(compiled, "fetch", fetch_metrics_once_the_next_has_begun)
    train(compiled, [run])
    assert (run.status, run.rounds_done) == ("finished", 5)
    assert not begun.acquire(blocking=False)  # None is trained beyond the last.


def test_an_exit_as_ray_raises_on_sigterm_saves_first(experiment, tmp_path):
    built = experiment(rounds=5)
    compiled = CompiledRound(built)
    with pytest.raises(SystemExit):
        train(
            compiled,
            [
                Run(
                    built,
                    compiled,
                    lock_unused(tmp_path),
                    callbacks=[RaisesInRound2(SystemExit(1))],
                )
            ],
        )
    run = fa.load_run(tmp_path)
    assert (run.summary["status"], run.round) == ("interrupted", 2)


@pytest.mark.parametrize(("norm", "algorithm"), [("bn", "scaffold"), ("npn", "fedadam")])
def test_in_bfloat16_the_state_and_the_aggregation_stay_float32(experiment, norm, algorithm):
    built = experiment(precision="bfloat16", norm=norm, algorithm=algorithm, keep_momentum=True)
    arguments = built.inputs, built.dataset.train
    state = jax.eval_shape(built.initial_state, jax.random.key(0), *arguments)
    traced = jax.jit(built.round).trace(state, *arguments)
    assert "bf16" in str(traced.jaxpr)
    floats = {
        leaf.dtype.name for leaf in jax.tree.leaves(traced.out_info) if "float" in leaf.dtype.name
    }
    assert floats == {"float32"}

    def carried(jaxpr):
        """By any loop: the local steps' state, and the running sums."""
        for equation in jaxpr.eqns:
            if equation.primitive.name in ("while", "scan"):
                yield from (variable.aval.dtype.name for variable in equation.outvars)
        for inner in jax.extend.core.subjaxprs(jaxpr):
            yield from carried(inner)

    assert {name for name in carried(traced.jaxpr.jaxpr) if "float" in name} == {"float32"}


def test_bfloat16_learns_as_float32_does(small, finished, tmp_path):
    assert execute(["run", *small, "--precision=bfloat16", f"--out={tmp_path}"]) == 0
    coarse, exact = (fa.load_run(folder) for folder in (tmp_path, finished))
    losses = [[line["train_loss"] for line in run.metrics] for run in (coarse, exact)]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)
    assert losses[0][-1] < 0.7 * losses[0][0]
    assert [run.config["precision"] for run in (coarse, exact)] == ["bfloat16", "float32"]


@pytest.mark.parametrize("algorithm", ["fedprox", "fedyogi", "scaffold", "fednova", "qfedavg"])
def test_no_option_outside_a_runs_structure_reaches_its_compiled_round(experiment, algorithm):
    """Else a run in a sweep would get the first run's value."""
    one = experiment(norm="npn", algorithm=algorithm)
    values = {name: getattr(one.config, name) for name in TRACED_OPTIONS}
    changes = {name: value * 2 + 1 for name, value in values.items() if value is not None}
    changes["algorithm_args"] = dict.fromkeys(one.config.algorithm_args, 0.7)
    changes |= {"server_momentum": 0.2, "server_beta2": 0.3, "server_lr": 2}
    changes |= {"momentum": 0.1, "lr_decay": 0.7, "seed": 3, "alpha": 9, "rounds": 1}
    changes["failure_rate"] = 0
    other = experiment(norm="npn", algorithm=algorithm, **changes)
    assert structure_of(one.config) == structure_of(other.config)
    arguments = one.inputs, one.dataset.train
    state = jax.eval_shape(one.initial_state, jax.random.key(0), *arguments)
    texts = {jax.jit(built.round).lower(state, *arguments).as_text() for built in (one, other)}
    assert len(texts) == 1
    for change in ({"momentum": 0}, {"clip_norm": 0}, {"act": "tanh"}):
        assert structure_of(replace(one.config, **change)) != structure_of(one.config)


@pytest.mark.parametrize(
    ("stages", "traced"),
    [
        ({}, ("dp_noise", "dp_clip")),
        ({"attack": "noise", "robust": "centered-clip"}, ("attack_scale", "robust_radius")),
        ({"timing": "lognormal:1", "late": "partial"}, ("deadline", "failure_rate")),
    ],
)
def test_no_number_of_a_stage_reaches_the_compiled_round(experiment, stages, traced):
    one, other = (experiment(**stages, **dict.fromkeys(traced, n / 4), seed=n) for n in (2, 3))
    assert structure_of(one.config) == structure_of(other.config)
    arguments = one.inputs, one.dataset.train
    state = jax.eval_shape(one.initial_state, jax.random.key(0), *arguments)
    texts = {jax.jit(built.round).lower(state, *arguments).as_text() for built in (one, other)}
    assert len(texts) == 1


def test_the_options_reach_the_round(experiment):
    """One full-batch step for every client, twice, is gradient descent on all the data."""
    built = experiment(
        **{"clients": 3, "participation": 1, "batch_size": 999, "crop_padding": 0, "flip": False},
        **{"lr": 0.5, "lr_milestones": (1,), "lr_decay": 0.2, "weight_decay": 0.1},
        **{"server_lr": 1.5, "momentum": 0.7, "keep_momentum": True, "act": "swish"},
    )
    compiled = CompiledRound(built)
    state, inputs = compiled.to_devices(compiled.initial_state(built), built.inputs)
    params = state.variables["params"]
    pixels, labels = built.dataset.train["x"] / 255, built.dataset.train["y"]
    network = fa.ConvNet(classes=3, act=jax.nn.swish, depth=3, width=2)

    @jax.jit
    @jax.grad
    def gradient(params):
        logits = network.apply({"params": params}, (pixels - pixels.mean()) / pixels.std())
        return -jax.nn.log_softmax(logits)[np.arange(len(labels)), labels].mean()

    velocity = jax.tree.map(np.zeros_like, params)
    for step in (1.5 * 0.5, 1.5 * 0.1):
        [(state, _)], _ = compiled.train_round([(state, inputs)])
        velocity = jax.tree.map(
            lambda v, g, p: 0.7 * v + g + 0.1 * p, velocity, gradient(params), params
        )
        params = jax.tree.map(lambda p, v, step=step: p - step * v, params, velocity)
    actual = jax.tree.leaves(state.variables["params"])
    for ours, expected in zip(actual, jax.tree.leaves(params), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-6)


def test_the_work_of_the_papers_run():
    def blank(count):
        return {"x": np.zeros((count, 32, 32, 3), np.uint8), "y": np.arange(count) % 10}

    dataset = fa.Dataset(train=blank(50_000), test=blank(10_000), class_names=tuple("0123456789"))
    built = build_experiment(Config(), dataset)
    work = count_run_cost(built)
    forward = 2 * (32 * 32 * 9 * (3 * 64 + 64 * 64 + 64 * 128 + 128 * 128) + 16 * 16 * 128 * 10)
    assert (built.cost.parameters, work.training_images) == (587_850, 10_000_000)
    assert work.operations == forward * (3 * 10_000_000 + 200 * 10_000)


def test_the_released_codes_model():
    images = np.random.default_rng(0).integers(256, size=(200, 8, 8, 3), dtype=np.uint8)
    part = {"x": images, "y": np.arange(200) % 2}
    config = replace(PRESETS["released-code"], model="resnet20", act="gelu")
    built = build_experiment(config, fa.Dataset(train=part, test=part, class_names=("a", "b")))
    model = built.model(built.inputs.hyperparameters)
    network = model.model
    np.testing.assert_array_equal(model.deviation, np.float32([0.2023, 0.1994, 0.2010]))
    assert network.act(1.0) == pytest.approx(0.8413447, abs=1e-6)  # The tanh form gives 0.841192.
    assert network.block_act is jax.nn.relu


@pytest.mark.parametrize(
    ("norm", "form", "piece"),
    [("bn", "scaled", 2048), ("npn", "projected", 2048), ("npn", "scaled", 512)],
)
def test_a_large_batch_is_accumulated_only_where_that_is_exact(experiment, norm, form, piece):
    options = {"norm": norm, "pn_form": form, "batch_size": 2048}
    assert experiment(**options, noise_draw="batch").tuning.micro_batch_size == piece
    assert experiment(**options, noise_draw="image").tuning.micro_batch_size == 2048
