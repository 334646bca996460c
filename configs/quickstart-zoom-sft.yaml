# SmolVLM2-256M learns the form of a call, on a CPU. The transcripts zoom in at either end, so they do not teach where
# to look: quickstart-zoom does.
seed_everything: 0
model:
  class_path: mmrl.SFT
  init_args:
    model_name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    processor_kwargs:  # one tile of 256 pixels, which is 16 vision tokens
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
    tools:
      - class_path: CropImage
        init_args: {name: zoom, argument: box}
    max_turns: 2
    rewards: [NumberAnswer]  # for mmrl test
    max_new_tokens: 64
    freeze_vision: true
    freeze_embeddings: true
    learning_rate: 1.0e-4
    lr_decay: linear
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: builtin:digit-row-zooms@train
    test: builtin:digit-row@test
    system_prompt: You can zoom.  # it names the tool, so no schema is added
    shuffle: false
    batch_size: 4
    val_batch_size: 50
    num_workers: 1
trainer:
  max_steps: 24
  default_root_dir: runs/quickstart-zoom-sft
