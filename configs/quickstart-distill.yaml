# SmolVLM2-256M learns to read a small digit, with no reward, in minutes on a CPU.
# Its teacher is the starting model, which sees a crop of that digit.
seed_everything: 0
model:
  class_path: mmrl.Distill
  init_args:
    model_name: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    processor_kwargs:  # one tile of 256 pixels, which is 16 vision tokens
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
    teacher: {crop: true}
    method: forward_kl
    temperature: 0.25  # for both models. At 1 the teacher gives its best answer little more than the others.
    rewards: [NumberAnswer]  # for validation
    max_new_tokens: 3
    freeze_vision: true
    freeze_embeddings: true
    learning_rate: 2.0e-5
    lr_decay: linear
data:
  class_path: mmrl.datamodules.ImageDataModule
  init_args:
    train: builtin:red-digit@train
    val: builtin:red-digit@val
    test: builtin:red-digit@test
    prompt_template: "{{ content }}\nAnswer the question using a single word or phrase."
    batch_size: 4
    val_batch_size: 25
    num_workers: 1
trainer:
  max_steps: 40
  default_root_dir: runs/quickstart-distill
