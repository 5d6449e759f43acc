"""A rollout token by token, with what the page can colour each token by."""

from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray
from tokenizers.decoders import DecodeStream

from bus.recording.history import StoredSample
from deploy.inspection.views import Json
from schemas.columns import LOGPROBS, TOKENS, dense

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MOST_UNWRITTEN = 64
"""At every token, the stream decodes all that it holds back. A collapsed model may sample thousands of stray bytes."""


def token_view(stored: StoredSample, tokenizer: "Tokenizer | None", experts: NDArray[Any] | None) -> Json:
    """Describe one sample. `experts` is one layer's routes, which the last token has none of."""
    ids: list[int] = dense(stored.columns, TOKENS).tolist()
    return {
        "ids": ids,
        "pieces": token_pieces(ids, tokenizer) if tokenizer else [f"{token} " for token in ids],
        "logprobs": dense(stored.columns, LOGPROBS).astype(float).round(5).tolist(),
        "spans": [{"start": span.start, "end": span.end, "weights": span.label} for span in stored.sample.sampled],
        "experts": None if experts is None else experts.tolist(),
    }


def token_pieces(ids: list[int], tokenizer: "Tokenizer") -> list[str]:
    """The text that each token adds. A character of several tokens belongs to the last of them."""
    stream = _new_stream()
    pieces: list[str] = []
    unwritten: list[int] = []
    for token in ids:
        unwritten.append(token)
        try:
            piece = stream.step(tokenizer, token)
        except Exception:  # With byte fallback, a stray byte spoils the character before it, and the stream gives up.
            piece, stream = tokenizer.decode(unwritten, skip_special_tokens=False), _new_stream()
            stream.step(tokenizer, token)  # A decoder may strip the space before a stream's first token.
        if piece is None and len(unwritten) >= _MOST_UNWRITTEN:
            piece, stream = tokenizer.decode(unwritten, skip_special_tokens=False), _new_stream()
        if piece is not None:
            unwritten = []
        pieces.append(piece or "")
    if unwritten:  # The sample ends in the middle of a character.
        pieces[-1] = tokenizer.decode(unwritten, skip_special_tokens=False)
    return pieces


def _new_stream() -> DecodeStream:
    return DecodeStream(skip_special_tokens=False)
