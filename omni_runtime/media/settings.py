"""How media are read, and the limits on them: the deploy key `media_io_kwargs`."""

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from ..errors import InputError

DEFAULT_NUM_FRAMES = 16


class _Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Pictures(_Keys):
    reduce_above_pixels: NonNegativeInt = 8_000_000

    def reduction(self, width: int, height: int) -> int:
        """The power of two by which a file's sides are divided. A limit of 0 turns it off."""
        factor = 1
        while 0 < self.reduce_above_pixels < width * height / factor**2:
            factor *= 2
        return factor


class ImageReading(_Pictures):
    max_bytes: PositiveInt = 500_000_000
    max_pixels: PositiveInt = 210_000_000


class AudioReading(_Keys):
    max_bytes: PositiveInt = 2_000_000_000
    max_seconds: float = Field(default=2 * 3600, gt=0)
    reduce_above_samples: NonNegativeInt = 8_000_000
    reduced_rate: int = Field(default=16_000, ge=1_000)


class VideoReading(_Pictures):
    num_frames: PositiveInt = DEFAULT_NUM_FRAMES
    fps: float | None = Field(default=None, gt=0)
    max_bytes: PositiveInt = 20_000_000_000
    max_seconds: float = Field(default=6 * 3600, gt=0)
    max_pixels: PositiveInt = 40_000_000
    max_frames: PositiveInt = 1024


class PdfReading(_Keys):
    dpi: int = Field(default=130, ge=30, le=600)
    max_bytes: PositiveInt = 200_000_000
    max_seconds: float = Field(default=10, gt=0, le=3600)
    """To open the file, and to draw each page."""


KindReading = ImageReading | AudioReading | VideoReading


class MediaReading(_Keys):
    image: ImageReading = ImageReading()
    audio: AudioReading = AudioReading()
    video: VideoReading = VideoReading()
    pdf: PdfReading = PdfReading()
    max_decoded_bytes: PositiveInt = 550_000_000
    max_total_decoded_bytes: PositiveInt = 550_000_000


class ItemLimits(_Keys):
    """The deploy key `limit_mm_per_prompt`."""

    image: NonNegativeInt = 256
    audio: NonNegativeInt = 128
    video: NonNegativeInt = 16


def check_limit(settings: KindReading | PdfReading, unit: str, amount: float) -> None:
    limit = getattr(settings, f"max_{unit}")
    if amount > limit:
        kind = type(settings).__name__.removesuffix("Reading").lower()
        raise InputError(
            f"it has {round(amount, 2):,.12g} {unit} or more, and the limit is {limit:,.12g} "
            f"(media_io_kwargs.{kind}.max_{unit})"
        )
