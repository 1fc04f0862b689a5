"""Images, audio and video, from what callers have to the plain arrays that stages take."""

from .audio import Audio, load_audio
from .image import load_image
from .video import Video, load_video

__all__ = ["Audio", "Video", "load_audio", "load_image", "load_video"]
