# Qwen2.5-VL-7B learns to zoom, in DeepEyes' settings. For 4 nodes of 8 GPUs, and a judge behind a server.
seed_everything: 1
model:
  class_path: mmrl.GRPO
  init_args:
    model_name: Qwen/Qwen2.5-VL-7B-Instruct
    tools:
      - class_path: CropImage
        init_args: {name: image_zoom_in_tool, frame: original}
    max_turns: 5
    rewards:
      - class_path: ModelJudge
        init_args: {url: "http://localhost:8000/v1", model: Qwen/Qwen2.5-72B-Instruct, weight: 0.8}
      - class_path: Format
        init_args: {weight: 0.2}
    bonuses: [ZoomBonus]
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.7}
    group_size: 16
    max_prompt_tokens: 8192
    max_new_tokens: 10240  # DeepEyes has one limit of 20,480 for these two
    max_observation_tokens: 10240
    learning_rate: 1.0e-6
    freeze_vision: false
    gradient_checkpointing: true
    micro_batch_tokens: 32768
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: DeepEyes-Datasets-47k  # a folder with the authors' Parquet files, whose system prompts list the tool
    qwen_vl_utils: true  # the image sizes that the model gets at inference
    batch_size: 8  # on each GPU, so 256 a rollout
    num_workers: 4
    on_bad_record: skip
trainer:
  max_steps: 80
  strategy: fsdp
  devices: 8
  num_nodes: 4
  precision: bf16-mixed
  default_root_dir: runs/deepeyes
