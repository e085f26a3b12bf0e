# The small Efficient Conformer on LibriSpeech, with a transducer head. It passes --dry-run but has not been trained to the end.
# `tfasr data download librispeech data/librispeech` fetches the corpus.
version: 1
run_dir: runs/librispeech_transducer
seed: 0

model:
  preset: efficient_conformer_small
  sample_rate: 16000
  heads:
    transducer: {prediction: lstm, prediction_width: 320, joint_width: 320, noise_from_step: 20000}
  encoder:
    spec_augment: {frequency_masks: 2, frequency_width: 27, time_masks: 5, time_fraction: 0.05}

tokenizer: {type: sentencepiece, algorithm: bpe, vocab_size: 1000}

data:
  train: data/librispeech/train.jsonl
  validation: data/librispeech/dev.jsonl
  batch_seconds: 100  # with the accumulation below, about 256 utterances a step; on accelerators, trade one for the other
  max_duration: 20

training:
  epochs: 250
  accumulate_steps: 32
  optimizer:
    type: adam
    weight_decay: 1e-6
    schedule: {type: transformer, factor: 2, warmup_steps: 10000}
  checkpoints: {every_minutes: 60, keep: 10}
