"""The errors of real programs. The kind of each is the kind of bad input that `programs.py` made for it."""

import json
import lzma
from collections import Counter, defaultdict
from pathlib import Path

from batchmap.text.error_groups import joined
from batchmap.text.error_kinds import group_of

CORPUS = Path(__file__).with_name("corpus.json.xz")


def corpus():
    """For each program, its `version` and its `failures`: a kind, a key and an error."""
    return json.loads(lzma.decompress(CORPUS.read_bytes()))


def grouped(failures):
    """These failures in groups, as the ledger would show them."""
    signatures = [group_of(error, key) for _, key, error in failures]
    examples = {its: (error, key) for its, (_, key, error) in zip(signatures, failures, strict=True)}
    ids = joined(dict(Counter(signatures).most_common()), lambda asked: {its: examples[its] for its in asked})
    groups = defaultdict(list)
    for signature, failure in zip(signatures, failures, strict=True):
        groups[ids.get(signature, signature)].append(failure)
    return list(groups.values())
