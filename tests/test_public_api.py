"""Whatever has been offered keeps working. Adding is free; see public_api.py."""

from inspect import signature

import public_api
import pytest
from public_api import breaks, difference, pinned


def test_every_name_is_there_and_takes_the_same_calls():
    assert pinned("python") and {line: why for line in pinned("python") if (why := breaks(line))} == {}


@pytest.mark.parametrize("kind", ["commands", "manifest"])
def test_flags_and_keys_keep_their_names_choices_and_defaults(kind):
    assert pinned(kind) and sorted(set(pinned(kind)) - set(getattr(public_api, kind)())) == []


@pytest.mark.parametrize(
    ("new", "why"),
    [
        (lambda a, b=1, extra=0, *, c=2, more=3, **rest: 0, None),
        (lambda a, b=1, c=2: 0, None),
        (lambda a, b=5, *, c=2: 0, "lost or changed b=1"),
        (lambda a, b=1: 0, "lost or changed c=2"),
        (lambda x, b=1, *, c=2: 0, "lost or changed a"),
        (lambda a, extra=0, b=1, *, c=2: 0, "moved b"),
        (lambda a, *, b=1, c=2: 0, "moved b"),
        (lambda a, b=1, *, c=2, more: 0, "now needs more"),
    ],
)
def test_additions_pass_and_changes_do_not(new, why):
    assert difference(signature(lambda a, b=1, *, c=2: 0), signature(new)) == why


def test_a_removal_is_seen():
    assert breaks("entrenar.lora.missing(model)") == breaks("entrenar.missing.apply") == "is gone"
    assert breaks("entrenar.quant.Quantized.missing") == "is gone"
