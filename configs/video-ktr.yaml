# Qwen2.5-VL-7B on Video-R1's videos with Video-KTR, in the authors' settings. For 8 GPUs.
# Download the dataset Video-R1/Video-R1-data into Video-R1-data/ and unpack its media there.
# Video-R1-Holmes-16k.json is the authors' own list of records. Without it, train on Video-R1-260k.json.
seed_everything: 42
model:
  class_path: mmrl.VideoKTR
  init_args:
    model_name: Video-R1/Qwen2.5-VL-7B-COT-SFT
    processor_kwargs:
      size: {shortest_edge: 3136, longest_edge: 401408}  # the fewest and the most pixels of an image
    rewards: [VideoR1Answer, Format]
    bonuses: [LengthBonus]
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.6, top_p: 0.95}
    group_size: 8
    max_prompt_tokens: 16384
    max_new_tokens: 768
    kl_coef: 0.04
    learning_rate: 2.0e-6
    lr_decay: cosine
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {weight_decay: 0.01, fused: true}
    max_grad_norm: 5.0
    freeze_vision: false
    gradient_checkpointing: true
    micro_batch_tokens: 16384
data:
  class_path: mmrl.datamodules.VideoDataModule
  init_args:
    train: Video-R1-data/Video-R1-Holmes-16k.json
    prompt_template: >-
      {{ content | trim }} Reason step by step inside <think> </think> tags, then give
      {{ {"multiple choice": "the letter of your choice", "numerical": "the number", "regression": "the number",
      "OCR": "the text that you read"}.get(problem_type, "your answer") }} inside <answer> </answer> tags.
    qwen_vl_utils: true  # the frames and sizes that the model gets at inference
    fps: 2
    max_frames: 16
    max_pixels: 100352
    batch_size: 1
    on_bad_record: skip
trainer:
  max_epochs: 1
  strategy: fsdp
  devices: 8
  precision: bf16-mixed
  default_root_dir: runs/video-ktr
