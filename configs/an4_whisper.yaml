# Adapts Whisper tiny's decoder to AN4 with LoRA on a CPU. `tfasr data download an4 data/an4` fetches the corpus.
version: 1
run_dir: runs/an4_whisper
seed: 0

model:
  init_from: openai/whisper-tiny
  lora: {rank: 16, alpha: 32}
  encoder: {frozen_blocks: 4}  # all of them. With a GPU, 0 adapts it to the sound too.

tokenizer: {extend: true, normalization: [lower]}

data:
  train: data/an4/train.jsonl
  validation: data/an4/dev.jsonl
  batch_size: 4  # Whisper fills every clip to 30 s

decoding: {language: en}

training:
  epochs: 1
  steps_per_epoch: 100  # about half of AN4
  optimizer:
    schedule: {type: cosine, peak: 2e-3, warmup_steps: 10}
  log: {every_steps: 10}
