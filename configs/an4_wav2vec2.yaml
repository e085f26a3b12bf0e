# Fine-tunes wav2vec 2.0 on AN4 in minutes on a CPU. `tfasr data download an4 data/an4` fetches the corpus.
version: 1
run_dir: runs/an4_wav2vec2
seed: 0

model:
  init_from: facebook/wav2vec2-base-960h
  encoder:
    freeze_extractor: true
    frozen_blocks: 8  # of 12. With a GPU and more speech, 0 is usual.
    time_mask_fraction: 0.05
    dropout: 0.05

# Without a `tokenizer` section the model keeps its vocabulary and head. A new one needs many more steps:
# tokenizer: {type: characters, normalization: [lower]}

data:
  train: data/an4/train.jsonl
  validation: data/an4/dev.jsonl
  batch_seconds: 10

training:
  epochs: 1
  steps_per_epoch: 80  # about a third of AN4
  optimizer:
    type: adamw
    schedule: {type: cosine, peak: 3e-4, warmup_steps: 10}
  checkpoints: {keep: 1}
  log: {every_steps: 10}
