# Qwen2.5-VL-32B teaches Qwen2.5-VL-3B on Geometry3K, with no reward in training. For 8 GPUs with 80 GB.
seed_everything: 1
model:
  class_path: mmrl.Distill
  init_args:
    model_name: Qwen/Qwen2.5-VL-3B-Instruct
    teacher: Qwen/Qwen2.5-VL-32B-Instruct  # sharded like the policy, in bf16
    method: reverse_kl
    processor_kwargs:
      size: {shortest_edge: 262144, longest_edge: 4194304}  # the fewest and the most pixels
    rewards: [MathAnswer]  # for validation
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.5}
    group_size: 4
    max_prompt_tokens: 2048
    max_new_tokens: 2048
    val_temperature: 0.6
    learning_rate: 1.0e-6
    gradient_checkpointing: true
    micro_batch_tokens: 16384
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: hiyouga/geometry3k@train
    val: hiyouga/geometry3k@test
    prompt_template: >-
      {{ content | trim }} Reason step by step inside <think> </think> tags, then give the final answer in \boxed{}.
    qwen_vl_utils: true  # the image sizes that the model gets at inference
    batch_size: 8  # on each GPU, so 64 an update
    val_batch_size: 16
    num_workers: 4
    on_bad_record: skip
trainer:
  max_epochs: 5
  strategy: fsdp
  devices: 8
  precision: bf16-mixed
  default_root_dir: runs/geometry3k-distill
