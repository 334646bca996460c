# After quickstart-zoom-sft, GRPO finds out where a sheet has its price and its weight. The digits cannot be read at
# the size that the model first sees.
seed_everything: 0
model:
  class_path: mmrl.GRPO
  init_args:
    model_name: runs/quickstart-zoom-sft/version_0/checkpoints/last.ckpt
    tools:
      - class_path: CropImage
        init_args: {name: zoom, argument: box}
    max_turns: 2
    rewards: [NumberAnswer]
    group_size: 4
    max_new_tokens: 64
    freeze_vision: true
    freeze_embeddings: true
    learning_rate: 8.0e-6
    warmup_steps: 3
    lr_decay: linear
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: builtin:digit-row@train
    val: builtin:digit-row@val
    test: builtin:digit-row@test
    system_prompt: You can zoom.  # it names the tool, so no schema is added
    shuffle: false  # the two questions take turns, so that no batch favours a side
    batch_size: 4
    val_batch_size: 50
    num_workers: 1
trainer:
  max_steps: 36
  callbacks:  # a group that has learnt where to look ties, which is no cause for a warning here
    - {class_path: RolloutMonitor, init_args: {limit: 1}}
  default_root_dir: runs/quickstart-zoom
