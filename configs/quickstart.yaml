# SmolVLM2-256M learns to read handwritten digits with PEPO, in minutes on a CPU.
seed_everything: 0
model:
  class_path: mmrl.PEPO
  init_args:
    model_name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    processor_kwargs:  # one tile of 256 pixels, which is 16 vision tokens
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
    rewards: [NumberAnswer, Overlong]  # a right answer, and one that ends
    group_size: 8
    max_new_tokens: 8
    freeze_vision: true
    freeze_embeddings: true
    kl_coef: 0.0
    learning_rate: 1.0e-5
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: builtin:digits@train
    val: builtin:digits@val
    test: builtin:digits@test
    prompt_template: "{{ content }}\nAnswer the question using a single word or phrase."
    media_checks: [hidden]
    batch_size: 4
    val_batch_size: 25
    num_workers: 1
trainer:
  max_steps: 30
  callbacks:  # a group of one-word answers soon ties, which is no cause for a warning here
    - {class_path: RolloutMonitor, init_args: {limit: 1}}
  default_root_dir: runs/quickstart
