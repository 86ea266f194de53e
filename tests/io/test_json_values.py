import json
from itertools import chain, repeat
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mgt import InputError
from mgt.io import json_values
from mgt.io.json_values import Document, parse

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"a": VALUES}), max_size=4), st.integers(1, 9))
def test_a_list_reads_the_same_wherever_its_text_is_cut(entries, size):
    text = json.dumps(entries, indent=1)
    with mock.patch.object(json_values, "PIECE_CHARACTERS", size):
        found = list(Document((text[i : i + size] for i in range(0, len(text), size)), "a"))
    starts = [number for number, line in enumerate(text.split("\n"), 1) if line == " {"]
    assert found == list(zip(starts, entries, strict=True))


def test_errors_name_their_line():
    with pytest.raises(InputError, match="a:3: not valid JSON"):
        list(Document(['[{},\n{"a":\n?}]'], "a"))
    with pytest.raises(InputError, match="a:1: not valid JSON"):
        list(Document(["[{}"], "a"))
    with pytest.raises(InputError, match="a:4: a number has too many digits"):
        parse("9" * 5000, "a", 4)


def test_an_endless_record_is_refused_before_it_fills_the_memory(monkeypatch):
    monkeypatch.setattr(json_values, "MAX_VALUES", 10_000)
    with pytest.raises(InputError, match="over the limit"):
        list(Document(chain(['{"messages": ['], repeat("[]," * 1000)), "a"))
