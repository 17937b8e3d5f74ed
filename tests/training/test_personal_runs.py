"""Personal models through the commands: on the host, resumed, tuned, reported and exported."""

import csv

import flax.linen as nn
import jax
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests.federated.test_personal import METHODS
from tests.runs import assert_same_run, finish, read, started


class Named(nn.Module):
    """Its last layer has none of the usual names, and another layer has one."""

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3, name="out")(nn.tanh(nn.Dense(4)(x.reshape(len(x), -1))))


class BareHead(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(4)(x.reshape(len(x), -1)) @ self.param("w", nn.initializers.ones, (4, 3))


@pytest.fixture
def options(stripes):
    federation = {"preset": "quick", "dataset": str(stripes), "clients": 8, "participation": 0.5}
    return federation | {"model": "mlp", "width": 4, "rounds": 3, "client_test": 0.25}


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


@pytest.mark.parametrize(("name", "norm"), list(zip(METHODS, ["bn", "pn"] * 5, strict=True)))
def test_a_run_is_the_same_when_resumed_on_the_host(name, norm, options, tmp_path):
    options |= {"algorithm": name, "norm": norm}
    whole = fa.run(**options, out=tmp_path / "whole")
    assert whole.metrics[-1]["client_loss_mean"] < whole.metrics[0]["client_loss_mean"]
    fa.run(**options | {"rounds": 2}, feed="host", out=tmp_path / "resumed")
    assert execute(["run", "--resume", "--rounds=3", f"--out={tmp_path / 'resumed'}"]) == 0
    assert_same_run(tmp_path / "resumed", tmp_path / "whole", 1e-4)


def test_clients_adapt_alike_on_several_devices(options, tmp_path):
    options |= {"algorithm": "fedrep", "fine_tune_epochs": 1, "unseen_clients": 0.25}
    out = f"--out={tmp_path / 'two'}"
    with started("run", *flags(options), out, JAX_NUM_CPU_DEVICES="2") as process:
        fa.run(**options, out=tmp_path / "one")
        finish(process)
    assert read(tmp_path / "two", "summary.json")["devices_used"] == 2
    assert_same_run(tmp_path / "two", tmp_path / "one", 1e-4)


def test_a_tuned_sweep_reports_its_unseen_clients(options, tmp_path):
    options |= {"unseen_clients": 0.25, "rounds": 4, "attack": "sign-flip", "attackers": 1}
    lines = ["[base]", *(f"{name} = {value!r}" for name, value in options.items())]
    lines += ["[[grid]]", 'algorithm = ["fedavg", "ditto"]', "[tune]", "lr = [1e-6, 0.05]"]
    (tmp_path / "sweep.toml").write_text("\n".join(lines))
    out = tmp_path / "runs"
    assert execute(["sweep", str(tmp_path / "sweep.toml"), f"--out={out}", "--workers=1"]) == 0
    assert execute(["report", str(out)]) == 0
    assert "Unseen clients" in (out / "report.md").read_text()
    with (out / "report-clients.csv").open() as file:
        clients = list(csv.DictReader(file))
    for run in fa.load_runs(out):
        if run.config["lr"] == 1e-6:
            continue
        rows = [row for row in clients if row["algorithm"] == run.config["algorithm"]]
        unseen = {
            int(row["client"]): float(row["accuracy"]) for row in rows if row["unseen"] == "1"
        }
        drawn = set().union(*(line["clients"] for line in run.metrics))
        assert len(unseen) == 2
        assert all(read(run.folder, "partition.json")["rows"])
        assert not unseen.keys() & (drawn | set(run.summary["attacker_ids"]))
        kind = "unseen_adapted" if run.config["algorithm"] == "ditto" else "unseen"
        mean = 100 * run.summary[f"client_accuracy_{kind}"]
        assert np.mean(list(unseen.values())) == pytest.approx(mean)


@pytest.mark.parametrize("name", ["fedproto", "perfedavg"])
def test_an_exported_client_scores_what_the_run_logged(name, options, tmp_path):
    saved = fa.run(**options, algorithm=name, out=tmp_path)
    assert execute(["export", str(tmp_path), "--client=5"]) == 0
    function = jax.export.deserialize(bytearray((tmp_path / "export/model.jaxexport").read_bytes()))
    test = saved.dataset().splits["client_test"]
    x, y = (test[column][test["client"] == 5] for column in "xy")
    loss = -np.array(jax.nn.log_softmax(function.call(x)))[np.arange(len(y)), y].mean()
    logged = read(tmp_path, "last-test.json")["each_client"]["scores"]["loss"][5]
    assert loss == pytest.approx(logged, rel=1e-4)


def test_the_head_of_a_users_model_is_its_last_layer(options, tmp_path):
    saved = fa.run(**options | {"model": Named, "width": None}, algorithm="fedrep", out=tmp_path)
    assert saved.config["algorithm_args"]["layers"] == "out"
    assert saved.metrics[0]["bytes_up"] == 4 * 4 * (9 * 4 + 4)
    with pytest.raises(fa.InputError, match="layers=NAME"):
        fa.run(**options | {"model": BareHead, "width": None}, algorithm="fedper", dry_run=True)


def test_a_client_whose_own_model_is_not_finite_is_not_left_out_of_the_mean(options, tmp_path):
    class Spoils(fa.Rule):
        def adapt(self, visit):
            return jax.tree.map(lambda leaf: leaf / (visit.client != 3), visit.own)

    with pytest.warns(match="test loss was not finite"):
        saved = fa.run(**options, algorithm=Spoils, out=tmp_path)
    assert saved.summary["status"] == "diverged"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"algorithm": "fedproto", "dp_epsilon": 3}, "noise would swamp"),
        ({"algorithm": "fedproto", "robust": "median"}, "outvote"),
        ({"algorithm": "fedproto", "compression": "sign"}, "no model update"),
        ({"algorithm": "fedrep", "model": "linear"}, "no layer is left to train"),
        ({"unseen_clients": 0.95}, "leaves none of the 8 clients"),
        ({"unseen_clients": 0.2, "dp_epsilon": 3, "client_test": 0}, "epsilon would not hold"),
        ({"algorithm": "pfedme", "algorithm_args": "inner_steps=0.5"}, "must be a whole number"),
    ],
)
def test_what_cannot_work_is_refused_before_training(more, message, options, tmp_path, capsys):
    private = ["--classes", "top", "middle", "bottom"] if "dp_epsilon" in more else []
    assert execute(["run", *flags(options | more), *private, "--dry-run"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
