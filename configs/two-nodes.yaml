# Qwen2.5-VL-7B on Geometry3K with PEPO, on two nodes of 8 GPUs. two-nodes.sbatch submits it to SLURM.
seed_everything: 1
model:
  class_path: mmrl.PEPO
  init_args:
    model_name: Qwen/Qwen2.5-VL-7B-Instruct
    processor_kwargs:
      size: {shortest_edge: 200704, longest_edge: 1003520}  # the fewest and the most pixels
    rewards:
      - class_path: MathAnswer
        init_args: {weight: 0.9}
      - class_path: Format
        init_args: {answer: boxed, weight: 0.1}
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.6}
    max_prompt_tokens: 2048
    max_new_tokens: 2048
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
    batch_size: 8  # on each GPU, so 128 an update
    num_workers: 4
    on_bad_record: skip
trainer:
  max_epochs: 15
  strategy: fsdp  # each node shards one copy of the model
  num_nodes: 2
  devices: 8
  precision: bf16-mixed
  default_root_dir: runs/two-nodes
