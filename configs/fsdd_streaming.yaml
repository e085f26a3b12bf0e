# Spoken digits as they arrive, with 320 ms of latency. `tfasr data download fsdd data/fsdd` fetches the corpus.
version: 1
run_dir: runs/fsdd_streaming
seed: 0

model:
  preset: conformer_tiny
  sample_rate: 8000
  heads: [ctc]
  encoder:
    streaming: {chunk_frames: 8, left_chunks: 2}  # a frame is 40 ms
    front_end: {mels: 40, normalization: fixed}
    spec_augment: {frequency_masks: 2, frequency_width: 6, time_masks: 2, time_fraction: 0.08}

tokenizer: {type: sentencepiece, vocab_size: 64}  # enough for each digit to be one token

data:
  train: data/fsdd/train.jsonl
  validation: data/fsdd/dev.jsonl
  batch_size: 32
  augmentation:
    speeds: [0.9, 1.0, 1.1]
    silence_seconds: 0.4
    silence_probability: 0.4
    noise_probability: 0.3
    snr_db: [15, 50]
    gain_db: [-25, 8]
    join: 3  # from single words alone, the model learns to guess one at a stream's very first frame
    no_speech: 0.03

training:
  epochs: 44
  optimizer:
    type: muon
    weight_decay: 0.05
    schedule: {type: cosine, peak: 3e-3, warmup_steps: 100}
