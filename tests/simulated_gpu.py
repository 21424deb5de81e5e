"""A simulated GPU, on which tensors compute on the CPU but are held to CUDA's or MPS's rules.

A tensor is on the device if its storage is marked, so its views are too. This finds tensors on the
wrong device, and the known gaps of MPS. It says nothing about a real device's kernels or speed.
"""

import threading
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from anyshift.encoders import devices

CPU = torch.device("cpu")
# These read no values, or take tensors from several devices.
UNCHECKED = {"__set__", "_has_compatible_shallow_copy_type", "untyped_storage", "backward"}


class DeviceFault(AssertionError):
    """A real device would have raised an error."""


def tensors_in(value):
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def is_marked(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "simulated")


def is_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith(("cuda", "mps"))


class SimulatedGpu:
    def __init__(self, kind):
        self.device, self.calls, self.faults = torch.device(kind, 0), 0, []

    def refuse(self, fault):
        self.faults.append(fault)  # in case the error is caught, or ends only a thread
        raise DeviceFault(fault)

    def mark(self, result):
        for tensor in tensors_in(result):
            if self.device.type == "mps" and tensor.dtype == torch.float64:
                self.refuse("MPS has no float64")
            if tensor.layout == torch.strided:
                tensor.untyped_storage().simulated = True
        return result

    def call(self, func, args, kwargs):
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in UNCHECKED or func is torch.device:
            return func(*args, **kwargs)
        if name == "_parse_to":  # `Module.to` asks it where to go
            device, *rest = func(*args, **kwargs)
            return self.device if any(map(is_marked, tensors_in(args))) else device, *rest
        if name in ("to", "cpu", "type_as", "pin_memory"):
            return self.move(func, args, kwargs)
        if func is torch.autograd.grad:
            gradients = func(*args, **kwargs)
            pairs = zip(tensors_in(args[1]), gradients, strict=True)
            self.mark([gradient for tensor, gradient in pairs if is_marked(tensor)])
            return gradients

        inputs = [args[0]] if name == "__deepcopy__" else [*tensors_in(args), *tensors_in(kwargs)]
        asked, stays = kwargs.get("device"), any(map(is_marked, inputs))
        if not (stays or is_gpu(asked)):
            return func(*args, **kwargs)
        self.calls += 1
        if name in ("__getitem__", "__setitem__", "copy_"):
            self.check_indexing(name, *args)
            stays = is_marked(args[0])
        elif asked is None and not name.endswith(("_like", "_as")):
            if any(x.ndim and not is_marked(x) for x in inputs):
                self.refuse(f"{name} mixes tensors on the CPU and on the device")
            if name.endswith("_") and name[0] != "_" and not is_marked(inputs[0]):
                self.refuse(f"{name} writes from the device into a number on the CPU")
        stays = stays if asked is None else is_gpu(asked)
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            self.refuse("NumPy cannot read a tensor on the device")
        if stays and kwargs.get("generator") is not None:
            self.refuse(f"{name} draws on the device from a generator on the CPU")

        result = func(*args, **kwargs | ({"device": CPU} if is_gpu(asked) else {}))
        if self.device.type == "mps":
            self.check_mps_kernel(func, args, kwargs, result)
        if asked is not None and isinstance(result, Tensor):
            return self.placed(result, stays, inputs)
        if stays:
            self.mark([x for x in tensors_in(result) if not any(x is given for given in inputs)])
        return result

    def attribute(self, func, tensor):
        name, kind = getattr(func.__self__, "__name__", ""), self.device.type
        if not is_marked(tensor):
            return func(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{kind}"
        return self.device if name == "device" else self.mark(func(tensor))

    def move(self, func, args, kwargs):
        source, there = args[0], func.__name__ != "cpu" and is_marked(args[0])
        if func.__name__ == "pin_memory":
            return source
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, Tensor | str | torch.device):
                there = is_marked(value) if isinstance(value, Tensor) else is_gpu(value)
        args = [CPU if is_gpu(value) else value for value in args]
        kwargs = {key: CPU if is_gpu(value) else value for key, value in kwargs.items()}
        return self.placed(func(*args, **kwargs), there, [source])

    def placed(self, result, there, sources):
        """Copy a result that changes its device, unless it is a copy already."""
        storage = result.untyped_storage()
        if there != is_marked(result) and any(storage is x.untyped_storage() for x in sources):
            result = result.clone()
        return self.mark(result) if there else result

    def check_indexing(self, name, tensor, index, *rest):
        if name == "copy_":
            return
        indices = list(tensors_in(index))
        if not is_marked(tensor) and any(x.ndim and is_marked(x) for x in indices):
            self.refuse("a tensor on the CPU is indexed by one on the device")
        values = [x for x in tensors_in(rest) if x.ndim]
        if indices and any(is_marked(x) != is_marked(tensor) for x in values):
            self.refuse("values are put at indices from another device")

    def check_mps_kernel(self, func, args, kwargs, result):
        area = func is F.interpolate and kwargs.get("mode") == "area"
        if area or func in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
            sides = zip(args[0].shape[-2:], result.shape[-2:], strict=True)
            if any(max(pair) % min(pair) for pair in sides):
                self.refuse("MPS pools only by whole factors")
        if func is F.grid_sample and {"bicubic", "border"} & set(map(str, kwargs.values())):
            self.refuse("MPS samples neither bicubically nor with a border")
        if func is F.max_pool2d and result.requires_grad:
            result.register_hook(self.refuse_second_derivative)

    def refuse_second_derivative(self, _):
        if torch.is_grad_enabled():  # in a backward pass, only with `create_graph`
            self.refuse("MPS cannot differentiate twice a max_pool2d that returns no indices")


class Intercepting(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.gpu.call(func, args, kwargs or {})


@contextmanager
def simulated_gpu(kind):
    """Give this thread and the threads that it starts one `cuda` or `mps` device."""
    gpu, start = SimulatedGpu(kind), threading.Thread.start

    def start_intercepted(thread):
        run = thread.run

        def intercepted():
            with Intercepting(gpu):
                run()

        thread.run = intercepted
        start(thread)

    def mps_is_available():
        return kind == "mps"

    mps_is_available.__wrapped__ = mps_is_available  # torch's compiler expects a cached function
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_intercepted)
        patch.setattr(devices, "_cuda_obstacle", lambda _: None)
        patch.setattr(torch.backends.mps, "is_available", mps_is_available)
        patch.setattr(torch.cuda, "device_count", lambda: int(kind == "cuda"))
        patch.setattr(torch.cuda, "device", lambda _: nullcontext())
        patch.setattr(torch.cuda, "get_device_name", lambda _: "simulated")
        patch.setattr(getattr(torch, kind), "get_rng_state", lambda *_: torch.get_rng_state())
        patch.setattr(getattr(torch, kind), "set_rng_state", lambda *_: None)
        with Intercepting(gpu):
            yield gpu
    assert not gpu.faults
