"""Joining the signatures of errors into groups, where the failures show that a part of their text is a value.

Log miners such as Drain join lines that are mostly alike, but two causes often differ in a single word. So only
the counts decide here: a cause comes again and again, and a value is new nearly every time.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from itertools import accumulate, islice

from batchmap.text.error_kinds import FRAME, digest, parsed

# The most causes that are taken to read alike but for one place. Quotes around a single word suggest a value.
_MOST_CAUSES, _MOST_QUOTED_CAUSES = 20, 4
# How many different words, or details, must stand in one place before they are taken for values.
_FEWEST_WORDS, _FEWEST_DETAILS = 5, 3
# Words are compared among the commonest frames only, which bounds the time. The rest stay apart.
_MOST_FRAMES, _MOST_CHARACTERS = 3000, 300_000


def joined(
    files: Mapping[str, int], examples: Callable[[list[str]], Mapping[str, tuple[str | None, str]]]
) -> dict[str, str]:
    """The id of each signature's group, given how many files have each, the commonest first.

    `examples` gives an error and its item's key for signatures. One that stays alone is left out: it is its own id.
    """
    frames: dict[str, Counter[str]] = defaultdict(Counter)
    for signature, number in files.items():
        frames[signature[FRAME]][signature] = number
    templates: dict[str, list[str]] = defaultdict(list)
    most_causes = {}
    found = examples([min(its) for its in islice(frames.values(), _MOST_FRAMES)])
    in_order = [signature for signature in files if signature in found]
    for signature, read in zip(
        in_order, accumulate(len(found[each][0] or "") for each in in_order), strict=True
    ):
        if read > _MOST_CHARACTERS:
            break
        frame, _, lines = parsed(*found[signature])
        if all(re.fullmatch(r"\W.*\W", each) for x in lines if x.frame for each in x.details.split()):
            most_causes[signature[FRAME]] = _MOST_QUOTED_CAUSES
        # In a line of one or two words, such as an error's class and its message, each is part of the cause.
        sentences = (words for line in lines if len(words := set(line.frame.split()) - {"#"}) > 2)
        for word in set[str]().union(*sentences):
            template = "\n".join(sorted(frame.replace(f" {word} ", " * ").split("\n")))
            templates[template].append(signature[FRAME])
    ids: dict[str, str] = {}
    for template in sorted(templates, key=lambda each: (-len(templates[each]), each)):
        fits = {frame: frames[frame].total() for frame in templates[template] if frame in frames}
        for frame, id_ in _values_among(fits, template, _FEWEST_WORDS, _MOST_CAUSES).items():
            ids |= dict.fromkeys(frames.pop(frame), id_)
    for frame, its in frames.items():
        ids |= _values_among(its, frame, _FEWEST_DETAILS, most_causes.get(frame, _MOST_CAUSES))
    return ids


def _values_among(files: Mapping[str, int], template: str, fewest: int, most_causes: int) -> dict[str, str]:
    """Those variants of a template that differ only by a value, each with the id that they share."""
    if len(files) < fewest:
        return {}
    total = sum(files.values())
    is_each_a_cause = len(files) <= min(total / 2, most_causes)
    values = {
        each for each, n in files.items() if not is_each_a_cause and n < max(3, 2 * total / most_causes)
    }
    # The id also names what was kept out, so it never comes to mean files that were once shown apart from it.
    id_ = f"g{digest([template, *files.keys() - values])[:13]}"
    return dict.fromkeys(values, id_) if len(values) >= fewest else {}
