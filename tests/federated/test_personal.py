"""Whole runs of the personal methods against their equations, in plain NumPy loops."""

from dataclasses import dataclass
from functools import cache

import jax
import numpy as np
import pytest

import fedjax_act as fa
from fedjax_act.data.batching import shuffle
from fedjax_act.keys import Purpose, derive
from tests.federated.test_papers import BASE, IMAGES, LABELS, OWNERS, Net, flat

RATE, MOMENTUM, DECAY, BATCH, EPOCHS, ROUNDS = 0.3, 0.5, 0.01, 3, 2, 4
HEAD, ALL, CLIENTS = ~BASE, np.ones_like(BASE), range(4)
X = IMAGES.reshape(-1, 4) / 255
X_TEST, Y_TEST = 1 - X[::-1], np.roll(LABELS, 1)  # Adapting on these would give other weights.
DATA = {"x_train": np.float32(X), "y_train": LABELS, "client_id": OWNERS}
DATA |= {"x_test": np.float32(X_TEST), "y_test": Y_TEST, "client_id_test": OWNERS}


@cache
def epoch_of(round, client, epoch, order):
    key = derive(jax.random.key(0), Purpose.TRAINING)
    key = derive(key, Purpose.FIT, order) if order else key
    key = derive(key, Purpose.SHUFFLE, round, client, epoch)
    rows = np.flatnonzero(client == OWNERS)
    rows = rows[np.asarray(shuffle(key, len(rows), 8, seldom_full=False))[: len(rows)]]
    return [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]


def batches(round, client, epochs=EPOCHS, order=0):
    return [rows for epoch in range(epochs) for rows in epoch_of(round, client, epoch, order)]


def features(w, x):
    return np.tanh(x @ w[BASE].reshape(4, 2))


def logits(w, x):
    return features(w, x) @ w[HEAD].reshape(2, 3)


def cross_entropy(outputs, labels):
    return np.mean(np.log(np.exp(outputs).sum(1)) - outputs[np.arange(len(labels)), labels])


def gradient(w, rows, extra=lambda hidden: 0):
    """By central differences, so that no derivative is shared with the package."""

    def loss(v):
        return cross_entropy(logits(v, X[rows]), LABELS[rows]) + extra(features(v, X[rows]))

    return np.array([(loss(w + step) - loss(w - step)) / 2e-6 for step in 1e-6 * np.eye(len(w))])


@dataclass
class Descent:
    w: np.ndarray
    moves: np.ndarray
    velocity: float = 0

    def step(self, slope):
        self.velocity = MOMENTUM * self.velocity + slope + DECAY * self.w
        self.w = self.w - RATE * self.velocity * self.moves


def fit(w, steps, slope=gradient, moves=ALL):
    descent = Descent(w, moves)
    for rows in steps:
        descent.step(slope(descent.w, rows))
    return descent.w


class FedAvg:
    """A method's `visit` returns a client's upload, and `own` the model that it is tested with."""

    shares = ALL

    def __init__(self, first, **arguments):
        self.w, self.kept = first, dict.fromkeys(CLIENTS, first)
        vars(self).update(arguments)

    def round(self, round, cohort):
        mean = np.mean([self.visit(round, k) for k in cohort], 0)
        self.w = np.where(self.shares, mean, self.w)

    def visit(self, round, k):
        return fit(self.w, batches(round, k))

    def own(self, k):
        return self.w

    def outputs(self, k, w, x):
        return logits(w, x)


class Local(FedAvg):
    shares = ~ALL

    def visit(self, round, k):
        self.kept[k] = fit(self.kept[k], batches(round, k))
        return self.w

    def own(self, k):
        return self.kept[k]


class Ditto(FedAvg):
    own = Local.own

    def visit(self, round, k):
        def pulled(v, rows):
            return gradient(v, rows) + self.lam * (v - self.w)

        self.kept[k] = fit(self.kept[k], batches(round, k, self.personal_epochs), pulled)
        return super().visit(round, k)


class LGFedAvg(FedAvg):
    shares = HEAD

    def visit(self, round, k):
        self.kept[k] = fit(self.own(k), batches(round, k))
        return self.kept[k]

    def own(self, k):
        return np.where(self.shares, self.w, self.kept[k])


class FedRep(LGFedAvg):
    shares = BASE

    def visit(self, round, k):
        w = fit(self.own(k), batches(round, k, self.head_epochs, order=1), moves=HEAD)
        self.kept[k] = fit(w, batches(round, k), moves=BASE)
        return self.kept[k]


class FedBABU(FedAvg):
    shares = BASE

    def visit(self, round, k):
        return fit(self.w, batches(round, k), moves=BASE)

    def own(self, k):
        return fit(self.w, batches(ROUNDS - 1, k, epochs=5))


