import pytest

from anyshift import UserError
from anyshift.methods import METHODS
from anyshift.testing import check_method


@pytest.mark.parametrize("name", list(METHODS))
def test_method_keeps_the_contract(name):
    check_method(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", list(METHODS))
def test_method_keeps_the_contract_on_a_vit_or_refuses(name):
    if METHODS[name].needs.maps or METHODS[name].needs.batch_norm:
        with pytest.raises(UserError, match=f"{name} needs .*; try --backbone"):
            check_method(name, backbone="test_vit")
    else:
        check_method(name, backbone="test_vit", epochs=20)
