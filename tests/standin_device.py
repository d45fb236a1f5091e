"""An gpu that computes on the CPU, but refuses to mix devices as CUDA does.

Call ``install`` first thing in a process of its own. It needs torch 2.10 or newer.
"""

import mmengine.device.utils
import torch
from mmcv.ops.nms import ext_module
from mmengine.structures import instance_data
from mmengine.utils import apply_to
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME, aten = "standin", torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "arange", "scalar_tensor", "eye"),
    *("linspace", "rand", "randn", "randint", "randperm"),
)
_library = torch.library.Library("aten", "IMPL")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    has_float64 = True

    @staticmethod
    def __new__(cls, host):
        if host.dtype == torch.float64 and not cls.has_float64:
            raise TypeError("This device has no float64.")
        layout = (host.shape, host.stride(), host.storage_offset())
        self = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=f"{NAME}:0")
        self.host = host
        return self

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.host.tolist()

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        composite = torch._C.DispatchKey.CompositeImplicitAutograd
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(composite):
            return func.decompose(*args, **kwargs)
        _require_one_device(func, args, kwargs)
        target = kwargs.get("device")
        if target is not None:
            kwargs["device"] = torch.device("cpu")
        result = func(*tree_map(_host, args), **tree_map(_host, kwargs))
        if (alias := func._schema.arguments[0].alias_info) and alias.is_write:
            return args[0] if func._schema.returns else None
        if target is not None and target.type != NAME:
            return result
        # A view of a normal tensor must be normal, also in inference mode.
        inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference):
            return tree_map(lambda x: OnDevice(x) if torch.is_tensor(x) else x, result)


def _host(value):
    return value.host if isinstance(value, OnDevice) else value


def _require_one_device(func, args, kwargs):
    if func.overloadpacket in INDEXING:  # host indices may index a device tensor
        args = (args[0], *args[2:])
    tensors = filter(torch.is_tensor, tree_leaves((args, kwargs)))
    strays = [x for x in tensors if not isinstance(x, OnDevice) and x.dim()]
    if strays and func.overloadpacket is not aten.copy_:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")


class _IsMask(type):
    def __instancecheck__(cls, value):
        return isinstance(value, OnDevice) and value.dtype == torch.bool


def install(like_apple):
    """With ``like_apple``, the device has no float64, and mmcv and MMEngine do not know it."""

    class Backend(backend_registration._DummyBackendModule):
        def synchronize(self, device=None):
            pass

    backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device=) is a copy
    torch.autograd.set_multithreading_enabled(False)
    packets = [getattr(aten, name) for name in FACTORIES]
    for op in (getattr(packet, each) for packet in packets for each in packet.overloads()):
        if any(argument.name == "device" for argument in op._schema.arguments):

            def make(*args, op=op, **kwargs):
                return OnDevice(op(*args, **{**kwargs, "device": torch.device("cpu")}))

            _library.impl(op, make, "PrivateUse1")

    host_nms, host_load = ext_module.nms, torch.load

    def nms(boxes, scores, **options):
        assert type(boxes) is type(scores)
        if not isinstance(boxes, OnDevice):
            return host_nms(boxes, scores, **options)
        if like_apple:
            raise RuntimeError(f"nms_impl: implementation for device {NAME}:0 not found.")
        return OnDevice(host_nms(boxes.host, scores.host, **options))

    def load(file, map_location=None, *args, **kwargs):  # this device has no storages
        if not str(map_location).startswith(NAME):
            return host_load(file, map_location, *args, **kwargs)
        loaded = host_load(file, "cpu", *args, **kwargs)
        return apply_to(loaded, torch.is_tensor, lambda tensor: tensor.to(NAME))

    ext_module.nms, torch.load, OnDevice.has_float64 = nms, load, not like_apple
    mmengine.device.utils.DEVICE = NAME
    if not like_apple:  # InstanceData knows index tensors by the CPU's and CUDA's type names
        instance_data.IndexType |= OnDevice
        instance_data.BoolTypeTensor |= _IsMask("Mask", (), {})
