"""The engine's frontend: it validates a request from either endpoint, and submits it to the scheduler."""

import secrets
from collections.abc import Callable

from starlette.requests import Request
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from producers.engine.generation import Generation, Sampling, Sequence
from producers.engine.kv_transfer import KvTransfer
from producers.engine.model import context_length, end_tokens
from producers.engine.protocol import MAX_LOGPROBS, Envelope, Json, SamplingParams
from producers.engine.scheduler import Scheduler
from producers.middleware.asgi import HttpError
from producers.middleware.route_relay import RECOMPUTED
from schemas.engine_api import MAX_REQUEST_STOPS, MIN_TEMPERATURE
from schemas.model.stop_strings import StopMatcher


class Frontend:
    """What the HTTP handlers work with: the scheduler, the tokenizer and the limits of the model."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        scheduler: Scheduler,
        transfer: KvTransfer,
        *,
        name: str,
        max_model_len: int | None,
        with_sampling_mask: bool,
    ) -> None:
        self._with_sampling_mask = with_sampling_mask
        self.model_name = name
        self.max_model_len = context_length(model, max_model_len)
        self.tokenizer = tokenizer
        self.scheduler = scheduler
        self.transfer = transfer
        self.layout = scheduler.runner.model.layout
        self._vocabulary: int = model.config.get_text_config().vocab_size
        self._end_tokens = frozenset(token for token in end_tokens(model, tokenizer) if token < self._vocabulary)

    async def start(
        self, request: Request, envelope: Envelope, prompt: list[int], params: SamplingParams, id_prefix: str
    ) -> Generation:
        """Validate a request and submit it to the scheduler. Raises `HttpError`."""
        if envelope.model not in (None, "", self.model_name):
            raise HttpError(
                404, f"The model `{envelope.model}` does not exist. Valid aliases: {self.model_name}.", "model"
            )
        self._check_prompt(prompt)
        start = params.routed_experts_prompt_start or 0
        if not 0 <= start <= len(prompt):
            raise _invalid("routed_experts_prompt_start", f"between 0 and the prompt length ({len(prompt)})", start)
        name = request.headers.get("x-request-id") or envelope.request_id or secrets.token_hex(8)
        generation = Generation(id_prefix + name, prompt, self._sampling(params, len(prompt)), start)
        generation.streams = bool(envelope.stream)
        if stop := params.stop_strings():
            tokenizer, skip = self.tokenizer.backend_tokenizer, params.skip_special_tokens is not False
            for sequence in generation.sequences:
                sequence.stop_matcher = StopMatcher(tokenizer, stop, prompt, skip_special_tokens=skip)
        if leg := envelope.kv_transfer_params:
            self.transfer.require_role(leg)
            generation.exports_cache = leg.do_remote_decode
            if leg.do_remote_prefill:
                self.scheduler.require_accepting()
                generation.imported = await self.transfer.pull(leg, prompt)
                if (self.layout and start < len(prompt)) or params.prompt_logprobs is not None:
                    generation.imported = None  # Only computing the prompt gives its rows and its logprobs.
                generation.routes_start = max(0, start if leg.asked_prompt_start is None else leg.asked_prompt_start)
        self.scheduler.submit(generation)
        return generation

    def transfer_params(self, request: Request, envelope: Envelope, generation: Generation) -> Json | None:
        """The reply's `kv_transfer_params`."""
        if generation.exported:
            # The address at which the router reached this engine, which unlike the bound one is never a wildcard.
            return self.transfer.offer(generation.exported, generation.prompt, *request.scope["server"])
        if envelope.kv_transfer_params and envelope.kv_transfer_params.do_remote_prefill and not generation.used_import:
            return {RECOMPUTED: True}
        return None

    def _check_prompt(self, prompt: list[int]) -> None:
        if not 0 < len(prompt) < self.max_model_len:
            raise _invalid("token_ids", f"1 to {self.max_model_len - 1} tokens, for the model's length", len(prompt))
        self._check_tokens(prompt)

    def _check_tokens(self, tokens: list[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocabulary:
                raise HttpError(400, f"Token id {token} is out of vocabulary")

    def _sampling(self, params: SamplingParams, prompt_length: int) -> Sampling:
        _check_ranges(params, self.scheduler.max_num_seqs)
        self._check_tokens(params.stop_token_ids or [])
        room = self.max_model_len - prompt_length
        greedy = params.temperature == 0
        if self._with_sampling_mask and (greedy or (params.top_k or 0) <= 0):
            raise HttpError(
                400,
                "This engine returns sampling masks, because its config sets sampling.top_p or sampling.top_k. "
                "So a request needs temperature > 0 and top_k > 0.",
                "temperature" if greedy else "top_k",
            )
        return Sampling(
            n=params.n or 1,
            seed=secrets.randbits(64) if params.seed in (None, -1) else (params.seed or 0) % 2**64,
            temperature=0 if greedy else max(params.temperature or 1.0, MIN_TEMPERATURE),
            top_p=1.0 if greedy else params.top_p or 1.0,
            top_k=0 if greedy else min(max(params.top_k or 0, 0), self._vocabulary),
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=params.min_tokens or 0,
            stop_tokens=frozenset(params.stop_token_ids or ())
            | (frozenset() if params.ignore_eos else self._end_tokens),
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
            returns_mask=self._with_sampling_mask,
        )

    def stop_reason(self, sequence: Sequence) -> int | str | None:
        """The string or token that stopped a sequence. As in vLLM, None for the tokenizer's end-of-sequence token."""
        if sequence.stop_string:
            return sequence.stop_string
        if sequence.finish_reason != "stop" or sequence.tokens[-1] == self.tokenizer.eos_token_id:
            return None
        return sequence.tokens[-1]


def _check_ranges(params: SamplingParams, max_n: int) -> None:
    if unsupported := params.unsupported():
        raise HttpError(400, f"The embedded engine does not support {', '.join(unsupported)}.", unsupported[0])
    stop = params.stop_strings()
    if len(stop) > MAX_REQUEST_STOPS or "" in stop:
        raise _invalid("stop", f"at most {MAX_REQUEST_STOPS} strings, none of them empty", f"{stop!r:.200}")
    rules: list[tuple[str, str, Callable[[float], bool]]] = [
        ("n", f"between 1 and inference.max_num_seqs ({max_n})", lambda value: 1 <= value <= max_n),
        ("temperature", "non-negative and at most 1e6", lambda value: 0 <= value <= 1e6),
        ("top_p", "in (0, 1]", lambda value: 0 < value <= 1),
        ("top_k", "0 (to disable it) or at least 1", lambda value: value >= -1),
        ("max_tokens", "at least 1", lambda value: value >= 1),
        ("min_tokens", "between 0 and max_tokens", lambda value: 0 <= value <= (params.max_tokens or value)),
        ("logprobs", f"between 0 and {MAX_LOGPROBS}", lambda value: 0 <= value <= MAX_LOGPROBS),
        ("prompt_logprobs", f"between 0 and {MAX_LOGPROBS}", lambda value: 0 <= value <= MAX_LOGPROBS),
    ]
    for name, expected, holds in rules:
        value = getattr(params, name)
        if value is not None and not holds(value):
            raise _invalid(name, expected, value)


def _invalid(param: str, expected: str, found: object) -> HttpError:
    return HttpError(400, f"{param} must be {expected}, got {found}.", param)
