"""Joining the signatures of errors into groups, where the failures show that a part of their text is a value.

Log miners such as Drain join lines that are mostly alike, but two causes often differ in a single word. So only
the counts decide here: a cause comes again and again, and a value is new nearly every time.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import islice

from batchmap.text.error_kinds import FRAME, digest, frame_of, parsed

# An error and its item's key, for each of these signatures.
Examples = Callable[[list[str]], Mapping[str, tuple[str | None, str]]]
# No program is taken to have more causes that read alike but for one place.
_MOST_CAUSES = 20
# A bare word is a value only once this many others have stood in its place.
_FEWEST_WORDS = 5
# Words are compared among this many frames, which bounds the time. The rarest of the rest stay apart.
_MOST_FRAMES = 300


def joined(files: Mapping[str, int], examples: Examples) -> dict[str, list[str]]:
    """Each group's id and its signatures, given how many files have each signature, the commonest first.

    A signature that stays alone is its group's id. Any other id names a template and what was kept out of it,
    so it never comes to mean files that were once shown apart from it.
    """
    frames: dict[str, Counter[str]] = defaultdict(Counter)
    for signature, number in files.items():
        frames[signature[FRAME]][signature] = number
    first = {next(iter(its)): frame for frame, its in islice(frames.items(), _MOST_FRAMES)}
    templates: dict[str, list[str]] = defaultdict(list)
    for signature, example in examples(list(first)).items():
        for template in _templates(*example):
            templates[template].append(first[signature])
    groups = {}
    for template in sorted(templates, key=lambda each: (-len(templates[each]), each)):
        fits = Counter({frame: frames[frame].total() for frame in templates[template] if frame in frames})
        id_, alike = _values_among(template, fits)
        if len(alike) >= _FEWEST_WORDS:
            groups[id_] = [signature for frame in alike for signature in frames.pop(frame)]
    for frame, its in frames.items():
        id_, alike = _values_among(frame, its) if len(its) > 1 else ("", [])
        groups |= {id_: alike} if len(alike) > 1 else {}
    taken = {signature for its in groups.values() for signature in its}
    return groups | {signature: [signature] for signature in files if signature not in taken}


def _values_among(template: str, files: Counter[str]) -> tuple[str, list[str]]:
    """Of the variants of a template, those that differ only by a value, and the id that they share."""
    total = files.total()
    all_are_causes = len(files) <= min(total / 2, _MOST_CAUSES)
    causes = {each for each, n in files.items() if all_are_causes or n >= max(3, total / _MOST_CAUSES * 2)}
    return f"g{digest(template, *sorted(causes))[:13]}", [each for each in files if each not in causes]


def _templates(error: str | None, key: str) -> set[str]:
    """The error's frame, with each of its words in turn taken for a value."""
    ending, lines = parsed(error, key)
    frame = f" {frame_of(lines)} "
    # A line's first word names the speaker or the error's class, and a word alone has no template around it.
    words = {word for line in lines for word in line.frame.split()[2:]} - {"#"}
    return {ending + frame.replace(f" {word} ", " * ") for word in words}
