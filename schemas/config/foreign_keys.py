"""Keys that users of verl, prime-rl, slime, TRL and their like bring, and what to tell them.

A name matches the end of a dotted key, and the longest match wins. Every key of rollbus in an answer is in backticks,
so that a test can check that it exists. Another test checks that docs/migrating.md agrees with the answers.
"""

_SAME = {
    "max_steps": "total_training_steps num_rollout",
    "seed": "seed rollout_seed",
    "model.name": "model.path model.name hf_checkpoint model_name model_name_or_path",
    "model.dtype": "dtype torch_dtype",
    "env.NAME.tasks": "train_files prompt_data",
    "env.NAME.dataset": "dataset_name",
    "env.NAME.prompt_column": "prompt_key input_key",
    "env.NAME.answer_column": "label_key",
    "env.NAME.reward": "custom_reward_function.path custom_reward_function.name custom_rm_path reward_funcs",
    "env.NAME.score_groups": "group_rm",
    "env.NAME.overlong_buffer_tokens": "overlong_buffer.len overlong_buffer_cfg.len",
    "env.NAME.overlong_penalty": "overlong_buffer.penalty_factor overlong_buffer_cfg.penalty_factor",
    "env.NAME.signal_metric": "filter_groups.metric",
    "env.NAME.turn_discount": "turn_discount",
    "eval.env.NAME.tasks": "val_files eval_prompt_data",
    "eval.every": "test_freq eval_interval eval_steps eval.interval",
    "eval.rollouts": "val_kwargs.n n_samples_per_eval_prompt num_generations_eval eval.n eval.group_size "
    "eval.rollouts_per_example eval.num_generations",
    "eval.temperature": "val_kwargs.temperature eval_temperature eval.sampling.temperature",
    "sampling.temperature": "temperature rollout_temperature",
    "sampling.top_p": "top_p rollout_top_p",
    "sampling.top_k": "top_k rollout_top_k",
    "sampling.stop": "stop rollout_stop stop_strings",
    "sampling.max_tokens": "max_response_length response_length rollout_max_response_len max_completion_length "
    "max_completion_tokens max_new_tokens sampling.max_tokens",
    "sampling.chat_template_args": "chat_template_kwargs apply_chat_template_kwargs",
    "sampling.reply_format": "tool_call_parser multi_turn.format",
    "rollouts.group_size": "rollout.n rollouts.n sampling.n num_generations n_samples_per_prompt rollouts_per_example",
    "packer.groups_per_step": "train_batch_size rollout_batch_size",
    "packer.max_policy_lag": "max_async_level max_staleness",
    "packer.late_groups": "max_off_policy_strategy",
    "packer.max_tokens": "ppo_max_token_len_per_gpu max_tokens_per_gpu",
    "packer.pad_multiple": "pad_to_multiple_of",
    "packer.drop_no_signal": "filter_groups.enable online_difficulty_filtering",
    "trainer.lr": "lr learning_rate",
    "trainer.betas": "betas adam_beta1 adam_beta2 optim.betas1 optim.betas2",
    "trainer.eps": "adam_epsilon optim.eps",
    "trainer.max_grad_norm": "grad_clip clip_grad optim.max_norm",
    "trainer.warmup_steps": "lr_warmup_steps",
    "trainer.lr_decay": "lr_scheduler_type lr_decay_style scheduler.type",
    "trainer.min_lr_fraction": "min_lr_ratio",
    "trainer.ranks": "num_train_gpus",
    "trainer.expert_parallel": "expert_model_parallel_size model.ep trainer.ep",
    "trainer.context_parallel": "ulysses_sequence_parallel_size context_parallel_size model.cp",
    "trainer.replicas": "dp_replicate",
    "trainer.offload_optimizer": "optimizer_offload optim_cpu_offload optimizer_cpu_offload",
    "trainer.activation_checkpointing": "enable_gradient_checkpointing gradient_checkpointing",
    "trainer.attention": "attn_implementation model.attn",
    "trainer.compile": "torch_compile use_torch_compile model.compile",
    "trainer.replay_routes": "enable_rollout_routing_replay use_rollout_routing_replay enable_router_replay",
    "trainer.updates_per_step": "num_steps_per_rollout",
    "trainer.lora.rank": "lora_rank lora_r lora.r lora.rank",
    "trainer.lora.alpha": "lora_alpha lora.alpha",
    "trainer.loss.clip_low": "clip_ratio_low epsilon_low",
    "trainer.loss.clip_high": "clip_ratio_high epsilon_high eps_clip_high",
    "trainer.loss.max_divergence": "dppo_mask_low dppo_mask_high",
    "trainer.loss.entropy_bonus": "entropy_coeff entropy_coef",
    "trainer.loss.kl_coef": "kl_loss_coef",
    "trainer.loss.distill_coef": "distillation_loss_coef opd_kl_coef",
    "teacher.name": "teacher_model_name_or_path",
    "teacher.url": "teacher_model_server_url",
    "checkpoint.every": "save_freq save_interval save_steps ckpt.interval checkpoint.interval ckpt",
    "checkpoint.keep": "max_actor_ckpt_to_keep save_total_limit keep_last",
    "checkpoint.keep_every": "keep_interval",
    "keep_models.best": "metric_for_best_model",
    "inference.max_model_len": "max_model_len vllm_max_model_length",
    "inference.max_num_seqs": "max_num_seqs",
    "inference.parallel.tensor": "rollout.tensor_model_parallel_size vllm_tensor_parallel_size "
    "inference.tensor_parallel_size vllm.tensor_parallel_size rollout_num_gpus_per_engine parallel.tp",
    "inference.parallel.data": "parallel.dp rollout.data_parallel_size vllm.data_parallel_size",
    "inference.parallel.expert": "vllm.enable_expert_parallel",
    "inference.external.url": "vllm_server_base_url",
    "monitor.wandb.project": "project_name wandb_project wandb.project",
    "monitor.wandb.name": "experiment_name run_name wandb.name",
}
"""By a key of rollbus, the names that mean the same elsewhere."""

