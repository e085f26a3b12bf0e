# Adapts Parakeet to AN4 with LoRA on a CPU. `tfasr data download an4 data/an4` fetches the corpus.
version: 1
run_dir: runs/an4_parakeet
seed: 0

model:
  init_from: nvidia/parakeet-tdt-0.6b-v3
  lora: {rank: 16, alpha: 32}
  encoder:
    frozen_blocks: 16  # of 24. The backward pass stops above them.
    dropout: 0.05
    spec_augment: {frequency_masks: 1, frequency_width: 15, time_masks: 2}

tokenizer: {extend: true, normalization: [lower]}  # AN4's capitals would be spelled letter by letter

data:
  train: data/an4/train.jsonl
  validation: data/an4/dev.jsonl
  batch_seconds: 16

training:
  epochs: 1
  optimizer:
    schedule: {type: cosine, peak: 1e-3, warmup_steps: 10}
  log: {every_steps: 10}
