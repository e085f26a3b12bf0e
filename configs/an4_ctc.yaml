# Spelled names and numbers with a tiny Conformer, in minutes, decoded with an n-gram of the training transcripts.
# `tfasr data download an4 data/an4` fetches the corpus.
version: 1
run_dir: runs/an4_ctc
seed: 0

model:
  preset: conformer_tiny
  sample_rate: 16000
  heads: [ctc]
  encoder:
    front_end: {mels: 40}
    spec_augment: {frequency_masks: 2, frequency_width: 5, time_masks: 2, time_fraction: 0.03}

tokenizer: {type: characters}

data:
  train: data/an4/train.jsonl
  validation: data/an4/dev.jsonl
  batch_seconds: 25
  augmentation: {speeds: [0.9, 1.0, 1.1]}

training:
  epochs: 12
  optimizer:
    type: adamw
    schedule: {type: cosine, peak: 3e-3, warmup_steps: 100}

decoding:
  beam_size: 16
  train_lm: {order: 3, unit: words}
