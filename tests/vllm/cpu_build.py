"""The settings under which vLLM's CPU build serves a tiny model."""

from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".venv-vllm" / "bin" / "python"
_ARGUMENTS = {
    "enforce_eager": "true",
    "block_size": 32,
    "max_num_batched_tokens": 512,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.05,
    "worker_cls": "cpu_worker.Worker",
}
_VARIABLES = {
    "PYTHONPATH": Path(__file__).with_name("plugin"),
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": 1,  # The sampler would compile, which takes a minute and a C++ compiler.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": 0,
    "UCX_TLS": "tcp,self",
    "UCX_NET_DEVICES": "lo",
}
ON_VLLM = [
    "model.dtype=bfloat16",
    "inference.engine=vllm",
    "inference.max_num_seqs=64",
    f"inference.vllm.python={PYTHON}",
    *(f"inference.vllm.args.{name}={value}" for name, value in _ARGUMENTS.items()),
    *(f"inference.vllm.env.{name}={value}" for name, value in _VARIABLES.items()),
]
