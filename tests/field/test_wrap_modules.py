"""`wrap` gives a module's own answers, whatever the module takes, returns or holds, or refuses."""

import json
import threading
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch import nn

import anyshift
from anyshift import UserError
from anyshift.encoders.backbones.blueprints import OwnCode, make_blueprint
from anyshift.exporting.graph import metadata

CLASSES = ["a", "b", "c"]
INPUT = {"size": 16, "mean": 0, "std": 1}


def pictures(height=16, width=16):
    noise = np.random.default_rng(0).integers(0, 256, (6, height, width, 3))
    return (noise * np.random.default_rng(1).random((6, 1, 1, 3))).astype(np.uint8)


def batch(pixels):
    return torch.from_numpy(np.asarray(pixels)).permute(0, 3, 1, 2).contiguous() / 255


class Net(nn.Module):
    """`end(net, features)` makes its output. It flattens with `view`, as many tutorials do."""

    def __init__(self, end=lambda net, z: net.last(z), bands=3, shape=(16, 16), outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm = nn.Conv2d(bands, 4, 4, 4), nn.BatchNorm2d(4)
        self.hidden, self.last = nn.Linear(shape[0] * shape[1] // 4, 8), nn.Linear(8, outputs)
        self.end = end
        self.eval().requires_grad_(False).last.weight.mul_(30)

    def features(self, x):
        return self.hidden(self.norm(self.conv(x)).relu().view(x.size(0), -1))

    def forward(self, x):
        return self.end(self, self.features(x))

    def answers(self, x):
        return self.last(self.features(x)).softmax(1).detach().numpy()


def assert_answers(model, pixels, expected):
    assert model.predict_proba(list(pixels)) == pytest.approx(expected, abs=2e-5)


Pair = namedtuple("Pair", "embedding scores")
ENDINGS = {
    "softmax": lambda net, z: net.last(z).softmax(1),
    "log-softmax": lambda net, z: F.log_softmax(net.last(z), 1),
    "squeezed": lambda net, z: net.last(z.squeeze()).softmax(1),
    "dictionary": lambda net, z: {"features": z, "out": net.last(z), "name": "x"},
    "list": lambda net, z: [net.last(z)],
    "features first": lambda net, z: (z, net.last(z)),
    "both forms": lambda net, z: (net.last(z).softmax(1), net.last(z), net.last(z).argmax(1)),
    "nested": lambda net, z: {"heads": Pair(z, net.last(z).softmax(1))},
    "object": lambda net, z: SimpleNamespace(logits=net.last(z), auxiliary=z[:, :3]),
}


@pytest.mark.parametrize("end", ENDINGS.values(), ids=ENDINGS)
def test_the_scores_and_the_features_are_found_in_any_output(end, tmp_path):
    anyshift.wrap(Net(end), CLASSES, out=tmp_path, **INPUT)
    model = anyshift.load(tmp_path, backbone=Net(end))
    assert_answers(model, pictures(), Net().answers(batch(pictures())))
    assert model.embed(pictures()) == pytest.approx(Net().features(batch(pictures())), abs=1e-5)


def test_a_choice_between_two_heads_is_left_to_the_user():
    net = Net(lambda net, z: {"age": z[:, :3], "kind": net.last(z)})
    with pytest.raises(UserError, match=r"'age' has 3, 'kind' has 3.*`output`"):
        anyshift.wrap(net, CLASSES, **INPUT)
    model = anyshift.wrap(net, CLASSES, output="kind", **INPUT)
    assert_answers(model, pictures(), net.answers(batch(pictures())))


@pytest.mark.parametrize(
    ("outputs", "end"),
    [
        (1, lambda net, z: torch.sigmoid(net.last(z)).squeeze(1)),
        (1, lambda net, z: torch.sigmoid(net.last(z) / 2)),
        (2, lambda net, z: net.last(z).softmax(1)[:, 1]),
    ],
)
def test_a_single_probability_is_that_of_the_second_class(outputs, end):
    net = Net(end, outputs=outputs)
    own = net(batch(pictures())).reshape(-1, 1)
    assert_answers(anyshift.wrap(net, ["a", "b"], **INPUT), pictures(), np.hstack([1 - own, own]))


def test_a_saturated_softmax_with_a_temperature_is_not_taken_for_a_plain_one():
    net = Net(lambda net, z: (net.last(z) / 2).softmax(1))
    net.last.bias[0] += 60
    own = net(batch(pictures())).log().numpy()
    found = anyshift.wrap(net, CLASSES, **INPUT).predict_proba(pictures())
    assert np.log(found) == pytest.approx(own, abs=1e-3)


def closure():
    net = Net()
    net.forward = lambda x: net.last(net.features(x))
    return net


def with_extra_state():
    return type("Extra", (Net,), {"get_extra_state": lambda _: "text"})()


def hooked():
    net = Net()
    net.register_forward_hook(lambda layer, _, y: y.flip(1) if layer is net else y)
    return net


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Net(lambda net, z: net.last(z).sigmoid()), "independent probability"),
        (lambda: Net(lambda net, z: z[:, :3].sigmoid()), "independent probability"),
        (lambda: Net(lambda net, z: net.last(F.dropout(z))), "different scores for the same"),
        (lambda: Net(lambda net, z: net.last(z - z.mean(0))), "different scores for the same"),
        (lambda: Net(lambda net, z: net.last(z).argmax(1)), "returns a Tensor without"),
        (lambda: Net(lambda net, z: (z, z[:, :2])), "'0' has 8, '1' has 2"),
        (lambda: Net(lambda net, z: net.last(z) * np.nan), "not numbers"),
        (with_extra_state, "cannot be saved as plain"),
        (closure, "would not be saved"),
        (hooked, "probabilities differ"),
    ],
)
def test_a_module_whose_answers_cannot_be_kept_is_refused(make, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        anyshift.wrap(make(), CLASSES, out=tmp_path / "run", **INPUT)
    assert not (tmp_path / "run").exists()


def test_a_module_that_cannot_be_saved_is_refused():
    net = Net()
    net.register_buffer("graph", torch.eye(3).to_sparse())
    with pytest.raises(UserError, match="cannot be wrapped, as it fails"):
        anyshift.wrap(net, CLASSES, **INPUT)


@pytest.mark.parametrize("shape", [(8, 32), (28, 12), (60, 64)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_module_that_is_not_square_gets_its_own_shape(shape, interpolation):
    net, resampling = Net(shape=shape), Image.Resampling[interpolation.upper()]
    model = anyshift.wrap(net, CLASSES, size=shape, mean=0, std=1, interpolation=interpolation)
    for pixels in pictures(*shape), pictures(90, 70):
        resized = [Image.fromarray(x).resize(shape[::-1], resampling) for x in pixels]
        assert_answers(model, pixels, net.answers(batch(resized)))


def test_an_export_says_how_to_feed_a_module_that_is_not_square():
    model = anyshift.wrap(Net(shape=(8, 32)), CLASSES, size=(8, 32), mean=0, std=1)
    assert (
        "32 wide and 8 high with the antialiased bilinear filter. "
        "Resize all of it to 32x32 with Pillow's nearest filter. Feed"
    ) in metadata(model)["preprocessing"]


def test_a_timm_model_says_that_it_is_not_square(tmp_path):
    shape = {"input_size": (3, 16, 48), "mean": (0, 0, 0), "std": (1, 1, 1)}
    net = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=shape).eval()
    anyshift.wrap(net, CLASSES, out=tmp_path)
    own = net.forward_head(net.forward_features(batch(pictures(16, 48))), pre_logits=True)
    assert anyshift.load(tmp_path).embed(pictures(16, 48)) == pytest.approx(own.detach(), abs=1e-6)


def test_a_probe_on_other_code_with_the_same_weights_gets_its_own_features(
    stripes_folder, tmp_path
):
    found = [
        anyshift.train(
            stripes_folder, tmp_path / name, method="probe", backbone=net, size=16
        ).embed(stripes_folder)
        for name, net in [("a", Net(lambda _, z: z)), ("b", Net(lambda _, z: -z))]
    ]
    assert found[0] == pytest.approx(-found[1], abs=1e-6)


def test_a_grey_module_gets_pillows_grey():
    net = Net(bands=1)
    grey = np.stack([Image.fromarray(x).convert("L") for x in pictures()])[..., None]
    model = anyshift.wrap(net, CLASSES, **INPUT)
    assert_answers(model, grey[..., 0], net.answers(batch(grey)))
    assert model.predict_proba(pictures()) == pytest.approx(net.answers(batch(grey)), abs=0.01)
    with pytest.raises(UserError, match="takes grey images, so give the one `mean`"):
        anyshift.wrap(net, CLASSES, size=16, mean=(0.485, 0.456, 0.406), std=0.2)


def test_a_grey_module_that_would_fold_colours_into_its_batch_gets_grey_too():
    net = Net(bands=1)
    net.register_forward_pre_hook(lambda _, x: x[0].view(-1, 1, 16, 16))
    grey = pictures()[..., :1]
    assert_answers(anyshift.wrap(net, CLASSES, **INPUT), grey[..., 0], net.answers(batch(grey)))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_that_cannot_be_copied_is_wrapped_adapted_and_left_as_it_was(tmp_path):
    def make():
        net = Net(lambda net, z: (net.seen.append(z), net.last(z))[1]).requires_grad_(True)
        net.lock, net.seen = threading.Lock(), []
        nn.utils.weight_norm(net.conv)
        net(batch(pictures()))
        return net.train()

    net = make()
    model = anyshift.wrap(net, CLASSES, out=tmp_path, **INPUT)
    assert net.training and isinstance(net.last, nn.Linear) and net.last.weight.requires_grad
    expected = net.eval().answers(batch(pictures()))
    assert_answers(model, pictures(), expected)
    assert_answers(anyshift.load(tmp_path, backbone=make()), pictures(), expected)
    assert len(model.predict(pictures(), adapt="tent")) == 6


def test_a_module_in_half_precision_is_wrapped_in_float32():
    model = anyshift.wrap(Net().bfloat16(), CLASSES, **INPUT)
    assert_answers(model, pictures(), Net().bfloat16().float().answers(batch(pictures())))


def swapped():
    net = Net()
    net.register_forward_pre_hook(lambda _, x: x[0].flip(1))
    return net


def test_other_code_with_the_same_weights_gets_neither_the_answers_nor_the_folder(tmp_path, caplog):
    plain, other = (anyshift.wrap(net, CLASSES, **INPUT) for net in (Net(), swapped()))
    assert_answers(plain, pictures(), Net().answers(batch(pictures())))
    assert_answers(other, pictures(), Net().answers(batch(pictures()).flip(1)))
    assert "anyshift.load(RUN, backbone=Net(...))" in caplog.text
    plain.save(tmp_path)
    with pytest.raises(UserError, match="whose code is not saved"):
        anyshift.load(tmp_path)
    with pytest.raises(UserError, match="other answers with the same weights"):
        anyshift.load(tmp_path, backbone=swapped())
    with pytest.raises(UserError, match="Give the Net that was wrapped"):
        anyshift.load(tmp_path, backbone=Net(bands=1))


def test_a_model_that_was_trained_further_after_wrapping_still_opens(tmp_path):
    model = anyshift.wrap(Net(), CLASSES, **INPUT)
    next(model.classifier.parameters()).mul_(2)
    model.save(tmp_path)
    opened = anyshift.load(tmp_path, backbone=Net())
    assert_answers(opened, pictures(), model.predict_proba(pictures()))


def test_features_that_are_taken_before_a_softmax_are_exported(tmp_path):
    net = Net(ENDINGS["softmax"])
    anyshift.export(anyshift.wrap(net, CLASSES, **INPUT), tmp_path / "model.onnx")
    (rows,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"images": pictures()}
    )
    assert rows == pytest.approx(net.answers(batch(pictures())), abs=1e-4)


def new_head_and_stem():
    net = torchvision.models.shufflenet_v2_x0_5()
    net.conv1[0], net.maxpool = nn.Conv2d(1, 24, 3, 1, 1, bias=False), nn.Identity()
    net.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(1024, 9), nn.GELU("tanh"), nn.Linear(9, 3))
    return net


