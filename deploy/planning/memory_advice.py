"""Which keys to change when a process runs out of memory."""

from schemas.config.run import RunConfig


def memory_advice(config: RunConfig, role: str) -> str:
    """Say what lowers the memory of a process in `role`, with the present values. The cheapest change comes first."""
    if role == "trainer":
        return _trainer_advice(config)
    if role == "engine":
        return _engine_advice(config)
    if role == "teacher" and (teacher := config.teacher):
        advice = f"Lower teacher.max_num_seqs (now {teacher.max_num_seqs}) or inference.max_model_len"
        if config.teacher_engine == "vllm":
            advice += (
                f", raise teacher.tensor_parallel (now {teacher.tensor_parallel}), "
                "or change teacher.vllm.args.gpu_memory_utilization"
            )
        return advice
    if role == "engine_admin" and (transfer := config.inference.weight_transfer) != "filesystem":
        where = "room on the first trainer rank's GPU" if transfer == "nccl" else "host memory"
        return f'The {transfer} sender needs {where}; set inference.weight_transfer = "filesystem", which has no sender'
    return f"Lower packer.groups_per_step (now {config.packer.groups_per_step}), or give the run more host memory"


def _trainer_advice(config: RunConfig) -> str:
    trainer = config.trainer
    activations = "" if trainer.activation_checkpointing else "set trainer.activation_checkpointing = true, or "
    adapters = (
        "" if trainer.lora else ", or train adapters with [trainer.lora] (in a new --out, once a step has been trained)"
    )
    offload = "" if trainer.offload_optimizer or trainer.lora else ", set trainer.offload_optimizer = true"
    replicas = f", lower trainer.replicas (now {trainer.replicas})" if trainer.replicas > 1 else ""
    return (
        f"For less activation memory, {activations}lower packer.max_tokens (now {config.packer.max_tokens}); "
        "trainer.context_parallel keeps longer samples whole. For less of the weights and the optimiser on each GPU, "
        f"raise trainer.ranks (now {trainer.ranks}){replicas}{offload}{adapters}"
    )


def _engine_advice(config: RunConfig) -> str:
    inference = config.inference
    advice = (
        f"Lower inference.max_num_seqs (now {inference.max_num_seqs}) "
        f"or inference.max_model_len (now {inference.max_model_len or 'the limit of the model'})"
    )
    if inference.engine != "vllm":
        return advice
    return (
        f"{advice}, or raise inference.parallel.tensor (now {inference.parallel.tensor}). "
        "Raise inference.vllm.args.gpu_memory_utilization if the KV cache is too small, and lower it otherwise"
    )
