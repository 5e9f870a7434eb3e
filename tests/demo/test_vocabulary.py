import pytest

from sparse_dit.demo.vocabulary import WORDS, complete_prompt


def test_case_punctuation_order_and_synonyms_do_not_matter():
    expected = {"colour": "blue", "shape": "star", "motion": "down", "background": "clouds"}
    assert list(complete_prompt("In the SKY, a star: blue, falling!").items()) == list(expected.items())


def test_what_is_left_out_comes_from_the_default_prompt():
    assert list(complete_prompt("a ring").values()) == ["yellow", "ring", "circling", "water"]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a yelow ball", "did you mean 'yellow'"), ("猫", "'猫'"), ("a red blue ball", "one colour"), (" ", "nothing")],
)
def test_a_refusal_says_why_and_lists_every_word(prompt, expected):
    with pytest.raises(ValueError, match=expected) as refusal:
        complete_prompt(prompt)
    assert all(word in str(refusal.value) for word in WORDS)
