import pytest

from anyshift.methods import METHODS
from anyshift.training.recipes import recipe_names, recipe_settings
from anyshift.training.settings import parse_settings


@pytest.mark.parametrize("recipe", recipe_names())
def test_every_table_in_a_recipe_reaches_its_method(recipe):
    tables = {name: table for name, table in recipe_settings(recipe).items() if name in METHODS}
    for name, table in tables.items():
        found = parse_settings({"recipe": recipe, "method": name}).components[name]
        assert {key: found[key] for key in table} == table
    assert parse_settings({"recipe": recipe}).method == recipe_settings(recipe)["method"]


@pytest.mark.parametrize(("recipe", "penalty"), [("l2gp-pacs", 0.01), ("l2gp-office-home", 0.001)])
def test_spectral_decoupling_has_a_weight_for_each_benchmark(recipe, penalty):
    settings = parse_settings({"recipe": recipe, "method": "spectral-decoupling"})
    assert settings.components["spectral-decoupling"] == {"penalty": penalty}
