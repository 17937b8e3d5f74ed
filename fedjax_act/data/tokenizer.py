"""Turning text into tokens. Each tokeniser is kept as a `tokenizer.json` of Hugging Face's."""

import json
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from fedjax_act.data.hub import locate
from fedjax_act.errors import InputError

TOKENIZER = "tokenizer.json"
CHARACTERS, BYTES, BPE = "characters", "bytes", "bpe"
PADDING = -1  # It is no token, so every tokeniser keeps its own numbers.

_UNKNOWN, _START, _END = "<unk>", "<s>", "</s>"
_SPECIAL = (_UNKNOWN, _START, _END)
_BYTE_TOKENS = tuple(f"<0x{byte:02X}>" for byte in range(256))


@dataclass(frozen=True)
class Tokenizer:
    """A tokeniser turns texts into the numbers that a model takes.

    Attributes:
        saved: The content of its `tokenizer.json`.
    """

    saved: str = field(repr=False)

    @cached_property
    def size(self) -> int:
        """The number of different tokens."""
        if self._symbols is not None:
            return len(_SPECIAL) + len(self._symbols)
        return max(self._library.get_vocab().values()) + 1

    def encode(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns each text's tokens, between those that mark a start and an end."""
        texts = list(map(_cleaned, texts))
        if self._symbols is None:
            found = self._library.encode_batch_fast(texts, add_special_tokens=False)
            inner = [each.ids for each in found]
        else:
            inner = self._encode_symbols(texts)
        start, end = self._marks
        return [
            np.concatenate([start, own, end], dtype=np.int32, casting="unsafe") for own in inner
        ]

    def rows(self, encoded: Sequence[np.ndarray], length: int) -> np.ndarray:
        """Returns [texts, length]. A long text is cut before its end mark, and others padded."""
        start, end = self._marks
        if length <= len(start) + len(end):
            raise InputError(
                f"--max-tokens is {length}, which the marks for a text's start and end would fill. "
                "Raise it."
            )
        rows = np.full((len(encoded), length), PADDING, np.int32)
        for row, tokens in zip(rows, encoded, strict=True):
            row[: len(tokens)] = tokens[:length]
            if len(tokens) > length:
                row[length - len(end) :] = end
        return rows

    @cached_property
    def _symbols(self) -> tuple[str, ...] | None:
        """Its characters or bytes, if it is one of the two kinds that need no library."""
        described = json.loads(self.saved)
        symbols = tuple(described["model"]["vocab"])[len(_SPECIAL) :]
        is_plain = symbols == _BYTE_TOKENS or all(len(symbol) == 1 for symbol in symbols)
        return symbols if is_plain and described == _describe_symbols(symbols) else None

    @cached_property
    def _library(self) -> Any:
        tokenizer = _import_library().Tokenizer.from_str(self.saved)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer

    @cached_property
    def _marks(self) -> tuple[list[int], list[int]]:
        """The tokens before a text, and those after it."""
        if self._symbols is not None:
            return [_SPECIAL.index(_START)], [_SPECIAL.index(_END)]
        marked = self._library.encode("a")
        own = np.flatnonzero(np.equal(marked.special_tokens_mask, 0))
        start, end = marked.ids[: own[0]], marked.ids[own[-1] + 1 :]
        # GPT-2's adds no mark, and has one special token to stand between texts.
        added = sorted(self._library.get_added_tokens_decoder().items())
        return start or [number for number, token in added if token.special][:1], end

    def _encode_symbols(self, texts: list[str]) -> list[np.ndarray]:
        if self._symbols == _BYTE_TOKENS:
            stored = (np.frombuffer(text.encode(), np.uint8) for text in texts)
            return [own.astype(np.int32) + len(_SPECIAL) for own in stored]
        numbers = np.full(sys.maxunicode + 1, _SPECIAL.index(_UNKNOWN), np.int32)
        numbers[list(map(ord, self._symbols or ()))] = np.arange(len(_SPECIAL), self.size)
        return [numbers[np.frombuffer(text.encode("utf-32-le"), "<u4")] for text in texts]


def learn_tokenizer(kind: str, texts: Sequence[str], most: int) -> Tokenizer:
    """Returns one of `BYTES`, of the texts' `CHARACTERS`, or their `BPE` of up to `most` tokens."""
    if kind == BYTES:
        return Tokenizer(json.dumps(_describe_symbols(_BYTE_TOKENS)))
    texts = list(map(_cleaned, texts))
    if kind == CHARACTERS:
        return Tokenizer(json.dumps(_describe_symbols(sorted(set("".join(texts))))))
    library = _import_library()
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = library.pre_tokenizers.ByteLevel()
    tokenizer.decoder = library.decoders.ByteLevel()
    trainer = library.trainers.BpeTrainer(
        vocab_size=most,
        min_frequency=2,
        special_tokens=list(_SPECIAL),
        initial_alphabet=library.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return Tokenizer(json.dumps(json.loads(tokenizer.to_str()) | {"post_processor": _marking()}))


def read_tokenizer(source: str) -> Tokenizer:
    """Reads a `tokenizer.json`: that file, the one in a folder, or that of hf:REPO."""
    path = locate(source, [TOKENIZER])
    if path.suffix.lower() != ".json" or path.is_dir():
        path = (path.parent if path.is_file() else path) / TOKENIZER
    try:
        tokenizer = Tokenizer(path.read_text(encoding="utf-8-sig"))
        tokenizer.encode(["a"])
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # The library raises plain ones.
        raise InputError(f"{path} is no tokeniser of Hugging Face's ({error!r}).") from None
    return tokenizer


def _cleaned(text: str) -> str:
    """Returns the text in one form, however its file stored accents and the ends of lines."""
    whole = text.encode(errors="replace").decode()  # JSON can hold half of a character.
    return unicodedata.normalize("NFC", whole).replace("\r\n", "\n")


def _import_library() -> Any:
    if not find_spec("tokenizers"):
        raise InputError(
            'this tokeniser needs a library: pip install ".[text]". --tokenizer=characters and '
            "bytes need none."
        )
    import tokenizers

    return tokenizers


def _describe_symbols(symbols: Sequence[str]) -> dict[str, Any]:
    """Returns the `tokenizer.json` that gives each symbol a token: a BPE that merges nothing."""
    model = {
        "type": "BPE",
        "vocab": {token: number for number, token in enumerate((*_SPECIAL, *symbols))},
        "merges": [],
        "unk_token": _UNKNOWN,
        "byte_fallback": tuple(symbols) == _BYTE_TOKENS,
    }
    return {"version": "1.0", "model": model, "post_processor": _marking()}


def _marking() -> dict[str, Any]:
    """Returns the step of a `tokenizer.json` that marks each text's start and end."""
    start, end = ([token, _SPECIAL.index(token)] for token in (_START, _END))
    return {"type": "BertProcessing", "cls": start, "sep": end}
