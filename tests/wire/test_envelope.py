import numpy as np
import pytest
import torch

from omni_runtime import SamplingParams
from omni_runtime.stage import Chunk, Logprob, Prompt
from omni_runtime.wire.envelope import decode, encode
from omni_runtime.wire.messages import (
    Abort,
    Ack,
    Check,
    Crash,
    Failure,
    Hop,
    Keep,
    Lost,
    Numbered,
    Open,
    Route,
)


def test_every_message_survives():
    sampling = SamplingParams(seed=2**63, stop=["é"], logit_bias={3: -1.5})
    chunk = Chunk("r", "ü", [1], logprobs=[{1: Logprob(-0.5, 1, "a")}], finish_reason="stop")
    route = Route("r", 2, [Hop(7, 0, 1, None, True, False, 64, sampling, [5, 6], 480)])
    messages = [
        Open(7, route, "voice", Prompt(token_ids=[4])),
        Numbered(7, 3, chunk, {0: [1]}, {0: {"gen_ms": 1.5}}, 1e9),
        *(Ack(7, 8, 32), Check(7, route, 4), Abort(7), Keep([7], 9), Lost(7)),
        *(Failure(7, "why", True), Crash([7, 9], "why", False)),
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
    (message,) = decode(*encode([Numbered(0, 0, Chunk("r", tensors={"x": value}))], threshold))
    result = message.chunk.tensors["x"]
    assert (type(result), result.dtype, result.shape) == (type(value), value.dtype, value.shape)
    assert (result == value).all()


def test_a_large_tensor_is_set_aside_and_never_copied():
    tensors = {"large": torch.ones(256), "small": np.ones(1023, np.uint8)}
    data, large = encode([Numbered(0, 0, Chunk("r", tensors=tensors))], 1024)
    assert [array.nbytes for array in large] == [1024]
    assert decode(data, large)[0].chunk.tensors["large"].data_ptr() == tensors["large"].data_ptr()


@pytest.mark.parametrize("value", [object(), np.array([object()])])
def test_nothing_is_pickled(value):
    with pytest.raises(TypeError, match="cannot be sent"):
        encode([Numbered(0, 0, Chunk("r", tensors={"x": value}))], 1)
