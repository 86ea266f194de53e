"""MGT with random weights."""

import json
from itertools import permutations, product

import numpy as np
import pytest
import torch

from mgt import Extractor, InputError, Message, Segmenter, build_lattice
from mgt.dialogue.labels import LabelSet
from mgt.dialogue.model.decoder_inputs import Targets
from mgt.dialogue.model.mgt import MGT
from mgt.dialogue.model.samples import Packed, Sample
from mgt.dialogue.prediction.reading import Reader
from mgt.dialogue.prediction.repeats import distinct_states
from mgt.dialogue.settings import DialogueSettings
from mgt.dialogue.training.pretraining import MaskedExamples
from mgt.dialogue.windows import sliding
from mgt.io import model_folder
from mgt.records import Label
from mgt.text.lattice import CHARACTER, WORD
from mgt.text.vocabulary import MASKED_WORD, Vocabulary
from tests.attention.cases import MASKS
from tests.dialogue.corpus import TINY
from tests.dialogue.plain_reading import PlainReader

TEXTS = ["孩子发热两天了", "咳嗽吗", "", "有没有呕吐和腹泻" * 9, "没有", "多喝水", "好"]
MESSAGES = [Message(("patient", "doctor")[i % 2], text) for i, text in enumerate(TEXTS)]


def random_model(terms=4, end_bias=-1.5, most=4, **settings):
    torch.manual_seed(0)
    vocabulary = Vocabulary().extended([build_lattice(MESSAGES)], 1, ())
    labels = LabelSet(
        ["发热", "咳嗽", "呕吐", "腹泻"][:terms], ["absent", "present"], most_findings=most
    )
    settings = DialogueSettings(**TINY | {"decoder_layers": 2, "span_vote": 0} | settings)
    model = MGT(settings, Segmenter(["发热两天"]), vocabulary, labels, True, True).eval()
    with torch.no_grad():
        model.decoder.term_output.weight *= 4
        model.decoder.status_output.weight *= 4
        model.decoder.term_output.bias[0] = end_bias
    return model


def read(model, windows, reader=Reader, **options):
    return [
        r.labels for r in reader(model, **options).read([(model.prepare(MESSAGES), windows)])[0]
    ]


@pytest.mark.parametrize("context", ["window", "dialogue"])
@pytest.mark.parametrize("beam", [1, 5])
def test_cached_search_equals_uncached_and_ignores_the_batch(context, beam):
    model, windows = (
        random_model(context=context, end_bias=-4),
        [(0, 5), (1, 2), (2, 7), (3, 4), (6, 7)],
    )
    together = read(model, windows, beam=beam)
    assert max(map(len, together)) > 3
    alone = [read(model, [window], beam=beam)[0] for window in windows]
    for other in (read(model, windows, PlainReader, beam=beam), alone):
        assert list(map(list, other)) == list(map(list, together))
        assert other == [pytest.approx(labels, abs=1e-4) for labels in together]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *({"mask": mask, "full_last_layer": False} for mask in MASKS),
        {"position": "fourpos"},
        {"position": "absolute"},
        {"tokens": "words"},
        {"context": "dialogue"},
    ],
    ids=str,
)
@torch.no_grad()
def test_sharing_states_between_windows_changes_none(settings):
    model = random_model(encoder_layers=4, **settings)
    windows = [(first, stop) for first in range(7) for stop in range(first + 1, 8)]
    reader = Reader(model)
    dialogues = model.prepare(MESSAGES), model.prepare(MESSAGES[::-1])
    packed = Packed([s for d in dialogues for s in reader.samples(d, windows)], model.settings)
    torch.testing.assert_close(reader.encode(packed), PlainReader(model).encode(packed))


def test_sliding_windows_share_their_first_layers():
    model = random_model(encoder_layers=3)
    encoded = model.prepare(MESSAGES[:2] * 20)
    packed = Packed(Reader(model).samples(encoded, sliding(40)), model.settings)
    copies = [len(level.tokens) / len(encoded.ids) for level in distinct_states(packed)[1:]]
    assert copies == pytest.approx([1.2, 2.9, 4.5], abs=0.1)