class PFedMe(FedAvg):
    own = Local.own

    def visit(self, round, k):
        shared, theta = Descent(self.w, ALL), self.w
        for rows in batches(round, k):
            for _ in range(self.inner_steps):
                slope = gradient(theta, rows) + self.lam * (theta - shared.w)
                theta = theta - self.inner_rate * slope
            shared.step(self.lam * (shared.w - theta))
        self.kept[k] = theta
        return shared.w


class PerFedAvg(FedAvg):
    def visit(self, round, k):
        pairs = []
        for epoch in range(EPOCHS):
            steps = epoch_of(round, k, epoch, 0)
            pairs += zip(steps, [*steps[1:], steps[0]], strict=True)
        return fit(self.w, pairs, lambda w, pair: gradient(self.adapted(w, pair[0]), pair[1]))

    def adapted(self, w, rows):
        return w - self.alpha * gradient(w, rows)

    def own(self, k):
        return self.adapted(self.w, batches(ROUNDS - 1, k)[0])


class APFL(FedAvg):
    def __init__(self, first, alpha):
        super().__init__(first, alphas=dict.fromkeys(CLIENTS, alpha))

    def visit(self, round, k):
        w, v, alpha = Descent(self.w, ALL), Descent(self.kept[k], ALL), self.alphas[k]
        for rows in batches(round, k):
            slope = gradient(alpha * v.w + (1 - alpha) * w.w, rows)
            next_alpha = np.clip(alpha - RATE * (v.w - w.w) @ slope, 0, 1)
            v.step(alpha * slope)
            w.step(gradient(w.w, rows))
            alpha = next_alpha
        self.kept[k], self.alphas[k] = v.w, alpha
        return w.w

    def own(self, k):
        return self.alphas[k] * self.kept[k] + (1 - self.alphas[k]) * self.w


class MOON(FedAvg):
    def visit(self, round, k):
        def odds(hidden, model, rows):
            other = features(model, X[rows])
            lengths = np.linalg.norm(hidden, axis=1) * np.linalg.norm(other, axis=1)
            return np.exp((hidden * other).sum(1) / lengths / self.temperature)

        def slope(w, rows):
            def contrast(hidden):
                near, far = odds(hidden, self.w, rows), odds(hidden, self.kept[k], rows)
                return -self.mu * np.log(near / (near + far)).mean()

            return gradient(w, rows, contrast)

        self.kept[k] = fit(self.w, batches(round, k), slope)
        return self.kept[k]


class FedProto(Local):
    def __init__(self, first, lam):
        super().__init__(first, lam=lam, prototypes={})

    def round(self, round, cohort):
        sent = [self.visit(round, k) for k in cohort]
        for label in set().union(*sent):
            self.prototypes[label] = np.mean([each[label] for each in sent if label in each], 0)

    def visit(self, round, k):
        seen = []

        def slope(w, rows):
            def distance(hidden):
                pairs = zip(LABELS[rows], hidden, strict=True)
                targets = np.array([self.prototypes.get(label, own) for label, own in pairs])
                return self.lam * np.mean((hidden - targets) ** 2)

            seen.extend(zip(LABELS[rows], features(w, X[rows]), strict=True))
            return gradient(w, rows, distance)

        self.kept[k] = fit(self.kept[k], batches(round, k), slope)
        labels, hidden = map(np.array, zip(*seen[-(k == OWNERS).sum() :], strict=True))
        return {label: hidden[labels == label].mean(0) for label in set(labels)}

    def outputs(self, k, w, x):
        means = np.array([self.prototypes[label] for label in range(3)])
        distances = ((features(w, x)[:, None] - means) ** 2).mean(2)
        holds = np.isin(range(3), LABELS[k == OWNERS])
        return -np.where(holds, distances, distances.max(1, keepdims=True) + 100)


METHODS = {
    "local": (Local, {}),
    "ditto": (Ditto, {"lam": 0.4, "personal_epochs": 3}),
    "fedrep": (FedRep, {"head_epochs": 3}),
    "fedbabu": (FedBABU, {}),
    "pfedme": (PFedMe, {"lam": 2.0, "inner_steps": 3, "inner_rate": 0.2}),
    "perfedavg": (PerFedAvg, {"alpha": 0.4}),
    "apfl": (APFL, {"alpha": 0.4}),
    "lgfedavg": (LGFedAvg, {}),
    "fedproto": (FedProto, {"lam": 0.7}),
    "moon": (MOON, {"mu": 0.6, "temperature": 0.8}),
}


def run(folder, kind, arguments, **options):
    """The run, and the method in NumPy after the same rounds."""
    starts = []

    class Start(fa.Callback):
        def on_start(self, progress):
            starts.append(flat(progress.variables).astype(float))

    saved = fa.run(
        **{"preset": "quick", "dataset": DATA, "partition": "natural", "participation": 0.75},
        **{"model": Net, "standardize": False, "batch_size": BATCH, "rounds": ROUNDS},
        **{"momentum": MOMENTUM, "weight_decay": DECAY, "local_epochs": EPOCHS},
        **{"algorithm_args": arguments, "callbacks": [Start()], "out": folder},
        **{"lr": RATE} | options,
    )
    method = kind(starts[0], **arguments)
    for number, line in enumerate(saved.metrics):
        method.round(number, line["clients"])
    return saved, method


