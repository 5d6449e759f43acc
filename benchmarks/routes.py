"""`python -m benchmarks.routes`: decoding and checking an engine's routes, on one core."""

import time
from statistics import median

import click
import pybase64

from benchmarks.workloads import LAYOUT, WORKLOADS
from schemas.routed_experts import decode_response, encode_npy


@click.command(help=__doc__)
def main() -> None:
    for name in "math", "short":
        rows = [each.routes for each in WORKLOADS[name].samples()[:128] if each.routes is not None]
        raw = [
            {"data": pybase64.b64encode_as_string(each.tobytes()), "shape": list(each.shape), "start": 0}
            for each in rows
        ]
        for form, payloads in ("stock", list(map(encode_npy, rows))), ("raw", raw):
            choices = [
                {"token_ids": [0] * len(each), "routed_experts": sent}
                for each, sent in zip(rows, payloads, strict=True)
            ]
            seconds = []
            for _ in range(7):
                began = time.process_time()
                for choice in choices:
                    decode_response({"choices": [choice]}, layout=LAYOUT, prompt_len=1)
                seconds.append(time.process_time() - began)
            click.echo(
                f"{name:<6} {form:<6} {sum(each.nbytes for each in rows) / median(seconds) / 1e6:,.0f} MB/s of routes"
            )


if __name__ == "__main__":
    main()
