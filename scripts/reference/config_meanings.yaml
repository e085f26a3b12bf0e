# What each config key means, for pages.py. Types and defaults come from the code.
# A top-level key here is a table of the reference, whose `about` introduces it and whose `keys` may be dotted.
"":
  about: A recipe is one YAML file. [Training](training.md#the-recipe) has the rules for paths and overrides.
  keys:
    version: of the format
    run_dir: the run folder, a path or URL
    seed: of the weights, the order of the data and its augmentation
model:
  about: See [models](models.md).
  keys:
    type: or [your own](own-model.md), whose constructor's keywords are then further keys. By default that of `init_from`, or else `speech`
    preset: a [preset](models.md#presets), whose settings `encoder` changes
    init_from: anything that `tfasr.load` takes. Its settings, tokenizer and decoding carry over unless the recipe gives others
    sample_rate: in Hz; that of `init_from`, or else 16000
model.lora:
  about: Freezes the model, and trains [low-rank adapters](adapting.md#lora).
  keys:
    rank: of each adapter
    alpha: the adapters are scaled by `alpha / rank`, and by default by 1
    layers: parts of the names of the layers to adapt; by default every dense layer that is not frozen
    train: parts of the names of the layers that train in full
model.encoder (conformer):
  about: The default type. These are also the keywords of `SpeechModel.from_preset`.
  keys:
    width: of the blocks in the first stage
    blocks: Conformer blocks, over all stages
    attention_heads: attention uses relative positions
    kernel_size: of the depthwise convolution
    feed_forward_ratio: the feed-forward modules' width over the block's
    dropout: rounded to 1/256
    norm: of the convolution module; `batch` is BatchNorm over the real frames of all replicas, and `frozen_batch` keeps its statistics in training
    frozen_blocks: freezes this many of the lowest blocks and the subsampling, which skips their backward pass
    strided_blocks: each, counted from 0, halves the frame rate and widens
    later_widths: the width after each strided block
    attention_group: neighbouring frames that attend as one, in the first stage
    front_end.mels: mel bands
    front_end.window_seconds: the length of a window
    front_end.hop_seconds: the time between windows
    front_end.normalization: see [the front end](models.md#the-front-end)
    front_end.preemphasis: each sample loses this share of the one before
    front_end.centered: a window is centered on each hop's start, with zeros beyond the clip
    front_end.symmetric_window: a symmetric Hann window, in place of the periodic one
    front_end.mel_scale: "`slaney` gives librosa's filters, of equal area"
    front_end.power_floor: added to the mel power before the logarithm
    subsampling.factor: hops in one frame of the first stage
    subsampling.channels: of its convolutions; by default `width`
    subsampling.depthwise: depthwise convolutions, as in Fast Conformer
    spec_augment: masks the features in training; `null` turns it off
    spec_augment.frequency_masks: masks over bands
    spec_augment.frequency_width: the most bands in one
    spec_augment.time_masks: masks over time
    spec_augment.time_fraction: the longest one, as a share of the clip
    spec_augment.frequency_warp: slides each clip's bands by up to this share of all bands, as another speaker would
    streaming: makes a [streaming model](streaming.md)
    streaming.chunk_frames: frames in a chunk, which is the latency
    streaming.left_chunks: earlier chunks that a frame attends to
model.encoder (wav2vec2):
  about: A [pretrained model](pretrained.md) brings its own shape, so a recipe sets only the last five.
  keys:
    normalize_audio: each recording to mean 0 and variance 1
    extractor_channels: of each convolution over the waveform
    extractor_kernels: their sizes
    extractor_strides: their strides
    extractor_bias: whether they have biases, as in the large layout
    extractor_norm: "`layer` in the large layout"
    width: of the Transformer blocks
    blocks: Transformer blocks
    attention_heads: in each block
    feed_forward_width: in each block
    position_kernel: the size of the convolution that gives positions
    position_groups: its groups
    pre_norm: transformers' stable layer norm, as in the large layout
    norm_epsilon: of the layer norms
    freeze_extractor: keeps the convolutions over the waveform as they are
    frozen_blocks: freezes this many of the lowest blocks and all below them, which skips their backward pass
    dropout: on each block's two outputs. There is no attention dropout or layer drop
    time_mask_fraction: the share of frames that are masked in training
    time_mask_frames: the length of a masked span
model.encoder (whisper):
  about: The defaults are Whisper base's. A [pretrained model](whisper.md) brings its own shape.
  keys:
    mels: bands of the log-mel features
    window_frames: the fixed window, in frames of 20 ms, up to which every clip is filled with silence
    width: of the Transformer blocks
    blocks: Transformer blocks
    attention_heads: in each block
    feed_forward_width: in each block
    frozen_blocks: freezes this many of the lowest blocks and all below them
    dropout: on the input and on each block's two outputs
    spec_augment: masks the features in training
    spec_augment.frequency_masks: masks over bands
    spec_augment.frequency_width: the most bands in one
    spec_augment.time_masks: masks over time
    spec_augment.time_fraction: the longest one, as a share of the clip
    spec_augment.frequency_warp: slides each clip's bands by up to this share of all bands
model.heads:
  about: A list of names, or names to settings; by default `[ctc]`. See [heads and losses](heads.md).
  keys:
    ctc: a CTC head
    ctc.weight: the factor on its loss
    ctc.consistency: above 0, the weight of [consistency regularization](heads.md#consistency)
    transducer: a transducer head
    transducer.weight: the factor on its loss
    transducer.prediction: the prediction network, which is an LSTM or sees only the last tokens
    transducer.prediction_width: of the embedding and of the prediction network
    transducer.prediction_layers: of the LSTM
    transducer.context: the tokens that `stateless` sees
    transducer.joint_width: where a frame and a prediction are added, before the activation and the output layer
    transducer.joint_activation: applied to that sum
    transducer.durations: the frames that a token or blank may last, for a [token-and-duration transducer](heads.md#durations)
    transducer.dropout: on the prediction network's output
    transducer.loss: see [the transducer's losses](heads.md#the-transducers-losses)
    transducer.band: the label positions that the pruned loss keeps at each frame
    transducer.noise_from_step: where [variational noise](heads.md#variational-noise) starts
    transducer.noise_deviation: its standard deviation
    transducer.noise_seed: its seed
    attention: an [attention decoder](heads.md#attention)
    attention.weight: the factor on its loss
    attention.width: of the decoder's blocks
    attention.blocks: Transformer blocks
    attention.attention_heads: in each block
    attention.feed_forward_width: in each block
    attention.max_tokens: the longest transcript in tokens, with its prefix
    attention.dropout: on the embeddings and on each block's outputs
    attention.label_smoothing: the share of each target's probability that is spread over all tokens
    attention.alignment_heads: the pairs of block and head whose attention gives times; by default the upper half's
tokenizer:
  about: Trained on `data.train`. Without this section, that of `model.init_from` is kept.
  keys:
    type: see [tokenizers](models.md#tokenizers)
    vocab_size: SentencePiece's ids, the blank included
    algorithm: SentencePiece's
    extend: keeps the vocabulary and head of `model.init_from`, and [adds the missing characters](adapting.md#the-vocabulary)
    path: an existing SentencePiece model, in place of a new one
    byte_fallback: SentencePiece spells unknown characters as bytes
    normalization: "[steps](scoring.md#normalization) applied to all text, and stored with the model"
data:
  about: All but the first two are also keywords of `make_dataset`. See [batches](data.md).
  keys:
    train: a [corpus](corpora.md), or [several](data.md#several-corpora)
    validation: a corpus, or names to corpora. An empty one is reported and skipped
    batch_seconds: the most that a batch's rows times its longest clip may come to; 120 unless `batch_size` is given
    batch_size: the most clips in a batch
    max_duration: longer clips are left out of training, and of validation if they are also over 120 s
    on_bad_clip: what a [bad clip](data.md#bad-clips) leads to
    cache_megabytes: decoded audio to keep in memory
data.augmentation:
  about: Applied in this order; each is off by default. These are also the fields of `tfasr.Augmentation`.
  keys:
    speeds: one is drawn for each clip; pitch changes with it
    silence_seconds: the most silence that is added on either side
    silence_probability: the share of batches that get it
    impulse_responses: a manifest of room responses
    impulse_probability: the share of clips that get one
    noise: a manifest of noise; without one, white to brown noise
    noise_probability: the share of clips that get noise
    snr_db: the range of its signal-to-noise ratio
    gain_db: the range of gains
    join: each batch joins its clips end to end, in runs of from 1 to this many
    no_speech: clips of silence or noise with an empty text, as a share of the real ones
training:
  about: A step is an optimizer update. The first limit reached ends the run, and one is required. See [training](training.md).
  keys:
    epochs: a limit
    steps: a limit
    minutes: a limit, added up over restarts
    steps_per_epoch: by default one pass over the data, rounded up to a whole update. The data goes on across epochs
    accumulate_steps: batches in one update
    recompute_activations: runs each encoder block again in the backward pass, which saves memory
    precision: weights stay float32, so `float16` and `bfloat16` mean the mixed ones
    jit_compile: compiles the gradient step with [XLA](distribution.md#xla)
    strategy: see [distribution](distribution.md)
    devices: for `single` and `mirrored`, such as `[GPU:0, GPU:1]`
    tpu: a TPU's name, or `local` on a TPU VM
    encoder_optimizer: the encoder's own, with the keys of `optimizer`, which is then the heads'
    freeze_encoder_steps: the encoder's rate is 0 until then, so weight decay leaves it alone too. BatchNorm statistics still move
    ema_decay: validation and `best.keras` use averaged weights; training keeps the live ones
    monitor: the logged name behind `best.keras` and early stopping; by default the first set's WER, or without validation `loss`
    direction: which way `monitor` gets better
    training_wer: also log the WER of training batches
    validation.every_epochs: how often to validate
    validation.every_steps: replaces `every_epochs`
    validation.start_step: no validation before it
    validation.max_batches: of each set
    early_stopping: stops when `monitor` no longer improves
    early_stopping.patience: scores in a row without improvement
    early_stopping.min_delta: the least change that counts
    early_stopping.baseline: a score that must be beaten too
    early_stopping.restore_best_weights: the weights that were scored, so the averaged ones with `ema_decay`, go into `last.keras`
    checkpoints.every_epochs: how often to write one
    checkpoints.every_steps: also by steps
    checkpoints.every_minutes: also by time
    checkpoints.keep: the newest that are kept
    checkpoints.keep_best: the best that are kept beside them
    log.every_steps: between progress lines and TensorBoard's points
    log.smoothing: of the progress line's loss
    log.profile_steps: the first and last step of a TensorFlow profile
training.optimizer:
  about: See [optimizers and schedules](training.md#optimizers-and-schedules).
  keys:
    type: the optimizer
    learning_rate: a constant rate, in place of `schedule`
    weight_decay: by default 0.01 for `adamw` and `muon`, and else 0
    beta_1: Adam's
    beta_2: Adam's
    epsilon: Adam's
    momentum: SGD's
    clip_norm: of all its gradients together; with two optimizers each clips its own
training.optimizer.schedule (constant):
  keys:
    value: the rate
training.optimizer.schedule (piecewise):
  keys:
    boundaries: rising steps
    values: the rates, one more than the boundaries
training.optimizer.schedule (transformer):
  keys: &warm_up
    warmup_steps: of a straight rise to `peak`
    peak: by default `factor` / sqrt(`width` × `warmup_steps`)
    factor: for the default `peak`
    width: for the default `peak`; by default the encoder's last
training.optimizer.schedule (exponential):
  keys:
    <<: *warm_up
    end_step: by default the run's last
    alpha: the share of `peak` that is left at `end_step`
training.optimizer.schedule (cosine):
  keys:
    <<: *warm_up
    end_step: by default the run's last
    low: the rate from `end_step` on
training.optimizer.schedule (cosine_restarts):
  about: Keras' `CosineDecayRestarts`.
  keys:
    initial_learning_rate: the first period's peak
    first_decay_steps: its length
    t_mul: each period's length over the one before
    m_mul: each period's peak over the one before
    alpha: the lowest rate, as a share of the first
training.optimizer.schedule (polynomial):
  about: Keras' `PolynomialDecay`.
  keys:
    initial_learning_rate: the first rate
    decay_steps: the length of the decay
    end_learning_rate: the last rate
    power: of the polynomial
    cycle: go on in cycles after `decay_steps`
decoding:
  about: >-
    Stored in the model; validation is always greedy. All but `train_lm` are also the keywords of `Recognizer` and the
    fields of `tfasr.DecodingSettings`. Scores are natural logarithms. See [decoding](decoding.md).
  keys:
    head: which head decodes; by default the transducer, if there is one
    language: "[Whisper's language](whisper.md#language-task-and-prompt), or for other models [a script](decoding.md#language) to keep to"
    task: "`translate` makes Whisper write English"
    prompt: text that Whisper takes to have come before
    steady_decibels: a clip in which no band rises this far above its mean [gives no text](whisper.md#invented-text); 0 is off
    no_speech_threshold: Whisper drops unsure text if silence is likelier than this; 1 is off
    beam_size: paths kept; 0 is greedy. Naming an LM, a word bonus or phrases makes the default 8
    beam_margin: see [pruning](decoding.md#pruning)
    temperature: divides the acoustic logits in a beam search; it cannot change greedy text
    max_symbols_per_frame: the most tokens that a transducer emits on one frame
    ctc_weight: the share of a CTC head's scores in an attention head's beam search
    lm: an ARPA file or a neural LM, told apart by content
    lm_weight: 0 turns it off
    second_lm: another, used beside the first
    second_lm_weight: 0 turns it off
    lm_temperature: divides a neural LM's logits
    word_bonus: added for each word, to offset an LM's taste for short texts
    phrases: "[phrases](phrases.md) to favour"
    phrase_boost: added for each character of a phrase after its third
    train_lm: builds `lm` from the transcripts of `data.train`
    train_lm.order: of that n-gram
    train_lm.unit: what it counts
