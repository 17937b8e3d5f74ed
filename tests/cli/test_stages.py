"""Privacy, attacks, robust rules and compression as runs, sweeps and reports have them."""

import csv

import chex
import jax
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from fedjax_act.config.presets import preset_config
from fedjax_act.training.compiled import CompiledRound
from fedjax_act.training.experiment import build_experiment
from tests.runs import assert_same_run, contents, read

PARAMETERS = 9 * 4 + 4 + 4 * 4 + 4 + 4 * 3 + 3


@pytest.fixture
def base(stripes):
    return {"preset": "quick", "dataset": str(stripes), "model": "mlp", "width": 4, "rounds": 2}


def flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def test_a_budget_is_spent_exactly_and_never_passed_in_silence(base, tmp_path, capsys):
    base |= {"dp_seed": 0}
    resume = ["run", "--resume", f"--out={tmp_path / 'a'}", "--rounds=4"]
    run = fa.run(**base, dp_epsilon=3, norm="bn", out=tmp_path / "a", quiet=True)
    assert 0 < run.metrics[0]["epsilon"] < 2.99 < run.summary["epsilon"] <= 3
    before = contents(run.folder)
    assert execute(resume) == 2
    assert "and its budget is 3. To spend that, add --dp-epsilon=" in capsys.readouterr().err
    assert execute([*resume, "--dp-noise=0.1"]) == execute([*resume, "--dp-noise=0"]) == 2
    assert execute([*resume, f"--dp-noise={run.config['dp_noise']}"]) == 2
    assert contents(run.folder) == before

    assert execute([*resume, "--dp-epsilon=9"]) == 0
    whole = fa.run(
        **base | {"rounds": 4},
        dp_noise=run.config["dp_noise"],
        dp_clip=run.config["dp_clip"],
        norm="bn",
        out=tmp_path / "b",
        quiet=True,
    )
    assert_same_run(run.folder, whole.folder)
    again = fa.run(config=run.folder, rounds=8, dry_run=True, quiet=True)
    assert again.config["dp_noise"] == fa.noise_for_budget(
        9, rounds=8, delta=1e-5, clients=20, cohort=5
    )
    drift = run.config["dp_clip"] * run.config["dp_noise"] * 2**0.5 / 5
    assert drift == pytest.approx(0.05, rel=0.05)


def test_pns_start_tells_nothing_of_the_clients(stripes):
    def start(brightness, **options):
        data = fa.load_dataset(stripes, notify=len)
        data.train["x"][:] //= brightness
        config = preset_config(
            "quick", model="mlp", width=4, norm="pn", standardize=False, **options
        )
        experiment = build_experiment(config, data)
        return CompiledRound(experiment).initial_state(experiment).variables

    chex.assert_trees_all_equal(start(1, dp_noise=1), start(2, dp_noise=1))
    with pytest.raises(AssertionError):
        chex.assert_trees_all_equal(start(1), start(2))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--dp-noise=1 --robust=median", "guarantee would not hold"),
        ("--dp-noise=1 --attack=mimic", "guarantee would not hold"),
        ("--dp-noise=1 --aggregation=samples", "no weight or divisor may depend"),
        ("--dp-noise=1 --algorithm=fednova", "would use up privacy's clip"),
        ("--dp-noise=1 --dp-epsilon=1", "Keep one"),
        ("--dp-noise=1 --dp-noise-cohort=100", "to --dp-population, which is 20"),
        ("--robust=krum --robust-attackers=2", "Krum needs 7 uploads or buckets"),
        ("--robust=trimmed-mean --bucket-size=3", "a round has 2"),
        ("--robust=median --aggregation=samples", "one vote"),
        ("--attack=alie --attackers=20", "fewer --attackers than the 20"),
        ("--compression=top-k", "as in --compression=top-k:0.01"),
        ("--compression=top-k:5", "at most 1"),
        ("--compression=quantize:0.5", "as in --compression=quantize:4"),
        ("--robust=math:pi", "no fedjax_act.Aggregator"),
    ],
)
def test_what_is_undefined_or_not_private_is_refused(given, message, base, tmp_path, capsys):
    assert execute(["run", *flags(base), *given.split(), f"--out={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_attacked_run_resumes_with_every_stages_state(base, tmp_path, capsys):
    options = base | {
        "attack": "mimic",
        "attackers": 4,
        "robust": "centered-clip",
        "bucket_size": 2,
    }
    options |= {"compression": "top-k:0.5", "error_feedback": True}
    whole = fa.run(**options | {"rounds": 4}, out=tmp_path / "a")
    assert "The cohort's uploads are stacked" in capsys.readouterr().out
    fa.run(**options, out=tmp_path / "b", quiet=True)
    assert_same_run(fa.run(resume=True, rounds=4, out=tmp_path / "b").folder, whole.folder)
    assert read(whole.folder, "config.json")["attacker_ids"] == fa.draw_attackers(0, 20, 4).tolist()
    line = whole.metrics[0]
    assert (line["bytes_up"], line["bytes_down"]) == (
        5 * 8 * (PARAMETERS + 1) // 2,
        5 * 4 * PARAMETERS,
    )


def silence():
    return fa.Attack(
        update=lambda update, context: {
            "params": jax.tree.map(lambda a: a * np.nan, update["params"])
        }
    )


def test_a_users_own_stages_in_a_run(base, tmp_path):
    still = fa.Aggregator(
        lambda row: None, lambda stack, state, context: (0 * stack.rows[0], state)
    )
    small = fa.Transform(
        lambda _: None, lambda update, state, context: (update, state), lambda _: 7
    )
    run = fa.run(
        **base,
        attack=silence,
        attackers=15,
        robust=still,
        compression=small,
        out=tmp_path,
        quiet=True,
    )
    first, second = run.metrics
    assert (first["bytes_up"], first["test_loss"]) == (35, second["test_loss"])
    assert first["diverged_clients"] == sorted({*first["clients"]} & {*run.summary["attacker_ids"]})


def test_a_sweep_side_by_side_and_its_report(base, tmp_path):
    base |= {"attack": "sign-flip", "dp_noise_cohort": 1000, "dp_population": 10**6, "dp_seed": 0}
    sweep = {"base": base, "grid": {"dp_noise": [1, 2], "seed": [0, 1]}}
    runs = fa.run_sweep(sweep, out=tmp_path / "sweep", runs_at_once=4, quiet=True)
    alone = fa.run(**base, dp_noise=2, seed=1, out=tmp_path / "alone", quiet=True)
    assert_same_run(runs[-1].folder, alone.folder, 1e-4)
    report = fa.write_report(tmp_path / "sweep", most_pictures=1)
    page = (report / "report.html").read_text()
    for words in ("Accuracy against bytes", "Accuracy against epsilon", "simulated: the noise of"):
        assert words in page
    last = list(csv.DictReader((report / "report.csv").read_text("utf-8-sig").splitlines()))[-1]
    assert float(last["epsilon"]) == pytest.approx(alone.summary["epsilon"], rel=1e-3)
