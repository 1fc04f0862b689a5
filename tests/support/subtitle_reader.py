"""Subtitles as FFmpeg reads them."""

import io

import av


def cues(content):
    """Each one's start, end and the text that is shown. The format is told by the content."""
    content = content.encode() if isinstance(content, str) else content
    found = []
    with av.open(io.BytesIO(content)) as file:
        for packet in file.demux(subtitles=0):
            for shown in packet.decode() if packet.size else ():
                ticks = packet.pts, packet.pts + packet.duration
                start, end = (float(each * packet.time_base) for each in ticks)
                found.append((start, end, shown.dialogue.decode().replace("\u2060", "")))
    return found
