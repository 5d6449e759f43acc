"""Turning a run's tokens into text, or warning that its tokenizer cannot be loaded."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from bus.recording.history import History
from bus.recording.reader import Warn
from schemas.config.model import ModelConfig
from schemas.errors import ModelError
from schemas.model.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer


Decode = Callable[[list[int]], str]


def find_decoder(history: History, warn: Warn) -> Decode | None:
    """Return a function from tokens to text, or warn and return None if the tokenizer cannot be loaded."""
    return load_decoder(history.config.model, warn)


def load_decoder(model: ModelConfig, warn: Warn) -> Decode | None:
    return decoder_of(load_backend_tokenizer(model, warn, loss="showing ids and no text"))


def load_backend_tokenizer(model: ModelConfig, warn: Warn, *, loss: str) -> "Tokenizer | None":
    """Load the tokenizer, or warn of the `loss` and return None."""
    try:
        tokenizer: Tokenizer = load_tokenizer(model.without_missing_snapshot()).backend_tokenizer
    except ModelError as error:
        warn(f"{loss}: {error}")
        return None
    return tokenizer


def decoder_of(tokenizer: "Tokenizer | None") -> Decode | None:
    return None if tokenizer is None else partial(tokenizer.decode, skip_special_tokens=False)
