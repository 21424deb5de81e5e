import pytest

from anyshift.methods import METHODS
from anyshift.testing import check_method


@pytest.mark.parametrize("name", list(METHODS))
def test_method_keeps_the_contract(name):
    check_method(name)
