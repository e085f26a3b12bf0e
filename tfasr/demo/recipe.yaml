# `tfasr demo` sets run_dir, data.train and data.validation.
version: 1

model:
  preset: conformer_tiny
  sample_rate: 8000
  encoder:
    blocks: 2
    front_end: {mels: 40}
    spec_augment: {frequency_masks: 1, frequency_width: 6, time_masks: 2, time_fraction: 0.03}

tokenizer: {type: sentencepiece, vocab_size: 160}

data:
  batch_size: 12
  cache_megabytes: 100

training:
  epochs: 22
  optimizer:
    type: muon
    schedule: {type: cosine, peak: 3e-3, warmup_steps: 60}
  checkpoints: {keep: 1}