@torch.no_grad()
def test_a_wide_beam_finds_the_likeliest_sequence_of_the_grammar():
    model = random_model(terms=2, end_bias=-6)
    pairs = list(map(Label._make, product(model.labels.terms, model.labels.statuses)))
    packed = Packed([Sample(model.prepare(MESSAGES), (0, 5), [(0, 5)])], model.settings)
    memories = model.decoder.remember(Reader(model).encode(packed), pages := packed.memory())

    def decode(labels):
        targets = Targets.build([model.labels.sequence(labels)], np.zeros(1, int), pages)
        return model.decoder(targets, memories)[0], targets.answers

    def loss(labels):
        return model.decoder.loss(*decode(labels))

    model.decoder.term_output.weight[0] = -decode([])[0][0, 0]  # so that it does not end at once

    best = min((order for n in range(5) for order in permutations(pairs, n)), key=loss)
    assert best
    assert tuple(read(model, [(0, 5)], beam=200)[0]) == best


def test_a_model_that_never_wants_to_end_writes_each_pair_once():
    assert len(read(random_model(end_bias=-1e4), [(0, 5)], beam=1)[0]) == 4 * 2


def test_a_windows_decoder_reads_only_its_own_words_and_roles():
    model = random_model(context="dialogue")
    encoded = model.prepare(MESSAGES)
    pages = Packed([Sample(encoded, (0, 7), [(0, 2), (3, 4)])], model.settings).memory()
    for window, turns in enumerate([[0, 1], [3]]):
        own = pages.window == window
        expected = np.isin(encoded.lattice.turn, turns) & (encoded.lattice.kind != CHARACTER)
        assert (
            pages.read[pages.state[own][~pages.blank[own]]].tolist()
            == np.flatnonzero(expected).tolist()
        )
    assert "full" not in model.settings.layer_masks


def test_masking_a_character_masks_every_word_over_it():
    model = random_model(mask_rate=0.3)
    encoded = model.prepare(MESSAGES)
    lattice = encoded.lattice
    batch = MaskedExamples(model.settings, None, Packed).collate([(Sample(encoded, (0, 7), []), 0)])
    hidden = set(lattice.head[batch.masked][lattice.kind[batch.masked] == CHARACTER])
    assert hidden
    for word in np.flatnonzero(lattice.kind == WORD):
        covers = not hidden.isdisjoint(range(lattice.head[word], lattice.tail[word] + 1))
        assert (batch.encoder.ids[word] == MASKED_WORD) == covers


def test_a_folder_holds_the_whole_model_and_no_pickle(tmp_path):
    random_model(end_bias=0).save(tmp_path)
    (model := random_model()).save(tmp_path)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".safetensors"]
    again = MGT.load(tmp_path)
    assert again.segmenter.cut("发热两天") == ["发热两天"]
    assert read(again, [(0, 5)]) == read(model, [(0, 5)])


def test_a_failed_save_leaves_the_old_model(tmp_path, monkeypatch):
    (model := random_model()).save(tmp_path)
    monkeypatch.setattr("pathlib.Path.write_text", lambda *_, **__: open("/no/such/folder/file"))  # noqa: SIM115
    with pytest.raises(FileNotFoundError):
        random_model(end_bias=9).save(tmp_path)
    assert read(MGT.load(tmp_path), [(0, 5)]) == read(model, [(0, 5)])


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        (
            "*.safetensors",
            lambda p: p.write_bytes(p.read_bytes()[:-1] + b"x"),
            "does not match its checksum",
        ),
        ("*.safetensors", lambda p: p.unlink(), "safetensors is missing"),
        ("*.json", lambda p: p.write_text("{"), "damaged model"),
        ("*.json", lambda p: p.write_text("{}"), "lacks 'format_version'"),
        ("*.json", lambda p: p.unlink(), "not a model folder"),
        ("*.json", edited(vocabulary=[]), "damaged model"),
        ("*.json", edited(format_version=model_folder.FORMAT_VERSION + 1), "upgrade mgt-attention"),
        ("*.json", edited(kind="joint"), "mgt spans predict"),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(tmp_path, pattern, damage, message):
    random_model().save(tmp_path)
    damage(next(tmp_path.glob(pattern)))
    with pytest.raises(InputError, match=message):
        Extractor.load(tmp_path)
