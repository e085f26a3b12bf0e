# The most accurate recipe for AN4 from scratch. `tfasr data download an4 data/an4` fetches the corpus.
# With 38 minutes of speech, most of it is about not overfitting.
version: 1
run_dir: runs/an4_best
seed: 0

model:
  preset: conformer_tiny
  sample_rate: 16000
  heads:
    ctc: {consistency: 0.2}
  encoder:
    norm: batch
    subsampling: {channels: 48}
    front_end: {mels: 40, normalization: fixed}  # on clips this short, utterance statistics vary with the words
    spec_augment: {frequency_masks: 2, frequency_width: 7, time_masks: 5, time_fraction: 0.05, frequency_warp: 0.08}

tokenizer: {type: characters}  # with the n-gram, they beat whole words

data:
  train: data/an4/train.jsonl
  validation: data/an4/dev.jsonl
  batch_seconds: 30
  cache_megabytes: 400
  augmentation:
    speeds: [0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15]
    noise_probability: 0.2
    snr_db: [20, 45]
    gain_db: [-8, 8]

training:
  epochs: 110
  optimizer:
    type: muon
    weight_decay: 0.1
    schedule: {type: cosine, peak: 4e-3, warmup_steps: 200}
  ema_decay: 0.999
  monitor: val_loss  # the dev set has too few words for its WER to rank epochs
  log: {every_steps: 500}

decoding:
  beam_size: 32
  beam_margin: 8
  lm_weight: 0.6
  word_bonus: 2.0
  train_lm: {order: 3, unit: words}
