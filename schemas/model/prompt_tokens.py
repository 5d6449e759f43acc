"""Tokenising a prompt of any size. The tokenizers library needs hundreds of bytes a token, and aborts without them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PIECE_CHARACTERS = 1 << 16


class TooManyTokens(Exception):
    """The text is far longer than the limit. `counted` is how many tokens were seen before the count was given up."""

    def __init__(self, counted: int) -> None:
        super().__init__(counted)
        self.counted = counted


def encode_prompt(
    tokenizer: "PreTrainedTokenizerBase", text: str, max_tokens: int | None, *, add_special_tokens: bool = False
) -> list[int]:
    """Return the ids of `text`, at a cost that `max_tokens` bounds. The caller still has to check their number.

    Raises `TooManyTokens` for more than twice `max_tokens`, and `UnicodeEncodeError` for half of a surrogate pair.
    """
    text.encode()  # The tokenizer's own error says only that its input is not a string.
    if max_tokens and len(text) > max(2 * max_tokens, _PIECE_CHARACTERS):
        counted = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            counted += len(tokenizer.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False))
            # A cut can add a few tokens, so the pieces' count decides only with a wide margin.
            if counted > 2 * max_tokens:
                raise TooManyTokens(counted)
    return list(tokenizer.encode(text, add_special_tokens=add_special_tokens))
