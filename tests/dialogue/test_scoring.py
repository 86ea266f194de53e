import numpy as np
import pytest

from mgt.dialogue.labels import LabelSet
from mgt.dialogue.prediction.vote import Sighting, vote
from mgt.dialogue.scoring import breakdown, fold, mean_scores
from mgt.records import Label

FEVER, NO_FEVER, COUGH = Label("发热", "present"), Label("发热", "absent"), Label("咳嗽", "present")
PAIRS = [([], []), ([FEVER], []), ([FEVER, COUGH], [NO_FEVER])]


def test_scores_are_averaged_over_windows():
    scores = mean_scores(PAIRS)
    assert scores["term"] == pytest.approx(
        {"precision": 2 / 3, "recall": 1.5 / 3, "f1": (1 + 2 / 3) / 3}
    )
    assert scores["full"] == pytest.approx(dict.fromkeys(["precision", "recall", "f1"], 1 / 3))


def test_breakdown_counts_over_all_windows():
    assert breakdown([*PAIRS, ([FEVER], [FEVER])], "term")["发热"] == pytest.approx(
        {"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5, "support": 3}
    )


@pytest.mark.parametrize(
    ("statuses", "final"),
    [
        (["present", "absent"], ["absent"]),
        (["uncertain", "present", "uncertain"], ["present"]),
        (["uncertain"], ["uncertain"]),
        (["uncertain", "doctor-present"], ["doctor-present"]),
        (["present", "doctor-present", "doctor-absent"], ["present", "doctor-absent"]),
    ],
)
def test_the_fold(statuses, final):
    assert fold([Label("发热", status)] for status in statuses) == [
        ("发热", status) for status in final
    ]


def test_the_span_heads_and_the_decoder_vote():
    labels = LabelSet(["发热", "咳嗽"], ["absent", "present"])
    mention = Sighting(0, 0, 0, 2, 0.5, np.array([1.0, 0]), np.array([0.9, 0.1]))
    decoded = {COUGH: 0.9, FEVER: 0.5}
    assert vote(decoded, [mention] * 2, labels, 0.8) == pytest.approx({NO_FEVER: 0.8 * 0.75 * 0.9})
    assert vote(decoded, [mention], labels, 0.2) == pytest.approx({FEVER: 0.41, COUGH: 0.72})
