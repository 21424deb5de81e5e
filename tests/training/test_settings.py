import pytest

from anyshift import UserError
from anyshift.core.settings import flatten
from anyshift.encoders.backbones.zoo import create_backbone
from anyshift.training.optimizers import schedule
from anyshift.training.recipes import recipe_names
from anyshift.training.settings import parse_settings, resolve

PUBLISHED = {
    "backbone": "resnet18.tv_in1k", "batch_size": 64, "optimizer": "sgd", "momentum": 0.9,
    "schedule": "step", "decay": 0.1, "rescale": False, "clip": 0, "warmup": 0,
    "recalibrate": False, "warm_statistics": False, "validation": 0.1, "select": "validation",
}  # fmt: skip


def assert_recipe(name, expected):
    actual = flatten(parse_settings({"recipe": name}).to_dict())
    assert {key: actual[key] for key in PUBLISHED | expected} == PUBLISHED | expected


@pytest.mark.parametrize("name", ["l2gp-pacs", "l2gp-office-home"])
def test_the_l2gp_papers_settings(name):
    expected = {
        "method": "l2gp", "size": 224, "epochs": 100, "lr": 1e-3, "decay_at": [0.8],
        "nesterov": True, "weight_decay": 1e-5, "augment.crop": 0.8, "augment.flip": True,
        "augment.jitter": 0.4, "augment.hue": 0.4, "augment.grayscale": 0.1, "l2gp.alpha": 1,
        "l2gp.lr_plus": 1, "l2gp.max_rise": 0, "l2gp.warmup": 0, "l2gp.reduction": "mean",
    }  # fmt: skip
    assert_recipe(name, expected)


@pytest.mark.parametrize(
    ("name", "size", "epochs", "decay_epoch", "branches", "alpha", "beta"),
    [
        ("iai-dg-cifar", 32, 50, 40, 2, 1e-4, 5),
        ("iai-pacs", 224, 50, 40, 3, 0.1, 3.33),
        ("iai-b-cifar", 32, 100, 40, 3, 0.1, 3.33),
        ("iai-imdb", 128, 30, 24, 3, 0.1, 1),
    ],
)
def test_the_iai_papers_settings(name, size, epochs, decay_epoch, branches, alpha, beta):
    expected = {
        "method": "iai", "size": size, "epochs": epochs, "decay_at": [decay_epoch / epochs],
        "lr": 0.005, "nesterov": False, "weight_decay": 5e-4, "augment.crop": 1,
        "augment.flip": name == "iai-dg-cifar", "augment.jitter": 0, "augment.hue": 0,
        "augment.grayscale": 0, "iai.branches": branches, "iai.alpha": alpha, "iai.beta1": beta,
        "iai.beta2": beta, "iai.beta3": 0.1, "iai.kernels": [5, 9, 13, 17], "iai.reweight": True,
    }  # fmt: skip
    assert_recipe(name, expected)


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_serves_other_methods_and_yields_to_the_user(name):
    settings = parse_settings({"recipe": name, "method": "erm", "epochs": 3})
    assert (settings.method, settings.epochs, settings.components) == ("erm", 3, {"erm": {}})


@pytest.mark.parametrize(
    ("recipe", "method", "expected"),
    [
        ("iai-b-cifar", "lff", ("adam", 1e-3, 200, 32)),
        ("iai-imdb", "ldr", ("adam", 1e-4, 30, 128)),
        ("iai-dg-cifar", "l2d", ("sgd", 2e-3, 50, 32)),
        ("l2gp-pacs", "l2d", ("sgd", 1e-3, 100, 224)),
    ],
)
def test_baselines_keep_their_own_settings_in_the_iai_paper_alone(recipe, method, expected):
    s = parse_settings({"recipe": recipe, "method": method})
    assert (s.optimizer, s.lr, s.epochs, s.size) == expected


def test_stored_settings_read_back():
    settings = parse_settings({"recipe": "iai-pacs", "iai.beta3": 0.5})
    assert parse_settings(settings.to_dict()) == settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"augment.jiter": 0}, r"'augment\.jiter'. Did you mean 'jitter'"),
        ({"method": "l2gp", "l2gp.alfa": 1}, r"'l2gp\.alfa'. Did you mean 'alpha'"),
        ({"method": "l2gp", "alpha": 1}, r"Did you mean 'l2gp\.alpha'"),
        ({"l2gp.alpha": 1}, "the method is 'erm'"),
        ({"method": "l2pg"}, "Did you mean 'l2gp'"),
        ({"method": "l2gp+iai"}, "cannot be combined"),
        ({"lr": -1}, "lr = -1"),
        ({"lr": float("nan")}, "lr = nan"),
        ({"recipe": "iai-pac"}, "Did you mean 'iai-pacs'"),
    ],
)
def test_mistakes_are_named(values, message):
    with pytest.raises(UserError, match=message):
        parse_settings(values)


def test_defaults_follow_the_backbone_and_the_data():
    resnet, vit = (create_backbone(name, 32, "none") for name in ("test_resnet", "test_vit"))
    chosen = [resolve(parse_settings({}), *case) for case in [(resnet, 1500), (vit, 100)]]
    assert [(s.optimizer, s.lr, s.epochs) for s in chosen] == [
        ("sgd", 0.01, 20),
        ("adamw", 5e-5, 50),
    ]
    assert resolve(parse_settings({"lr": 0.5}), vit, 100).lr == 0.5


def test_schedules():
    step, cosine = parse_settings({"warmup": 0.1}), parse_settings({"schedule": "cosine"})
    factors = [schedule(step, at, at + 0.01) for at in (0, 0.09, 0.79, 0.8)]
    assert factors == pytest.approx([0.1, 1, 1, 0.1])
    assert [schedule(cosine, at, at) for at in (0, 0.5, 1)] == pytest.approx([1, 0.5, 0])
