# A supervised warm start for the quickstart: SmolVLM2-256M is shown the right digits, in minutes on a CPU.
seed_everything: 0
model:
  class_path: mmrl.SFT
  init_args:
    model_name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    processor_kwargs:  # one tile of 256 pixels, which is 16 vision tokens
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
    rewards: [NumberAnswer]  # for validation
    max_new_tokens: 8
    freeze_vision: true
    freeze_embeddings: true
    learning_rate: 2.0e-5
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: builtin:digits@train
    val: builtin:digits@val
    test: builtin:digits@test
    columns: {response: answer}
    prompt_template: "{{ content }}\nAnswer the question using a single word or phrase."
    batch_size: 8
    val_batch_size: 25
    num_workers: 1
trainer:
  max_steps: 5
  default_root_dir: runs/quickstart-sft