def own_scaling():
    options = {"aux_logits": False, "transform_input": True, "init_weights": False}
    return torchvision.models.googlenet(num_classes=3, **options)


def timm_in_a_sequence():
    encoder = timm.create_model("test_resnet", num_classes=0, global_pool="max", in_chans=1)
    return nn.Sequential(encoder, nn.Linear(encoder.num_features, 3), nn.Softmax(1))


@pytest.mark.parametrize(
    ("make", "bands", "name"),
    [
        (new_head_and_stem, 1, "shufflenet_v2_x0_5"),
        (own_scaling, 3, "googlenet"),
        (timm_in_a_sequence, 1, "test_resnet"),
    ],
)
def test_a_changed_library_model_opens_without_its_code(make, bands, name, tmp_path):
    torch.manual_seed(0)
    net, pixels = make(), pictures(32, 32)[..., :bands]
    with torch.no_grad():
        for layer in net.modules():  # so that the untrained network's answers depend on the image
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
        net.train()(batch(pixels))
        own = net.eval()(batch(pixels))
    anyshift.wrap(net, CLASSES, size=32, mean=0, std=1, out=tmp_path)
    model = anyshift.load(tmp_path)
    assert model.info["wrapped"]["name"] == name
    expected = own if isinstance(net, nn.Sequential) else own.softmax(1)
    assert model.predict_proba(list(pixels.repeat(3 // bands, -1))) == pytest.approx(
        expected, abs=1e-3
    )


def test_the_blocks_of_a_library_model_are_not_taken_for_whole_models():
    with pytest.raises(OwnCode):
        make_blueprint(torchvision.models.regnet_x_400mf().trunk_output[0])


def test_a_saved_blueprint_cannot_have_a_file_opened(tmp_path, monkeypatch):
    net = timm.create_model("test_resnet", num_classes=3)
    anyshift.wrap(net, CLASSES, out=tmp_path, **INPUT)
    card = json.loads((tmp_path / "model.json").read_text())
    blueprint = card["backbone"]["config"]["blueprint"]
    blueprint["options"] |= {"checkpoint_path": str(tmp_path / "model.json")}
    (tmp_path / "model.json").write_text(json.dumps(card))
    monkeypatch.delattr(torch, "load")
    assert anyshift.load(tmp_path).classes == tuple(CLASSES)
    blueprint["layers"] = {"fc": {"layer": "init", "arguments": {}}}
    (tmp_path / "model.json").write_text(json.dumps(card))
    with pytest.raises(UserError, match="no layer 'init'"):
        anyshift.load(tmp_path)
