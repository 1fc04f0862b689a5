import io

import av
import numpy as np
import pytest
import soundfile

from omni_runtime.server.realtime import g711
from omni_runtime.server.realtime.sound import Decoder, Encoder

EVERY_SAMPLE = np.arange(-(2**15) + 1, 2**15).astype(np.int16)
LAWS = [(g711.MU_LAW, "ULAW", "pcm_mulaw"), (g711.A_LAW, "ALAW", "pcm_alaw")]


@pytest.mark.parametrize(("law", "subtype", "codec"), LAWS, ids=["mu", "a"])
def test_g711_decodes_as_ffmpeg_and_encodes_as_libsndfile(law, subtype, codec):
    decoder = av.CodecContext.create(codec, "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    (frame,) = decoder.decode(av.Packet(bytes(range(256))))
    np.testing.assert_array_equal(law.decode(bytes(range(256))), frame.to_ndarray()[0])

    soundfile.write(file := io.BytesIO(), EVERY_SAMPLE, 8000, subtype, format="RAW")
    assert law.encode(EVERY_SAMPLE) == file.getvalue()
    assert law.decode(law.encode(np.array([-(2**15)], np.int16))) == law.samples.min()


def tone(hertz, seconds=1, rate=24000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(seconds * rate) / rate).astype(np.float32)


def by_telephone(samples):
    return Decoder("audio/pcmu").decode(b"".join(Encoder("audio/pcmu").encode(samples))).samples


@pytest.mark.parametrize("hertz", [300, 1010, 3300])
def test_a_telephone_gets_the_tones_of_its_band(hertz):
    expected = tone(hertz, rate=8000)[100:-24]  # 3 ms later.
    noise = by_telephone(tone(hertz))[124:] - expected
    assert noise.std() < expected.std() * 10 ** (-35 / 20)


@pytest.mark.parametrize("hertz", [4200, 6000, 11000])
def test_higher_tones_do_not_fold_into_it(hertz):
    assert np.abs(by_telephone(tone(hertz))[100:]).max() < 0.5 * 10 ** (-60 / 20)


@pytest.mark.parametrize(("name", "bytes_a_sample"), [("audio/pcm", 2), ("audio/pcma", 1 / 3)])
def test_no_sound_is_held_back_however_it_is_cut(name, bytes_a_sample):
    sound, encoder, sent, count = tone(440), Encoder(name), b"", 0
    for piece in np.split(sound, [0, 1, 2, 3, 7, 500, 501, 13000]):
        pieces, count = encoder.encode(piece), count + len(piece)
        sent += b"".join(pieces)
        assert len(sent) >= count * bytes_a_sample
        assert all(0 < len(each) <= 4800 * bytes_a_sample for each in pieces)
    assert sent == b"".join(Encoder(name).encode(sound))


def test_a_sample_may_be_cut_between_two_pieces():
    data, decoder = EVERY_SAMPLE[::1000].tobytes(), Decoder("audio/pcm")
    pieces = [decoder.decode(data[at : at + 3]).samples for at in range(0, len(data), 3)]
    np.testing.assert_array_equal(np.concatenate(pieces) * 2**15, EVERY_SAMPLE[::1000])
