import numpy as np
import pytest
import torch

from omni_runtime import SamplingParams
from omni_runtime.hosts.envelope import decode, encode
from omni_runtime.hosts.messages import Abort, Failure, Hop, Numbered, Open
from omni_runtime.stage import Chunk, Logprob, Prompt


def test_every_message_survives():
    sampling = SamplingParams(seed=2**63, stop=["é"], logit_bias={3: -1.5})
    chunk = Chunk("r", "ü", [1], logprobs=[{1: Logprob(-0.5, 1, "a")}], finish_reason="stop")
    messages = [
        Open("r", [Hop(0, 1, None, True, sampling)], "voice", Prompt(token_ids=[4])),
        Numbered(3, chunk, 0, {0: {"gen_ms": 1.5}}),
        Abort("r"),
        Failure("r", "why", True),
    ]
    assert decode(*encode(messages, 65536)) == messages


@pytest.mark.parametrize("threshold", [0, 1 << 30])
@pytest.mark.parametrize(
    "value",
    [
        np.arange(24, dtype=np.float32).reshape(2, 3, 4).transpose(2, 0, 1),
        np.zeros((3, 0), np.int16),
        np.array(True),
        torch.arange(12).reshape(3, 4).to(torch.bfloat16).T,
        torch.arange(12)[5::9],
        torch.tensor(2.5, requires_grad=True),
        torch.zeros(0, 4),
    ],
)
def test_tensors_keep_type_shape_and_values(value, threshold):
    (message,) = decode(*encode([Numbered(0, Chunk("r", tensors={"x": value}), 0)], threshold))
    result = message.chunk.tensors["x"]
    assert (type(result), result.dtype, result.shape) == (type(value), value.dtype, value.shape)
    assert (result == value).all()


def test_a_large_tensor_is_set_aside_and_never_copied():
    tensors = {"large": torch.ones(256), "small": np.ones(1023, np.uint8)}
    data, large = encode([Numbered(0, Chunk("r", tensors=tensors), 0)], 1024)
    assert [array.nbytes for array in large] == [1024]
    assert decode(data, large)[0].chunk.tensors["large"].data_ptr() == tensors["large"].data_ptr()


@pytest.mark.parametrize("value", [object(), np.array([object()])])
def test_nothing_is_pickled(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([Numbered(0, Chunk("r", tensors={"x": value}), 0)], 1)
