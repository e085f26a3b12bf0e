import pytest

from tfasr.text.unspaced import is_unspaced


@pytest.mark.parametrize("word", ["北京", "𠮷", "ひらがな", "カタカナ", "ไทย", "ລາວ", "བོད", "မြန်မာ", "ខ្មែរ"])
def test_scripts_without_spaces(word):
    assert is_unspaced(word)


@pytest.mark.parametrize("word", ["", "a北", "мир", "한국어", "नमस्ते", "ქართული"])
def test_scripts_with_spaces(word):
    assert not is_unspaced(word)
