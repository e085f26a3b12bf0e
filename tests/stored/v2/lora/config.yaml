version: 1
run_dir: lora
seed: 0
model:
  init_from: kept/ctc.keras
  lora:
    rank: 2
    alpha: null
    layers: []
    train: []
  type: speech
  encoder:
    type: conformer
    width: 16
    blocks: 2
    attention_heads: 2
    kernel_size: 5
    feed_forward_ratio: 4
    dropout: 0.0
    norm: batch
    strided_blocks:
    - 0
    later_widths:
    - 16
    attention_group: 3
    front_end:
      mels: 12
      window_seconds: 0.025
      hop_seconds: 0.01
      normalization: utterance
    subsampling:
      factor: 2
      channels: 4
      depthwise: false
    spec_augment: null
    streaming: null
  heads:
    ctc:
      weight: 1.0
      consistency: 0.0
  sample_rate: 8000
tokenizer:
  extend: true
  normalization: []
data:
  train: cedillas.jsonl
  validation: cedillas.jsonl
  batch_seconds: null
  batch_size: 4
  max_duration: 40.0
  on_bad_clip: skip
  cache_megabytes: 0.0
  augmentation: null
training:
  epochs: 3
  steps: null
  minutes: null
  steps_per_epoch: null
  accumulate_steps: 2
  recompute_activations: false
  precision: float32
  jit_compile: false
  strategy: auto
  devices: []
  tpu: null
  optimizer:
    type: adamw
    learning_rate: 0.01
    schedule: null
    weight_decay: null
    beta_1: 0.9
    beta_2: 0.98
    epsilon: 1.0e-09
    momentum: 0.9
    clip_norm: 5.0
  encoder_optimizer: null
  freeze_encoder_steps: 0
  ema_decay: 0.9
  monitor: null
  direction: min
  training_wer: false
  validation:
    every_epochs: 1
    every_steps: null
    start_step: 0
    max_batches: null
  early_stopping:
    patience: 10
    min_delta: 0.0
    baseline: null
    restore_best_weights: false
  checkpoints:
    every_epochs: 1
    every_steps: null
    every_minutes: null
    keep: 9
    keep_best: 1
  log:
    every_steps: 100
    smoothing: 0.9
    profile_steps: null
decoding: {}