_DIFFERENT = {
    "set `packer.groups_per_step`, which counts tasks; a step has `rollouts.group_size` rollouts of each": "batch_size",
    "set `packer.groups_per_step`, which counts tasks and not completions": "generation_batch_size",
    "set `packer.max_policy_lag`, where 0 is synchronous": "trainer_mode",
    "set `rollouts.max_groups_in_flight`, which counts groups for each worker": "concurrency.max_inflight",
    "set `trainer.updates_per_step`, which counts updates and not micro-batches": "steps_per_generation",
    "set `trainer.replicas`, which is the number of copies and not the ranks of each": "fsdp_size",
    "set `trainer.min_lr_fraction`, which is a fraction of `trainer.lr`": "scheduler.min_lr",
    "set `trainer.activation_checkpointing` to true": "model.ac",
    "set `trainer.skip_zero_advantages` to save their compute, or `packer.drop_no_signal` to replace such "
    "groups": "filter_zero_advantages",
    'set `model.dtype` to "bfloat16"': "bf16",
    "set `inference.weight_transfer`": "weight_broadcast.type",
    "set `packer.max_policy_lag` for how far workers run ahead, and `packer.late_groups` and `packer.max_late_lag` "
    "for slow groups": "max_off_policy_steps max_off_policy_threshold",
    "set `trainer.updates_per_step`, which is the number of updates in a step and not their size": "ppo_mini_batch_size "
    "mini_batch_size global_batch_size",
    "set `sampling.max_tokens` for a reply, or `packer.max_tokens` for a micro-batch": "max_tokens",
    "set `inference.max_model_len` for a conversation, and `packer.max_tokens` for a micro-batch": "seq_len",
    "set `trainer.loss.clip_low` and `trainer.loss.clip_high`": "clip_ratio eps_clip",
    "set `trainer.loss.clip_low` and `trainer.loss.clip_high` for the clip, or `trainer.eps` for AdamW": "epsilon",
    "set `trainer.loss.kl_coef` for the KL to the reference, or `trainer.betas` for AdamW": "beta",
    "set `trainer.loss.kl_coef` above 0": "use_kl_loss",
    "set `trainer.loss.kl_estimator` to k3 or unbiased": "kl_loss_type use_bias_correction_kl",
    "set `trainer.loss.aggregation` to token_mean, sample_mean or constant": "loss_agg_mode calculate_per_token_loss",
    "set `trainer.loss.max_ratio`, which caps both the clipped ratio and the weight for the sampler": "clip_ratio_c "
    "eps_clip_c tis_clip rollout_is_threshold vllm_importance_sampling_clip_max delta",
    "set `teacher.name` or `teacher.url`, and `trainer.loss.distill_coef` above 0": "use_opd opd_type",
    "set `packer.advantage` and `trainer.loss`, and `teacher` to distil": "algo.type",
    "set `packer.drop_no_signal` to true": "dynamic_sampling_filter_path",
    "set `env.NAME.overlong_buffer_tokens` above 0": "overlong_buffer.enable overlong_buffer_cfg.enable",
    "set `keep_models.best` to a metric of the evaluations": "load_best_model_at_end keep_best",
    "set `keep_models.every` for Hugging Face models, or `checkpoint.keep` for the latest checkpoints": "hf_every",
    "set `eval.rollouts`, and pass@K is given for each power of two up to it": "eval.pass_at",
    "set `env.NAME.holdout`, or `eval.env.NAME` for tasks that are evaluated whole": "eval.source eval.num_examples",
    "set `trainer.loss.type` and `trainer.loss.aggregation`, whose values differ": "loss_type loss_mode",
    'set `trainer.loss.type` to "gspo" for a ratio for each sample': "importance_sampling_level",
    "set `packer.advantage` to mean, normalized or leave_one_out; none has a critic": "adv_estimator advantage_estimator",
    "set `packer.advantage` to normalized to divide by the group's deviation, or to mean not to": "scale_rewards "
    "norm_adv_by_std_in_grpo disable_grpo_std_normalization",
    "set `trainer.lora.targets`, which takes patterns such as *.q_proj": "target_modules",
    "set `trainer.warmup_steps`, which counts steps": "warmup_ratio lr_warmup_steps_ratio",
    "set `trainer.ranks` for processes, or `trainer.lora.rank` for adapters": "trainer.rank",
    "set `trainer.ranks` for the trainer, and `inference.deployment` for the engines": "n_gpus_per_node nnodes "
    "actor_num_nodes actor_num_gpus_per_node",
    "set `inference.deployment.engines_per_node`; each has `inference.parallel.tensor` GPUs": "num_infer_gpus "
    "rollout_num_gpus inference.engines",
    "set gpu_memory_utilization in `inference.vllm.args`": "gpu_memory_utilization vllm_gpu_memory_utilization",
    "set enforce_eager in `inference.vllm.args`": "enforce_eager",
    'set `inference.engine` to "vllm"': "use_vllm rollout.name",
    "set `monitor.wandb.project` or `monitor.tensorboard`": "logger report_to use_wandb",
    "set `keep_models.lower_is_better`, which is the opposite": "greater_is_better",
    "set `env.NAME.tasks` for a file, or `env.NAME.name` for a task of reasoning-gym": "task",
    "set `env.NAME`, a section for each environment": "orchestrator.env train.env train.source",
    'set `env.NAME.at_limit` to "mask"': "mask_truncated_completions",
    'set `env.NAME.at_limit` to "zero"': "zero_reward_on_non_stop",
    "give the option --out": "output_dir default_local_dir",
    "give the same --out again to resume": "resume_mode resume_from_path resume_from_checkpoint",
    "run rollbus eval": "val_only",
}
"""By the answer, names for which no key of rollbus takes the same value."""

