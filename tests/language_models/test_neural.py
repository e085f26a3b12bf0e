from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tfasr.config.decoding import DecodingSettings
from tfasr.decoding import ctc_beam_search
from tfasr.errors import DataError
from tfasr.language_models import NeuralLmSettings, load_lm, make_scorer, measure_perplexity, neural, train_ngram
from tfasr.language_models.neural_training import build_network, named_weights, train_neural_lm
from tfasr.language_models.perplexity import score_tokens
from tfasr.tokenizers import CharacterTokenizer

pytestmark = pytest.mark.slow

TEXTS = ["one two", "two three", "three one"]
TOKENIZER = CharacterTokenizer.train(TEXTS)


@pytest.fixture(scope="module", params=["lstm", "transformer"])
def untrained(request, tmp_path_factory):
    """A Keras network with random weights, biases included, and its file."""
    settings = NeuralLmSettings(type=request.param, width=8)
    network = build_network(settings, TOKENIZER.vocab_size)
    random = np.random.default_rng(0)
    network.set_weights([0.5 * random.normal(size=weight.shape) for weight in network.weights])
    path = tmp_path_factory.mktemp("lm") / "neural.lm"
    neural.NeuralLm(settings, neural.vocabulary_digest(TOKENIZER), named_weights(network)).save(path)
    return network, path


def test_steps_in_numpy_equal_the_keras_network_past_its_window(untrained):
    network, path = untrained
    tokens = np.random.default_rng(0).integers(1, TOKENIZER.vocab_size, neural.WINDOW + 20).tolist()
    logits = network(np.array([[0, *tokens]]))[0].numpy().astype(np.float64) / 2
    log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    scorer = make_scorer(DecodingSettings(lm=path, lm_weight=0.3, lm_temperature=2), TOKENIZER)
    expected = 0.3 * log_probs[range(len(logits)), [*tokens, 0]].sum()
    assert score_tokens(scorer, tokens) == pytest.approx(expected, abs=1e-4)


def test_every_kind_of_scorer_adds_up_and_threads_can_share_them(untrained, tmp_path):
    train_ngram(TEXTS, tmp_path / "words.arpa", order=2)
    parts = [{"lm": tmp_path / "words.arpa"}, {"second_lm": untrained[1]}, {"word_bonus": 1}, {"phrases": ["one"]}]
    settings = DecodingSettings.parse({key: value for part in parts for key, value in part.items()})
    scorer, tokens = make_scorer(settings, TOKENIZER), TOKENIZER.encode("two one")
    alone = [score_tokens(make_scorer(DecodingSettings.parse(part), TOKENIZER), tokens) for part in parts]
    assert score_tokens(scorer, tokens) == pytest.approx(sum(alone))

    clips = np.log(np.random.default_rng(0).dirichlet([0.3] * TOKENIZER.vocab_size, (8, 10)))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda clip: ctc_beam_search(clip, settings, scorer), clips))
    assert together == [ctc_beam_search(clip, settings, make_scorer(settings, TOKENIZER)) for clip in clips]


def test_training_learns_the_text_and_keeps_the_best_epoch(tmp_path, caplog):
    caplog.set_level("INFO", "tfasr")
    network = NeuralLmSettings(type="transformer", width=16, layers=1)
    dev = ["one one", "two"]
    options = {"tokenizer": TOKENIZER, "network": network, "epochs": 4, "learning_rate": 0.02}
    train_neural_lm(TEXTS * 100, tmp_path / "lm", dev_texts=dev, **options)
    logged = [float(message.split()[-1]) for message in caplog.messages if message.startswith("Epoch")]
    assert len(logged) == 4
    assert measure_perplexity(tmp_path / "lm", dev, tokenizer=TOKENIZER).per_unit == pytest.approx(
        min(logged), abs=0.01
    )
    assert measure_perplexity(tmp_path / "lm", TEXTS, tokenizer=TOKENIZER).per_unit < TOKENIZER.vocab_size / 2


def test_another_tokenizer_is_refused(untrained):
    with pytest.raises(DataError, match=r"another tokenizer \(10 tokens\) than the model's \(5 tokens\)"):
        make_scorer(DecodingSettings(lm=untrained[1]), CharacterTokenizer.train(["ab"]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "damaged"),
        (lambda data: data[:50], "damaged"),
        (lambda data: data.replace(b"output.bias", b"output.bIas"), "damaged"),
        (lambda data: data.replace(b"tfasr_lm", b"other_lm"), "not a neural LM"),
        (lambda data: data.replace(b'version\\": 1', b'version\\": 2'), "version 2. Upgrade"),
        (lambda data: data[:-4] + np.float32("nan").tobytes(), "not finite"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(untrained, tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage(untrained[1].read_bytes()))
    with pytest.raises(DataError, match=message):
        load_lm(tmp_path / "bad")
