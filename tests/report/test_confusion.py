import numpy as np

from anyshift.report.confusion import EXCERPT, confusion


def test_rows_are_true_classes_and_absent_classes_are_left_out():
    found = confusion("abcd", np.array([0, 0, 0, 0, 3, 3]), np.array([0, 1, 1, 1, 3, 0]))
    assert found.classes == ["a", "b", "d"]
    assert found.counts == [[1, 3, 0], [0, 0, 0], [1, 0, 1]]
    assert found.pairs == [("a", "b", 3, 0.75), ("d", "a", 1, 0.5)]


def test_a_large_matrix_keeps_the_commonest_mistakes():
    labels = np.append(np.arange(200), [150, 150])
    answers = np.append(np.roll(np.arange(200), -1), [190, 190])
    found = confusion([str(number) for number in range(200)], labels, answers)
    assert not found.whole
    assert len(found.classes) == EXCERPT
    assert found.classes[-2:] == ["150", "190"]
    assert (found.counts[-2][-1], found.totals[-2]) == (2, 3)


def test_sixty_five_classes_are_shown_whole():
    labels = np.arange(65)
    assert confusion([str(n) for n in labels], labels, labels).counts == np.eye(65).tolist()
