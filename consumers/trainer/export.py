"""Weights in Hugging Face format, for engines to reload and for users to keep."""

from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

_SHARD_SIZE = "5GB"


class Exporter:
    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self._model = model
        self._tokenizer = tokenizer

    def save(self, directory: Path) -> None:
        """Write a model that `from_pretrained` loads, with the tensor names of the hub rather than of the modules."""
        self._model.save_pretrained(directory, max_shard_size=_SHARD_SIZE)
        self._tokenizer.save_pretrained(directory)
