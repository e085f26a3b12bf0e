"""The one list of models that the guarantees are tested on. A registered encoder or head is in it by itself."""

import keras

import tfasr
from tests.support import RATE, TINY, TINY_TRANSDUCER, TOKENIZER
from tfasr import registry
from tfasr.config.model import merged


def built_in(kind):
    return [name for name, cls in registry.registered(kind).items() if registry.is_built_in(cls)]


WAV2VEC2 = {
    "type": "wav2vec2",
    "extractor_channels": [8, 8],
    "extractor_kernels": [40, 8],
    "extractor_strides": [20, 8],
    "width": 16,
    "blocks": 1,
    "attention_heads": 2,
    "feed_forward_width": 16,
    "position_kernel": 4,
    "position_groups": 2,
    "dropout": 0.0,
    "time_mask_fraction": 0.0,
}
WHISPER = {"type": "whisper", "mels": 16, "window_frames": 100, "width": 16, "blocks": 1, "attention_heads": 2}
PARAKEET_FRONT_END = {
    "preemphasis": 0.97,
    "centered": True,
    "symmetric_window": True,
    "mel_scale": "slaney",
    "power_floor": 2**-24,
    "normalization": "unbiased",
}
ENCODERS = {
    "conformer": TINY,
    "batch_norm": merged(TINY, {"norm": "batch"}),
    "efficient": merged(
        TINY,
        {"blocks": 2, "strided_blocks": [0], "later_widths": [24], "attention_group": 3, "subsampling": {"factor": 2}},
    ),
    "fast": merged(TINY, {"subsampling": {"factor": 8, "depthwise": True}, "front_end": PARAKEET_FRONT_END}),
    "streaming": merged(
        TINY, {"streaming": {"chunk_frames": 2, "left_chunks": 1}, "front_end": {"normalization": "fixed"}}
    ),
    "wav2vec2": WAV2VEC2,
    "whisper": {**WHISPER, "feed_forward_width": 16},
}
HEADS = {
    "transducer": {"transducer": TINY_TRANSDUCER},
    "durations": {"transducer": {**TINY_TRANSDUCER, "durations": [0, 1, 2]}},
    "attention": {
        "attention": {"width": 16, "blocks": 1, "attention_heads": 2, "feed_forward_width": 16, "max_tokens": 12}
    },
}
# A part that has no small settings above is tested with its defaults.
ENCODERS |= {name: {"type": name} for name in built_in("encoder") if name not in ENCODERS}
HEADS |= {name: {name: {}} for name in built_in("head") if name not in HEADS}

# Every encoder with some head, and every other head on the streaming encoder. CTC is the quickest to trace.
PARTNERS = {"conformer": "attention", "whisper": "attention"}
MODELS = [(encoder, PARTNERS.get(encoder, "ctc")) for encoder in ENCODERS]
MODELS += [("streaming", head) for head in HEADS if head not in dict(MODELS).values()]


def make(encoder, head, **options):
    keras.utils.set_random_seed(0)
    model = tfasr.SpeechModel(TOKENIZER, encoder=ENCODERS[encoder], heads=HEADS[head], sample_rate=RATE, **options)
    model.make()
    return model
