"""The public functions are documented, reachable and light to import."""

import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import anyshift
from anyshift import adapters, testing


def public_functions():
    found = [getattr(m, name) for m in (anyshift, adapters, testing) for name in m.__all__]
    methods = [getattr(anyshift.Model, name) for name in dir(anyshift.Model) if name[0] != "_"]
    return [value for value in found + methods if inspect.isfunction(value)]


@pytest.mark.parametrize("function", public_functions(), ids=lambda function: function.__qualname__)
def test_a_public_function_documents_its_parameters_its_result_and_an_example(function):
    text, signature = inspect.getdoc(function), inspect.signature(function)
    section = text.partition("Parameters\n-")[2].partition("Examples\n-")[0]
    headings = " ".join(line for line in section.splitlines() if not line.startswith(" "))
    documented = set(headings.replace(",", " ").replace("*", " ").split())
    assert set(signature.parameters) - {"self"} <= documented
    assert ("Returns" in documented) == (signature.return_annotation is not None)
    assert ">>> " in text.partition("Examples\n-")[2]


def test_no_module_hides_the_function_of_the_same_name():
    assert not {path.stem for path in Path(anyshift.__file__).parent.iterdir()} & {
        *anyshift.__all__
    }


def test_predicting_imports_no_library_that_only_other_commands_need(stripes_run, stripes_folder):
    script = "import sys, anyshift; anyshift.predict(*sys.argv[1:]); print(*sys.modules)"
    line = [sys.executable, "-c", script, stripes_run, stripes_folder]
    imported = set(subprocess.check_output(line, text=True).split())
    assert not imported & {"transformers", "sklearn", "scipy", "pandas", "matplotlib", "cv2"}