_UNSUPPORTED = {
    "": "min_p repetition_penalty presence_penalty frequency_penalty min_tokens ignore_eos lora_dropout lora.dropout "
    "sync_ref_model top_entropy_quantile router_aux_loss_coef trust_remote_code param_offload "
    "pipeline_model_parallel_size sequence_parallel oversampling_factor off_policy_mask_threshold use_adaptive_entropy",
    "each rollout is trained on once": "ppo_epochs num_iterations",
    "a run's length is `max_steps`": "total_epochs num_train_epochs num_epochs epochs",
    "micro-batches are packed by tokens, up to `packer.max_tokens`": "micro_batch_size ppo_micro_batch_size "
    "ppo_micro_batch_size_per_gpu log_prob_micro_batch_size_per_gpu per_device_train_batch_size "
    "gradient_accumulation_steps use_dynamic_bsz use_dynamic_batch_size use_remove_padding",
    "the KL is never part of the reward; `trainer.loss.kl_coef` adds it to the loss": "use_kl_in_reward kl_penalty "
    "kl_ctrl.kl_coef kl_ctrl.type",
    "prompts are neither cut nor filtered; `inference.max_model_len` bounds prompt and reply together": "max_prompt_length "
    "filter_overlong_prompts data.truncation",
    "the loss always corrects for the sampler, up to `trainer.loss.max_ratio`": "use_tis rollout_is bypass_mode "
    "vllm_importance_sampling_mode",
    "no loss penalises the log ratio to the engine; `trainer.loss.kl_coef` is towards the starting model": "kl_tau",
    "a step is `packer.groups_per_step` groups, whatever their tokens": "token_batch_size",
    "the built-in length penalty is `env.NAME.overlong_penalty`": "algo.length_penalty",
    "only `trainer.offload_optimizer` offloads": "ac_offloading fsdp_cpu_offload",
    "there is no critic": "lam critic_warmup vf_coef cliprange_value",
    "the optimiser is AdamW": "optimizer optim optim.type",
    "the trainer has no tensor parallelism": "tensor_model_parallel_size model.tp",
    "engines and the trainer run at the same time": "colocate hybrid_engine vllm_mode",
    "there is always an evaluation before the first step": "val_before_train eval_on_start",
    "evaluations sample with `sampling` but for `eval.temperature`": "eval_top_p eval_max_response_len eval.top_p "
    "eval.top_k eval.max_tokens eval.sampling.max_completion_tokens val_kwargs.top_p val_kwargs.top_k val_kwargs.do_sample",
    "rewards come in parts from one function, which adds them up": "reward_weights multi_objective_aggregation",
    "an environment counts its own turns": "max_turns max_assistant_turns max_tool_calling_iterations rollouts.max_steps",
    "models take text only": "image_key video_key",
}
"""By the reason, if there is more to say."""

