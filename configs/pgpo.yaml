# Qwen2.5-VL-7B on ViRL39K with PGPO. For 8 GPUs.
# threshold, boost and group_size are PGPO's. All else is as in vppo.yaml, and not checked against PGPO's authors.
seed_everything: 1
model:
  class_path: mmrl.PGPO
  init_args:
    model_name: Qwen/Qwen2.5-VL-7B-Instruct
    processor_kwargs:
      size: {shortest_edge: 200704, longest_edge: 1003520}  # the fewest and the most pixels
    rewards: [MathAnswer]
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.6, top_p: 0.99}
    threshold: 0.4
    boost: 2.0
    group_size: 5
    max_prompt_tokens: 4096
    max_new_tokens: 2048
    val_samples: 8
    val_temperature: 1.0
    minibatches: 3  # 128 prompts an update
    learning_rate: 1.0e-6
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {weight_decay: 0.01, fused: true}
    freeze_vision: false
    gradient_checkpointing: true
    micro_batch_tokens: 16384
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: chamber111/VPPO_ViRL39K_train@train
    val: chamber111/VPPO_MMK12_validation@train
    prompt_template: >-
      {{ content | trim }} Reason step by step inside <think> </think> tags, then give the final answer in \boxed{}.
    qwen_vl_utils: true  # the image sizes that the model gets at inference
    batch_size: 48  # on each GPU, so 384 a rollout
    val_batch_size: 16
    num_workers: 4
    on_bad_record: skip  # long prompts are left out
trainer:
  max_epochs: 2
  strategy: fsdp
  devices: 8
  precision: bf16-mixed
  default_root_dir: runs/pgpo
