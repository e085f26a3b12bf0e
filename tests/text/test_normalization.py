import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfasr.errors import ConfigError
from tfasr.text import check_normalization, normalize


@pytest.mark.parametrize(
    ("text", "steps", "expected"),
    [
        (' Well,\t"yes"\xa0 costs $5\n', [], 'Well, "yes" costs $5'),
        ("Vie\u0323\u0302t ﬁ ²", [], "Việt ﬁ ²"),
        ("Привет ÉCOLE", ["lower"], "привет école"),
        ("straße", ["upper"], "STRASSE"),
        ("Don’t, 'tis o'clock—well-known_x! $5", ["punctuation"], "Don't tis o'clock well known x $5"),
        ("नमस्ते दुनिया।", ["lower", "punctuation"], "नमस्ते दुनिया"),
        ("می\u200cروم؟", ["punctuation"], "می\u200cروم"),
        ("你好，世界。", ["punctuation"], "你好 世界"),
    ],
)
def test_steps(text, steps, expected):
    assert normalize(text, steps) == expected


@given(st.text() | st.text("a' ’.\u0301İ"), st.sampled_from([(), ("lower",), ("lower", "punctuation")]))
def test_normalizing_again_changes_nothing(text, steps):
    once = normalize(text, steps)
    assert normalize(once, steps) == once == unicodedata.normalize("NFC", once)


def test_wrong_steps_are_refused():
    assert check_normalization("lower") == ("lower",)
    with pytest.raises(ConfigError, match="Did you mean 'lower'"):
        normalize("a", ["lowercase"])
    with pytest.raises(ConfigError, match="Keep one"):
        check_normalization(["lower", "upper"])
