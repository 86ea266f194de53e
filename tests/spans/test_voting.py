import pytest

from mgt.records import Mention
from mgt.spans.voting import vote


def at(start, confidence, code=None):
    return Mention(start, start + 1, "a", "T", code, confidence)


def test_a_vote_is_one_half_at_each_models_own_threshold():
    ballots = [[at(0, 0.8), at(1, 0.7), at(2, 0.99)], [at(0, 0.4), at(1, 0.4)]]
    assert vote(ballots, [0.8, 0.4]) == [at(0, 0.5)]


def test_a_sure_model_outweighs_a_doubtful_one_and_gives_the_code():
    (mention,) = vote([[at(0, 0.3, "A")], [at(0, 0.9, "B")]], [0.5, 0.5])
    assert (mention.code, mention.confidence) == ("B", pytest.approx(0.6))


def test_two_models_outvote_one_on_the_code_and_one_with_no_code_abstains():
    ballots = [[at(0, 1.0, "A")], [at(0, 0.6, "B")], [at(0, 0.6, "B")], *[[at(0, 1.0)]] * 2]
    assert [mention.code for mention in vote(ballots, [0.5] * 5)] == ["B"]
