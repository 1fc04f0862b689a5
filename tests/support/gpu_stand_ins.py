"""What lets the GPU's code be tested without one."""

import functools
import inspect
import itertools
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_runtime.engine.gpu import fast_paths

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NO_GPU)]
VARLEN = "torch.nn.attention.varlen.varlen_attn"


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it replays the same kernels on the same memory, and runs no Python."""

    def __init__(self, step):
        super().__init__()
        self._calls = []
        with self:
            step()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        assert tensors_in(result), f"{operator} reads a value, which a graph cannot"
        inputs = [tensor for tensor in tensors_in(args, kwargs) if not tensor.is_mkldnn]
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        outputs = tensors_in(result)
        if operator._schema.is_mutable:
            self._calls.append((operator, args, kwargs or {}, []))
        elif outputs[0].untyped_storage().data_ptr() not in given:  # A view follows its base.
            self._calls.append((operator, args, kwargs or {}, outputs))
        return result

    def replay(self):
        for operator, args, kwargs, outputs in self._calls:
            for output, new in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=False):
                output.copy_(new)


def capture_with(monkeypatch, capture):
    monkeypatch.setattr(fast_paths, "capturing", contextmanager(lambda _: (yield capture)))


def turn_on_fast_paths(monkeypatch):
    monkeypatch.setattr(fast_paths, "apply_to", lambda _: True)


def real_varlen():
    """Skips the test if this torch cannot read pages."""
    varlen_attn = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
    if "block_table" not in inspect.signature(varlen_attn).parameters:
        pytest.skip(f"varlen_attn of torch {torch.__version__} takes no page table")
    return varlen_attn


def plain_varlen(aligned_to_end=True):
    """`varlen_attn` as its documentation describes it, with the kernel's demands on its inputs."""

    @functools.wraps(real_varlen())
    def attend(query, key, value, cu_q, cu_k, max_q, max_k, **options):
        inspect.signature(attend).bind(query, key, value, cu_q, cu_k, max_q, max_k, **options)
        table, lengths = options["block_table"], options["seqused_k"]
        assert all(
            t.dtype == torch.int32 and t.is_contiguous() for t in (cu_q, cu_k, table, lengths)
        )
        assert all(t.dtype.itemsize == 2 and t.stride(-1) == 1 for t in (query, key, value))
        assert key.shape[1] % 256 == 0
        assert options["num_splits"] == 1
        assert cu_q.diff().max() <= max_q and lengths.max() <= max_k
        assert torch.equal(cu_k.diff(), lengths)
        repeats, results = query.shape[1] // key.shape[2] if options["enable_gqa"] else 1, []
        for (start, end), pages, length in zip(
            itertools.pairwise(cu_q.tolist()), table, lengths.tolist(), strict=True
        ):
            keys, values = (
                pool[pages].flatten(0, 1)[:length].repeat_interleave(repeats, 1).float()
                for pool in (key, value)
            )
            scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), keys)
            if options["window_size"] == (-1, 0):
                seen = torch.ones(end - start, length).tril(aligned_to_end * (length - end + start))
                scores += seen.log()
            weights = (scores / query.shape[2] ** 0.5).softmax(2)
            results.append(torch.einsum("hqk,khd->qhd", weights, values))
        return torch.cat(results).to(query.dtype)

    return attend


class MetaCard(TorchFunctionMode):
    """The meta device as a GPU. It counts waits, and refuses what would wait unasked or misplace.

    Meta tensors have no values, so torch itself refuses `item`, `tolist`, `cpu` and `unique`.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.waits, self._pinned = 0, None
        stream, generator = SimpleNamespace(synchronize=self._wait), torch.Generator
        stream.record_event = lambda: stream
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
        monkeypatch.setattr(torch, "Generator", lambda _="cpu": generator())
        monkeypatch.setattr(fast_paths, "require_close", lambda *_: None)
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: self._pin(tensor))

    def _wait(self):
        self.waits += 1

    def _pin(self, tensor):
        self._pinned = tensor
        return tensor

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        given = [tensor for tensor in tensors_in(args, kwargs) if tensor.is_meta or tensor.ndim]
        if name == "to" and args[0].is_meta and args[1:] == ("cpu",):
            assert kwargs.get("non_blocking"), "a copy to the host waits"
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        assert len({tensor.device for tensor in given}) <= 1, f"{name} mixes devices"
        if name in ("__getitem__", "__setitem__") and args[0].is_meta:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            assert not any(isinstance(part, list) for part in index), "a list as index waits"
            assert all(part.dtype != torch.bool for part in tensors_in(index)), "a mask waits"
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and result.is_meta:
            assert name not in ("tensor", "as_tensor", "new_tensor"), f"{name} waits"
            if name == "to" and args[0].is_cpu:
                assert args[0] is self._pinned and kwargs.get("non_blocking"), "an upload waits"
        return result
