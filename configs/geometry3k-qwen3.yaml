# Qwen3-VL-8B on Geometry3K with GRPO, in the settings of geometry3k but with no <think> tags. For 8 GPUs.
seed_everything: 1
model:
  class_path: mmrl.GRPO
  init_args:
    model_name: Qwen/Qwen3-VL-8B-Instruct
    processor_kwargs:
      size: {shortest_edge: 262144, longest_edge: 4194304}  # the fewest and the most pixels
    rewards: [MathAnswer]
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.55}
    group_size: 5
    max_prompt_tokens: 2048
    max_new_tokens: 2048
    temperature: 1.0
    val_temperature: 0.6
    kl_coef: 0.01
    minibatches: 4  # 128 prompts an update
    learning_rate: 1.0e-6
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {weight_decay: 0.01, fused: true}
    max_grad_norm: 1.0
    freeze_vision: false
    gradient_checkpointing: true
    micro_batch_tokens: 16384
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: hiyouga/geometry3k@train
    val: hiyouga/geometry3k@test
    prompt_template: >-
      {{ content | trim }} Reason step by step, then give the final answer in \boxed{}.
    qwen_vl_utils: true  # the image sizes that the model gets at inference
    batch_size: 64  # on each GPU, so 512 a rollout
    val_batch_size: 16
    num_workers: 4
    on_bad_record: skip  # EasyR1 leaves long prompts out
trainer:
  max_epochs: 15
  strategy: fsdp
  devices: 8
  precision: bf16-mixed
  default_root_dir: runs/geometry3k-qwen3
