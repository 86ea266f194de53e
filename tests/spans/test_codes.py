"""What a list of codes and their names teaches, besides which codes are valid."""

import torch

from mgt.records import Mention, Report
from mgt.spans.codebook import Codebook
from mgt.spans.renaming import renamed
from mgt.spans.settings import ICD_O
from mgt.spans.speller import Speller

NAMES = {
    "8000/6": ["Neoplasia metastásica"],
    "8010/3": ["Carcinoma, SAI"],
    "8010/32": ["Carcinoma, SAI - grado II"],
    "8010/6": ["Carcinoma, SAI, metástasis"],
    "8800/3": ["Sarcoma, SAI"],
    "8800/32": ["Sarcoma, SAI - grado II"],
    "9500/3": ["Neuroblastoma, SAI"],
    "9510/3": ["Retinoblastoma, SAI"],
    "9510/32": [],
}


def labelled(text, *mentions):
    spans = ((text.index(words), words, *label) for words, *label in mentions)
    return Report(text, text, tuple(Mention(a, a + len(w), w, *label) for a, w, *label in spans))


def fitted(reports=(), min_reports=1):
    book = Codebook.build(NAMES, reports, ICD_O, min_reports)
    return book, Speller.fit(book, reports, min_reports)


def test_the_speller_codes_a_listed_name_and_joins_parts_that_it_met_apart():
    book, speller = fitted()
    texts = ["retinoblastoma", "NEUROBLASTOMAS", "retinoblastoma de grado II"]
    codes = [book.best(text, speller.parts(text), 0) for text in texts]
    assert codes == ["9510/3", "9500/3", "9510/32"]


def test_the_speller_leaves_an_unknown_or_ambiguous_spelling_to_the_context():
    codes = ["8010/3", "8800/3"] * 3
    _, speller = fitted([labelled(f"CS {n}", ("CS", "T", code)) for n, code in enumerate(codes)])
    assert not torch.cat(speller.parts("xyz")).any()
    carcinoma, sarcoma = speller.parts("CS")[0][1:3].exp().tolist()
    assert min(carcinoma, sarcoma) > 0.4


def test_the_speller_keeps_no_rare_word_and_is_the_same_in_every_process():
    reports = [labelled(f"bulto {n}", ("bulto", "T", "8000/6")) for n in range(3)]
    reports += [labelled("bulto de Ruiz", ("bulto de Ruiz", "T", "8010/3"))] * 3
    state = torch.get_rng_state()
    (_, speller), (_, again) = fitted(reports, 3), fitted(reports, 3)
    assert "<bulto>" in speller.features
    assert not [feature for feature in speller.features if "rui" in feature or "uiz" in feature]
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(speller.weights, again.weights, rtol=0, atol=0)


def test_a_mention_that_is_a_name_gives_way_to_each_plain_name():
    text = "Sin tos. Hay un sarcoma con M1. Se opera."
    reports = [labelled(text, ("sarcoma", "T", "8800/3"), ("M1", "T", "8000/6"))] * 5
    names = {
        "neoplasia metastásica": "8000/6",
        "carcinoma": "8010/3",
        "sarcoma": "8800/3",
        "neuroblastoma": "9500/3",
        "retinoblastoma": "9510/3",
    }
    expected = [
        labelled(f"Hay un {name} con M1. ", (name, "T", code), ("M1", "T", "8000/6"))
        for name, code in names.items()
    ]
    found = renamed(reports, NAMES)
    assert {(r.text, r.mentions) for r in found} == {(r.text, r.mentions) for r in expected}


def test_no_name_goes_inside_another_mention_or_where_its_type_is_unknown():
    nested = labelled(
        "sarcoma grado II", ("sarcoma", "T", "8800/3"), ("sarcoma gr", "T", "8800/32")
    )
    two_types = labelled("sarcoma y tos", ("sarcoma", "T", "8800/3"), ("tos", "Sign", "8000/6"))
    assert renamed([nested], NAMES) == renamed([two_types], NAMES) == []
    assert renamed([labelled("sarcoma", ("sarcoma", "T", "8800/3"))], {}) == []
