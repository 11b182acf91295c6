"""An answer ends before a stop string, however tokens cut it."""

import re

import numpy as np
import pytest

import entrenar as en
from entrenar.models.sampling import until
from support import tiny_model


def by_characters(text, stops):
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return text


def test_any_cut_gives_the_same_text():
    rng = np.random.default_rng(0)

    def words(count, shortest):
        return ["".join(rng.choice(list("ab."), rng.integers(shortest, 5))) for _ in range(count)]

    for _ in range(1000):
        pieces, stops = words(6, 0), words(rng.integers(3), 1)
        assert "".join(until(pieces, stops)) == by_characters("".join(pieces), stops)


def test_only_what_may_begin_one_is_held_and_nothing_is_read_past_it():
    pieces = iter(["one <", "b> two <", "/", "s> three", "never"])
    assert list(until(pieces, ["</s>"])) == ["one ", "<b> two "] and list(pieces) == ["never"]
    assert list(until(["ends in </"], ["</s>"])) == ["ends in ", "</"]


def test_a_model_stops_and_is_left_as_it_was():
    model, sampling = tiny_model().train(), {"temperature": 1.0, "seed": 0}
    whole = model.generate("Hello", 30, **sampling)
    stop = whole[12:16]
    for given in stop, ["\0never", stop], (stop,):
        assert model.generate("Hello", 30, stop=given, **sampling) == whole[: whole.index(stop)]
    assert len(stop) == 4 and model.training


@pytest.mark.parametrize("stop", ["", ["a", ""], [2], 2, b"a"])
def test_what_is_no_stop_string_is_refused_at_once(stop):
    with pytest.raises(en.InputError, match="stop string must be text"):
        tiny_model().stream("Hello", stop=stop)


def test_the_command_takes_several(tiny, cli):
    command = "generate", tiny, "Hello", "--max-tokens", "30", "--temperature", "1", "--seed", "0"
    whole = cli(*command).out
    stop = re.findall("[a-z]{2}", whole)[-1]
    assert cli(*command, "--stop", "never said", "--stop", stop).out == whole[: whole.index(stop)] + "\n"
    assert "at least one character" in cli(*command, "--stop", "", status=2).err
