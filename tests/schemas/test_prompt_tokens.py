import pytest

from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.model.prompt_tokens import TooManyTokens, encode_prompt
from schemas.model.tokenizer import load_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    """It makes a token of each digit."""
    return load_tokenizer(ModelConfig(name=TINY_MODEL))


def test_long_text_that_is_counted_first_gets_the_ids_of_the_whole(tokenizer):
    text = tokenizer.eos_token * 30_000  # Some of these lie across a cut between two pieces.

    assert encode_prompt(tokenizer, text, 30_001) == [tokenizer.eos_token_id] * 30_000


def test_counting_stops_soon_after_the_limit(tokenizer):
    with pytest.raises(TooManyTokens) as raised:
        encode_prompt(tokenizer, "1" * 100_000_000, 1000)

    assert 1000 < raised.value.counted < 100_000


def test_half_of_a_surrogate_pair_is_named(tokenizer):
    with pytest.raises(UnicodeEncodeError, match="surrogates not allowed"):
        encode_prompt(tokenizer, "1\ud83d", 1000)
