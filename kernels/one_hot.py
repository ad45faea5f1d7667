"""A one-hot shift as text, with a letter for each channel's tap. As an operator's option, it is known to the host."""

from collections.abc import Iterable
from string import ascii_letters  # 52, for the 49 taps of the largest kernel


def spelled(taps: Iterable[int]) -> str:
    """From the place of each channel's 1 in its flattened kernel."""
    return "".join(ascii_letters[tap] for tap in taps)


def taps(text: str) -> list[int]:
    return [ascii_letters.index(letter) for letter in text]