def loss_in_test(method, k, w):
    return cross_entropy(method.outputs(k, w, X_TEST[k == OWNERS]), Y_TEST[k == OWNERS])


@pytest.mark.parametrize("name", METHODS)
def test_a_method_follows_its_equations(name, tmp_path):
    saved, method = run(tmp_path, *METHODS[name], algorithm=name)
    line = saved.metrics[-1]
    np.testing.assert_allclose(flat(saved.variables), method.w, atol=2e-5)
    np.testing.assert_allclose(flat(saved.client_variables(1, DATA)), method.own(1), atol=2e-5)
    losses = [loss_in_test(method, k, method.own(k)) for k in CLIENTS]
    assert line["client_loss_mean"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert line["client_loss_worst_tenth"] == pytest.approx(max(losses), rel=1e-5)
    assert saved.summary["by_clients"] == (name != "moon")
    values = 3 * 2 + 3 if name == "fedproto" else method.shares.sum()
    assert line["bytes_up"] == line["bytes_down"] == 3 * 4 * values


def test_dittos_shared_model_is_fedavgs(tmp_path):
    ditto, _ = run(tmp_path / "ditto", *METHODS["ditto"], algorithm="ditto")
    fedavg, _ = run(tmp_path / "fedavg", FedAvg, {})
    # They are two programs, which some versions of XLA round differently.
    np.testing.assert_allclose(flat(ditto.variables), flat(fedavg.variables), atol=3e-7, rtol=0)
    losses = [[line["train_loss"] for line in each.metrics] for each in (ditto, fedavg)]
    np.testing.assert_allclose(*losses, rtol=1e-6)


@pytest.mark.parametrize("name", ["fedavg", "ditto"])
def test_fine_tuning_trains_a_copy_on_training_samples(name, tmp_path):
    kind, arguments = METHODS.get(name, (FedAvg, {}))
    saved, method = run(tmp_path, kind, arguments, algorithm=name, fine_tune_epochs=3)
    tuned = [fit(method.own(k), batches(ROUNDS - 1, k, epochs=3)) for k in CLIENTS]
    np.testing.assert_allclose(flat(saved.variables), method.w, atol=2e-5)
    np.testing.assert_allclose(flat(saved.client_variables(2, DATA)), tuned[2], atol=2e-5)
    losses = [loss_in_test(method, k, tuned[k]) for k in CLIENTS]
    assert saved.summary["final_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("rates", [{}, {"lr": 0.01, "fine_tune_lr": RATE}])
def test_no_schedule_keeps_a_client_from_adapting(rates, tmp_path):
    options = {"lr_schedule": "cosine", "warmup_rounds": 2, "fine_tune_epochs": 2} | rates
    saved, _ = run(tmp_path, FedAvg, {}, **options)
    tuned = fit(flat(saved.variables).astype(float), batches(ROUNDS - 1, 1, epochs=2))
    np.testing.assert_allclose(flat(saved.client_variables(1, DATA)), tuned, atol=2e-5)


@pytest.mark.parametrize(("name", "feed"), [("ditto", "device"), ("fedrep", "host")])
def test_an_unseen_client_never_trains_and_then_joins_as_a_newcomer(name, feed, tmp_path):
    options = {"unseen_clients": 0.25, "fine_tune_epochs": 1, "feed": feed}
    saved, method = run(tmp_path, *METHODS[name], algorithm=name, **options)
    [unseen] = set(CLIENTS).difference(*(line["clients"] for line in saved.metrics))
    line = saved.metrics[-1]
    assert len(line["clients"]) == 2
    np.testing.assert_allclose(flat(saved.variables), method.w, atol=2e-5)
    before = loss_in_test(method, unseen, method.w)
    assert line["client_loss_unseen"] == pytest.approx(before, rel=1e-5)

    method.kept[unseen] = method.w
    method.visit(ROUNDS - 1, unseen)
    tuned = [fit(method.own(k), batches(ROUNDS - 1, k, epochs=1)) for k in CLIENTS]
    losses = [loss_in_test(method, k, tuned[k]) for k in CLIENTS]
    assert line["client_loss_unseen_adapted"] == pytest.approx(losses.pop(unseen), rel=1e-5)
    assert line["client_loss_mean"] == pytest.approx(np.mean(losses), rel=1e-5)
    own = flat(saved.client_variables(unseen, DATA))
    np.testing.assert_allclose(own, tuned[unseen], atol=2e-5)
