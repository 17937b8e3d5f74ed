"""Text through whole runs, with built-in models and a user's own."""

import flax.linen as nn
import jax
import pytest

import fedjax_act as fa
from fedjax_act.cli.main import execute
from tests.runs import assert_same_run
from tests.texts import write_texts


class Bigram(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(self.classes)(nn.Embed(self.classes, 8)(tokens))


class Peeking(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, tokens):
        return nn.Conv(self.classes, (3,))(nn.Embed(self.classes, 8)(tokens))


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {
        "dataset": write_texts(tmp_path_factory.mktemp("texts") / "texts.csv"),
        "participation": 1,
        "local_epochs": 1,
        "batch_size": 8,
        "optimizer": "adam",
        "lr": 0.02,
        "rounds": 6,
        "quiet": True,
    }


def test_a_transformer_with_pn_learns_to_classify_and_encodes_new_texts(options, tmp_path):
    small = {"width": 16, "model_args": {"depth": 1}, "norm": "pn", "act": "tanh"}
    run = fa.run(**options, **small, out=tmp_path)
    assert run.config["model"] == "transformer"
    assert run.summary["final_accuracy"] > 0.9
    logits = jax.jit(run.model().apply)(run.variables, run.encode(["my soup", "a good dog"]))
    assert [run.summary["class_names"][n] for n in logits.argmax(1)] == ["food", "pets"]


def test_a_language_model_resumes_from_the_host_and_is_reported(options, tmp_path):
    own = options | {"task": "next-token", "model": Bigram, "max_tokens": 10}
    own |= {"algorithm": "ditto", "validation": 0.2}
    whole = fa.run(**own, out=tmp_path / "whole")
    assert whole.summary["final_perplexity"] < 0.5 * whole.dataset().tokenizer.size
    fa.run(**own | {"rounds": 2}, feed="host", out=tmp_path / "parts")
    fa.run(out=tmp_path / "parts", resume=True, rounds=6, quiet=True)
    assert_same_run(tmp_path / "parts", whole.folder, 1e-5)
    assert execute(["report", str(whole.folder), "--score=perplexity", "--most-pictures=0"]) == 0
    assert "client perplexity (lower is better)" in (whole.folder / "report.md").read_text()


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": Peeking}, "change with the later tokens"),
        ({"norm": "bn"}, "would show each token the later ones"),
        ({"partition": "dirichlet", "clients": 2}, "divides samples by their label"),
        ({"attack": "label-flip", "attackers": 1}, "reverses the order of the classes"),
        ({"model": "mlp"}, "holds text"),
        ({"micro_batch_size": 2}, "weigh its tokens unevenly"),
    ],
)
def test_what_cannot_predict_tokens_is_refused(changes, reason, options):
    with pytest.raises(fa.InputError, match=reason):
        fa.run(**options, **changes, task="next-token", dry_run=True)
