"""What names say of sizes. Code does not say which dimension is the batch, but its names do."""

import re
from collections.abc import Sequence
from dataclasses import replace

from autoselect.tools.advice.host.values import Number, Size


def _any_word(words: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(^|_)({words})(_|$)")


_ACTIVATIONS = _any_word(
    "x|q|k|v|qkv|query|key|value|input|hidden_states?|residual|logits|probs|tokens|token_ids"
    "|positions|slot_mapping|cu_seqlens|seq_lens|query_start_loc"
)
_PARAMETERS = _any_word(
    r"w\d?|\w*weights?|bias|gamma|beta|scales?|proj|caches?|table|buffer|pool|experts?|cos|sin"
)
_OF_THE_BATCH = _any_word(
    "batch|batches|bsz|seq_?len|(num|n|total)_(tokens|reqs|requests|seqs|sequences)"
)
_OF_THE_MODEL = _any_word("heads?|hidden|dim|experts?|vocab|cols|groups?|channels|features|layers")
_CONSTANT = _any_word("max|padded|capacity|stride")
_KINDS_OF_CORE = "((vector|vec|cube|ai[cv]?)_?)?"
_CORES = re.compile(
    rf"(?i)_?(get_)?((num|n|max)_{_KINDS_OF_CORE}cores?|{_KINDS_OF_CORE}core_(num|count)"
    "|multi_?processor_count|num_sms?|sm_count)"
)


def counts_cores(name: str) -> bool:
    return bool(_CORES.fullmatch(name))


def leading_size(tensor: str, function: str) -> Size:
    """What the first dimension of a function's parameter follows."""
    if _PARAMETERS.search(tensor) or re.search("weight|__init__", function):
        return Size.WIDTH
    return Size.BATCH if _ACTIVATIONS.search(tensor) else Size.SHAPE


def as_named(value: object, name: str) -> object:
    if not isinstance(value, Number) or value.size not in (Size.BATCH, Size.SHAPE):
        return value
    is_batch = _OF_THE_BATCH.search(name)
    if _CONSTANT.search(name) or (_OF_THE_MODEL.search(name) and not is_batch):
        return replace(value, size=Size.WIDTH)
    return replace(value, size=Size.BATCH) if is_batch and value.is_dimension else value


def as_axes(shape: Sequence[object], letters: Sequence[str]) -> list[object]:
    """By the customary letters, as in `B, T, H = x.shape` and `b, h, n, d = x.shape`.

    Beside a sequence, the batch is mostly fixed: it is 1 wherever sequences are packed.
    """
    is_by_heads = re.fullmatch("(?i)b,h,[nslt],d", ",".join(letters))
    sequence = letters[2] if is_by_heads else "T" if len(letters) > 2 else None
    if sequence in letters and letters[0] in "Bb" and isinstance(shape[0], Number):
        shape = [replace(shape[0], size=Size.SHAPE), *shape[1:]]
    pairs = zip(shape, letters, strict=True)
    return [as_named(size, "batch") if letter == sequence else size for size, letter in pairs]
