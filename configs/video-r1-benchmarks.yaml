# Scores a model on the six benchmarks of Video-R1 and Video-KTR, with `mmrl test`. For 8 GPUs.
# Download the dataset Video-R1/Video-R1-eval into Evaluation/, and each benchmark's videos to the paths in its file.
# The authors also report 16 and 64 frames. VSI-Bench gives partial credit, so its score is test/vsibench/reward.
model:
  class_path: mmrl.GRPO
  init_args:
    model_name: Qwen/Qwen2.5-VL-7B-Instruct  # the baseline; give your own checkpoint in its place
    rewards: [VideoR1Answer]
    sampler:
      class_path: vllm
      init_args: {gpu_memory_utilization: 0.6}
    max_prompt_tokens: 16384
    max_new_tokens: 1024
    kl_coef: 0.0
    gradient_checkpointing: true
    micro_batch_tokens: 16384
data:
  class_path: mmrl.datamodules.VideoDataModule
  init_args:
    test:
      mvbench: Evaluation/eval_mvbench.json
      tempcompass: Evaluation/eval_tempcompass.json
      videomme: Evaluation/eval_videomme.json
      videommmu: Evaluation/eval_videommmu.json
      vsibench: {path: Evaluation/eval_vsibench.json, group_by: problem_type}
      mmvu: Evaluation/eval_mmvu.json
    prompt_template: >-
      {{ content | trim }} Reason step by step inside <think> </think> tags, then give
      {{ {"multiple choice": "the letter of your choice", "numerical": "the number", "regression": "the number",
      "OCR": "the text that you read"}.get(problem_type, "your answer") }} inside <answer> </answer> tags.
    qwen_vl_utils: true
    fps: 2
    max_frames: 32
    max_pixels: 200704
    batch_size: 1
    val_batch_size: 8
trainer:
  strategy: fsdp
  devices: 8
  precision: bf16-mixed
  default_root_dir: runs/video-r1-benchmarks
