"""Weights in Hugging Face format, for engines to reload and for users to keep."""

from pathlib import Path

from safetensors import SafetensorError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from schemas.errors import RunError

_SHARD_SIZE = "5GB"


class Exporter:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model = model
        self._tokenizer = tokenizer

    def save(self, directory: Path) -> None:
        """Write a model that `from_pretrained` loads, with the tensor names of the hub rather than of the modules."""
        try:
            self._model.save_pretrained(directory, max_shard_size=_SHARD_SIZE)
        except SafetensorError as error:
            raise RunError(f"cannot write weights to {directory}: {error}") from None
        self._tokenizer.save_pretrained(directory)
