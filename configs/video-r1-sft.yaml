# Video-R1's supervised warm start of Qwen2.5-VL-7B, in the authors' settings. For 8 GPUs.
# Download the dataset Video-R1/Video-R1-data into Video-R1-data/ and unpack its media there.
# The loss is on the response alone, where the authors' is on the prompt's text too.
seed_everything: 42
model:
  class_path: mmrl.SFT
  init_args:
    model_name: Qwen/Qwen2.5-VL-7B-Instruct
    processor_kwargs:
      size: {shortest_edge: 3136, longest_edge: 401408}  # as in video-ktr, which goes on from here
    rewards: [VideoR1Answer]  # for data.val, if you set it
    max_prompt_tokens: 16384
    max_new_tokens: 768
    learning_rate: 1.0e-6
    lr_decay: linear
    max_grad_norm: 5.0
    freeze_vision: false
    gradient_checkpointing: true
    micro_batch_tokens: 16384
data:
  class_path: mmrl.datamodules.VideoDataModule
  init_args:
    train: Video-R1-data/Video-R1-COT-165k.json
    prompt_template: >-
      {{ content | trim }} Reason step by step inside <think> </think> tags, then give
      {{ {"multiple choice": "the letter of your choice", "numerical": "the number", "regression": "the number",
      "OCR": "the text that you read"}.get(problem_type, "your answer") }} inside <answer> </answer> tags.
    qwen_vl_utils: true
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
  default_root_dir: runs/video-r1-sft
