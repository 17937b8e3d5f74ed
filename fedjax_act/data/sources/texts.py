"""Making a data set of texts: a row of tokens for each, or pieces whose labels are the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedjax_act.data.dataset import Dataset, take_samples
from fedjax_act.data.sources.assemble import RawSplit, assemble
from fedjax_act.data.sources.labels import Where, composed, map_distinct
from fedjax_act.data.sources.reading import Reading
from fedjax_act.data.sources.splits import TRAIN
from fedjax_act.data.strata import TOKENS
from fedjax_act.data.tokenizer import (
    BPE,
    BYTES,
    CHARACTERS,
    PADDING,
    Tokenizer,
    learn_tokenizer,
    read_tokenizer,
)
from fedjax_act.errors import InputError

PIECE_TOKENS, TEXT_TOKENS = 80, 128  # the defaults of `--max-tokens`


@dataclass(frozen=True)
class RawTexts:
    """Holds one split's texts as its source has them."""

    texts: Sequence[str]
    labels: np.ndarray  # They are not read if the labels are the next tokens.
    where: Where
    clients: np.ndarray | None = None


def assemble_texts(
    raw: dict[str, RawTexts],
    reading: Reading,
    class_names: Sequence[str] | None = None,
    *,
    typed_clients: bool = True,
) -> Dataset:
    """Does what `assemble` does, for splits of texts."""
    if reading.image_size or reading.sample_shape:
        raise InputError("it holds text. Leave --image-size and --sample-shape out.")
    if not any(raw[TRAIN].texts):
        raise InputError("all of its training texts are empty.")
    tokenizer = _choose_tokenizer(raw[TRAIN].texts, reading)
    encoded = {role: tokenizer.encode(own.texts) for role, own in raw.items()}
    if reading.labels == TOKENS:
        length = reading.max_tokens or PIECE_TOKENS
        splits = {role: _in_pieces(own, encoded[role], length) for role, own in raw.items()}
    else:
        length = _row_length(encoded, reading)
        splits = {}
        for role, own in raw.items():
            read = partial(take_samples, tokenizer.rows(encoded[role], length))
            splits[role] = RawSplit(own.labels, read, own.where, own.clients)
    return assemble(splits, reading, class_names, typed_clients=typed_clients, tokenizer=tokenizer)


def _choose_tokenizer(training_texts: Sequence[str], reading: Reading) -> Tokenizer:
    """Returns the stated one, or that of the first weights, or the usual one for the task."""
    usual = BYTES if reading.private else CHARACTERS if reading.labels == TOKENS else BPE
    name = reading.tokenizer or reading.init or usual
    if name not in (BYTES, CHARACTERS, BPE):
        try:
            return read_tokenizer(name)
        except InputError as error:
            flag = "--tokenizer" if reading.tokenizer else "the tokeniser of --init"
            raise InputError(f"{flag} {name}: {error}") from None
    if reading.private and name != BYTES:
        raise InputError(
            f"a private run may not learn --tokenizer={name} from its texts, since the vocabulary "
            "is exported. Use --tokenizer=bytes, or give a public tokenizer.json or hf:REPO."
        )
    return learn_tokenizer(name, training_texts, reading.vocabulary)


def _row_length(encoded: dict[str, list[np.ndarray]], reading: Reading) -> int:
    """Returns the number of tokens in a row, and says how much text lies beyond it."""
    most = reading.max_tokens or TEXT_TOKENS
    lengths = np.array([len(tokens) for split in encoded.values() for tokens in split])
    lost = np.maximum(lengths - most, 0)
    if lost.any():
        reading.note(
            f"{np.count_nonzero(lost):,} of {len(lengths):,} texts are cut to {most:,} tokens, "
            f"which drops {lost.sum() / lengths.sum():.2%} of all tokens. The longest has "
            f"{lengths.max():,}, and --max-tokens sets the limit."
        )
    # In a private run, no client's text may decide the model's form.
    return most if reading.private else min(most, int(lengths.max()))


def _in_pieces(raw: RawTexts, encoded: list[np.ndarray], length: int) -> RawSplit:
    """Joins each client's texts, and cuts them into pieces. Texts without a client stay apart."""
    owners = np.arange(len(encoded)) if raw.clients is None else map_distinct(composed, raw.clients)
    order = np.argsort(owners, kind="stable")
    inputs, labels, sources = [], [], []
    for rows in np.split(order, np.flatnonzero(owners[order][1:] != owners[order][:-1]) + 1):
        tokens = np.concatenate([encoded[row] for row in rows])
        count = -(-(len(tokens) - 1) // length)
        for pieces, own in ((inputs, tokens[:-1]), (labels, tokens[1:])):
            pieces.append(np.full((count, length), PADDING, np.int32))
            pieces[-1].flat[: len(own)] = own
        sources += [rows[0]] * count
    return RawSplit(
        labels=np.concatenate(labels),
        read=partial(take_samples, np.concatenate(inputs)),
        where=lambda piece: raw.where(sources[piece]),
        clients=None if raw.clients is None else raw.clients[sources],
    )