ANSWERS = {
    **{name: f"set `{key}`" for key, names in _SAME.items() for name in names.split()},
    **{name: answer for answer, names in _DIFFERENT.items() for name in names.split()},
    **{
        name: f"not supported: {reason}" if reason else "not supported"
        for reason, names in _UNSUPPORTED.items()
        for name in names.split()
    },
}

_OF_A_TEACHER = {
    "set `teacher.name`": "model_path teacher.model teacher.model.name",
    "set `teacher.name` for a model that rollbus serves, or only `teacher.url` for a server of yours": "teacher.name",
    "set `teacher.url`, without /v1": "base_url",
    "set `teacher.credential_file`, a file that holds the key": "api_key api_key_var",
    "set `teacher.engine`": "inference.name",
    "set `teacher.dtype`": "dtype",
    "set `teacher.replicas`": "num_replicas",
    "set `teacher.replicas`; each has `teacher.tensor_parallel` GPUs": "n_gpus_per_node nnodes",
    "set `teacher.tensor_parallel`": "tensor_model_parallel_size tensor_parallel_size",
    "set `teacher.max_num_seqs`": "max_num_seqs",
    "set gpu_memory_utilization in `teacher.vllm.args`": "gpu_memory_utilization",
    "set enforce_eager in `teacher.vllm.args`": "enforce_eager",
    "set `trainer.loss.distill_coef`": "distillation_loss_coef distill_coef",
    "set `teacher.name` or `teacher.url`, and `trainer.loss.distill_coef` above 0": "enabled",
    'set `env.NAME.reward` to "zero" to learn from the teacher alone': "use_task_rewards",
    "not supported: the teacher takes the student's `inference.max_model_len`": "max_model_len",
    "not supported: the loss is the reverse KL at the sampled tokens, at temperature 1": "loss_mode topk temperature "
    "use_policy_gradient",
    "not supported: a run has one teacher": "teacher_key key",
}

TEACHER_SECTIONS = frozenset({"teacher", "distillation"})
TEACHER_ANSWERS = {name: answer for answer, names in _OF_A_TEACHER.items() for name in names.split()}
"""The only answers for keys within those sections, where no name means a setting of the student."""

SECTION_ANSWERS = {
    "critic": "not supported: there is no critic",
    "ref": "not supported: the reference is the starting model, and has no settings",
    "reward_model": "not supported: a reward is a function, named in `env.NAME.reward`",
}
"""For any other key in these sections, which describe another model than the policy."""
