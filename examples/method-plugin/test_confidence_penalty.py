from anyshift.testing import check_method


def test_contract() -> None:
    check_method("confidence-penalty")
