"""`POST /inference/v1/generate`: tokens in, tokens out, with their logprobs, routed experts and weight versions."""

import time

import numpy as np
from starlette.requests import Request
from starlette.responses import Response

from producers.engine.frontend import Frontend
from producers.engine.generation import Generation, RankedToken, Sequence
from producers.engine.protocol import GenerateRequest, Json, body_of, json_response, parse
from producers.engine.replies import LOWEST_LOGPROB, await_end, stream, streamed_usage, usage
from schemas.routed_experts import MoeLayout, encode_npy

_ALWAYS_NULL = dict.fromkeys(
    [
        "prompt_token_id_logprobs",
        "prompt_token_ids",
        "mm_placeholders",
        "metrics",
        "ec_transfer_params",
    ]
)


async def generate(frontend: Frontend, request: Request) -> Response:
    body = parse(await body_of(request), GenerateRequest)
    generation = await frontend.start(request, body, body.token_ids, body.sampling_params, "generate-tokens-")
    common = {"request_id": generation.request_id, "output_mode": "tokens"}

    def chunk(sequence: Sequence, start: int, end: int, finished: bool) -> Json:
        content = {**common, "usage": None, "choices": [_choice(frontend, generation, sequence, start, end, finished)]}
        transfer = frontend.transfer_params(request, body, generation) if finished else None
        return {**content, "kv_transfer_params": transfer} if transfer else content

    def last() -> Json:
        return {**common, "usage": streamed_usage(generation), "choices": []}

    if body.stream:
        return stream(frontend.scheduler, generation, chunk, last if body.streams_usage else None)
    await await_end(frontend.scheduler, request, generation)
    return json_response(
        {
            **common,
            **_ALWAYS_NULL,
            "prompt_logprobs": _prompt_logprobs(frontend, generation, body.sampling_params.detokenize is not False),
            "model": frontend.model_name,
            "created": int(time.time()),
            "usage": usage(generation),
            "kv_transfer_params": frontend.transfer_params(request, body, generation),
            "choices": [
                _choice(frontend, generation, each, 0, len(each.tokens), True) for each in generation.sequences
            ],
        }
    )


def _choice(
    frontend: Frontend, generation: Generation, sequence: Sequence, start: int, end: int, finished: bool
) -> Json:
    """One choice of a reply, with tokens `start` to `end`. Routes and versions are sent whole, when it finishes."""
    reports = sequence.sampling.logprobs is not None
    return {
        "index": sequence.index,
        "finish_reason": sequence.finish_reason if finished else None,
        "stop_reason": frontend.stop_reason(sequence) if finished else None,
        "token_ids": sequence.tokens[start:end],
        "routed_experts": _routes(generation, sequence, frontend.layout) if finished else None,
        "sampling_mask": sequence.kept[start:end] or None,
        "weight_versions": _spans(sequence) if finished else None,
        "logprobs": {"content": [_logprob(sequence, at) for at in range(start, end)]} if reports else None,
    }


def _logprob(sequence: Sequence, at: int) -> Json:
    sampled = {"token_id": sequence.tokens[at], "logprob": sequence.logprobs[at], "rank": sequence.ranks[at]}
    if not sequence.top_logprobs:
        return {**sampled, "top_logprobs": [sampled]}
    others = [
        {"token_id": token, "logprob": max(logprob, LOWEST_LOGPROB), "rank": rank}
        for rank, (token, logprob) in enumerate(sequence.top_logprobs[at], start=1)
        if token != sequence.tokens[at]
    ]
    # vLLM lists the sampled token first, and then cuts the list to the number asked for.
    return {**sampled, "top_logprobs": [sampled, *others][: sequence.sampling.logprobs]}


def _prompt_logprobs(frontend: Frontend, generation: Generation, detokenize: bool) -> list[Json | None] | None:
    """A table by token id for each of the prompt's tokens, and None for the first, which nothing predicts."""
    if generation.prompt_logprobs is None:
        return None

    def entry(ranked: RankedToken) -> Json:
        text = frontend.tokenizer.decode([ranked.token]) if detokenize else None
        return {"logprob": max(ranked.logprob, LOWEST_LOGPROB), "rank": ranked.rank, "decoded_token": text}

    return [None, *({str(each.token): entry(each) for each in position} for position in generation.prompt_logprobs)]


def _routes(generation: Generation, sequence: Sequence, layout: MoeLayout | None) -> str | None:
    """Encode a sequence's routed experts as vLLM does: over all decoder layers, with zeros in the dense ones."""
    if layout is None or not sequence.tokens:
        return None
    taken = np.frombuffer(generation.prompt_routes + sequence.routes, layout.dtype)
    rows = taken.reshape(-1, len(layout.moe_layers), layout.top_k)
    all_layers = np.zeros((len(rows), layout.num_layers, layout.top_k), layout.dtype)
    all_layers[:, layout.moe_layers] = rows
    return encode_npy(all_layers)


def _spans(sequence: Sequence) -> list[Json]:
    ends = [start for _, start in sequence.versions[1:]] + [len(sequence.tokens)]
    return [
        {"version": version, "start": start, "end": end}
        for (version, start), end in zip(sequence.versions, ends, strict=False)
    ]
