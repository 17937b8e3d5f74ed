"""Reading text: tokenisers against Hugging Face's own, tables, and LEAF's three sets."""

import json
import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

import fedjax_act as fa
from fedjax_act.data.tokenizer import learn_tokenizer
from tests.data.files import load, refusal, write_csv
from tests.texts import write_texts

pytestmark = pytest.mark.quick

SPEECH = " ".join(f"line {number} is {number**2:x}," for number in range(25))


def decoded(data, rows):
    """The texts of rows of characters, with < and > for the marks of a start and an end."""
    symbols = ["?", "<", ">", *list(json.loads(data.tokenizer.saved)["model"]["vocab"])[3:]]
    return ["".join(symbols[token] for token in row if token >= 0) for row in rows]


def write_leaf(root, **splits):
    for split, users in splits.items():
        (root / split).mkdir()
        content = {"users": list(users), "user_data": users}
        (root / split / "all.json").write_text(json.dumps(content))
    return root


def windows(text, order=slice(None)):
    starts = np.arange(len(text) - 80)[order]
    return {"x": [text[n : n + 80] for n in starts], "y": [text[n + 80] for n in starts]}


@pytest.mark.parametrize("kind", ["characters", "bytes", "bpe"])
@given(st.text(st.sampled_from("ab <>/sé字😀\n"), max_size=12))
def test_a_saved_tokeniser_gives_the_library_the_same_tokens(kind, text):
    tokenizer = learn_tokenizer(kind, ["a <s> bé ab ab\n"], 300)
    theirs = tokenizers.Tokenizer.from_str(tokenizer.saved)
    assert tokenizer.encode([text])[0].tolist() == theirs.encode(text).ids


def test_each_clients_texts_are_joined_and_each_token_is_a_label_once(tmp_path):
    path = write_csv(
        tmp_path / "a.csv",
        text=["abc", "xy", "de", "az", "ya"],
        client=["al", "bo", "al", "al", "bo"],
        split=["train"] * 3 + ["test"] * 2,
    )
    data = load(path, task="next-token", max_tokens=3)
    assert decoded(data, data.train["x"]) == ["<ab", "c><", "de", "<xy"]
    assert decoded(data, data.train["y"]) == ["abc", "><d", "e>", "xy>"]
    assert data.train["client"].tolist() == [0, 0, 0, 1]
    assert decoded(data, data.test["y"]) == ["a?>", "ya>"]  # No training text has a z.


def test_long_texts_are_cut_before_their_end_mark_and_the_loss_is_told(tmp_path):
    texts, said = ["abcdef", "ab", "abc", "a"] * 2, []
    splits = ["train"] * 4 + ["test"] * 4
    path = write_csv(tmp_path / "a.csv", text=texts, label=["x", "y"] * 4, split=splits)
    data = fa.load_dataset(path, tokenizer="characters", max_tokens=5, notify=said.append)
    assert decoded(data, data.train["x"]) == ["<abc>", "<ab>", "<abc>", "<a>"]
    assert "2 of 8 texts are cut to 5 tokens, which drops 15.00% of all tokens" in " ".join(said)


def test_accents_and_line_ends_give_the_same_tokens_however_they_are_stored(tmp_path):
    clean = ['café, "au lait"\nnow', "thé"] * 5
    stored = [unicodedata.normalize("NFD", text).replace("\n", "\r\n") for text in clean]
    one, other = (
        load(write_csv(tmp_path / f"{name}.csv", text=texts, label=["x", "y"] * 5))
        for name, texts in (("clean", clean), ("stored", stored))
    )
    np.testing.assert_array_equal(one.train["x"], other.train["x"])


def test_a_text_beside_other_columns_is_not_taken_for_categories(tmp_path):
    path = write_csv(
        tmp_path / "a.csv",
        text=["so so", "bad", "bad"] * 3,
        stars=[5, 1, 1] * 3,
        label=[0, 1, 1] * 3,
    )
    assert load(path, **refusal(path, "unclear whether")).tokenizer is not None


def test_a_private_run_learns_no_vocabulary_and_no_length(tmp_path):
    private = {"dataset": write_texts(tmp_path / "a.csv"), "text_column": "text", "dry_run": True}
    private |= {"dp_clip": 1, "dp_noise": 1, "classes": ["food", "pets"], "quiet": True}
    with pytest.raises(fa.InputError, match="may not learn"):
        fa.run(**private, tokenizer="characters")
    data = fa.run(**private, width=8, participation=1).dataset()
    assert (data.tokenizer.size, data.train["x"].shape[1]) == (259, 128)


def test_a_file_that_is_no_tokeniser_is_named(tmp_path):
    (tmp_path / "own.json").write_text("{}")
    path = write_texts(tmp_path / "a.csv")
    refusal(path, "own.json is no tokeniser", tokenizer=str(tmp_path / "own.json"))
    refusal(path, "cannot read", tokenizer=str(tmp_path / "absent.json"))


@pytest.mark.parametrize("shuffled", [False, True])
def test_leafs_windows_become_the_text_that_they_were_cut_from(shuffled, tmp_path):
    count = len(SPEECH) - 80
    order = np.random.default_rng(0).permutation(count) if shuffled else slice(None)
    users = {"al": windows(SPEECH, order)}
    others = {"bo": windows(SPEECH.upper(), slice(None))}
    data = load(write_leaf(tmp_path, train=users, test=users | others), task="next-token")
    assert "".join(decoded(data, data.train["y"])) == f"{SPEECH}>"
    # Shuffled windows overlap those of the training split, so they test nothing.
    assert len(set(data.test["client"].tolist())) == (1 if shuffled else 2)


def test_sent140s_texts_are_its_last_field(tmp_path):
    tweets = [["1", "Mon", "NO_QUERY", "al", text] for text in ("so glad", "so sad")]
    users = {"al": {"x": tweets, "y": [1, 0]}}
    data = load(write_leaf(tmp_path, train=users, test=users), tokenizer="characters")
    assert decoded(data, data.train["x"]) == ["<so glad>", "<so sad>"]
    assert data.train["y"].tolist() == [1, 0]


def test_reddits_words_are_joined_without_its_marks(tmp_path):
    post = [["<BOS>", "to", "be"], ["or", "<EOS>", "<PAD>"]]
    users = {"al": {"x": [post], "y": [{"target_tokens": post, "count_tokens": [3, 1]}]}}
    data = load(write_leaf(tmp_path, train=users, test=users), task="next-token")
    assert decoded(data, data.train["y"]) == ["to be or>"]
