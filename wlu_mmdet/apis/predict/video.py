"""Read the frames of videos, animations and TIFF stacks, and write videos."""

import contextlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import av
import cv2
import numpy as np
from PIL import Image

_TIME_BASE = Fraction(1, 60_000)  # MPEG-4 allows 16 bits for the denominator
_PAGES_A_SECOND = 5  # in the picture of a stack, whose pages have no time
_END_TOLERANCE = 0.5  # seconds; some containers only estimate their length


class Frame(NamedTuple):
    """One frame of a file."""

    pixels: np.ndarray  # (H, W, 3) BGR, or a TIFF page with its own depth and channels
    time: float | None  # in seconds; None for a page of a stack


def read_frames(path: Path) -> Iterator[Frame]:
    """Yield every frame that can be decoded. Then raise ``ValueError`` if the file is damaged."""
    if path.suffix.lower() in (".tif", ".tiff"):
        yield from _read_pages(path)
        return
    try:
        with av.open(str(path.resolve()), metadata_errors="replace") as container:
            if not container.streams.video:
                raise ValueError(f"{path} is not a video: it has no pictures.")
            yield from _decode(container, path)
    except av.FFmpegError as error:
        raise ValueError(f"{path} is not a video, or is damaged: {error.strerror}.") from None


def _read_pages(path: Path) -> Iterator[Frame]:
    with Image.open(path) as stack:
        count = getattr(stack, "n_frames", 1)
    for page in range(count):
        readable, pages = cv2.imreadmulti(str(path), page, 1, flags=cv2.IMREAD_UNCHANGED)
        if not readable:
            raise ValueError(f"{path} is damaged: page {page} of {count} cannot be read.")
        yield Frame(pages[0], None)


def _decode(container: Any, path: Path) -> Iterator[Frame]:
    video, damaged, count, end = container.streams.best("video"), [], 0, 0.0
    for packet in container.demux():  # of all streams, because the sound may end last
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream.index != video.index:
            continue
        try:
            frames = packet.decode()
        except av.FFmpegError:
            damaged.append(count)
            continue
        if packet.is_corrupt or any(frame.is_corrupt for frame in frames):
            damaged.append(count)
        for frame in frames:
            pixels = np.rot90(frame.to_ndarray(format="bgr24"), round(frame.rotation / 90))
            time = count / (video.guessed_rate or 25) if frame.time is None else frame.time
            yield Frame(np.ascontiguousarray(pixels), float(time))
            count += 1
    if not count:
        raise ValueError(f"{path} is not a video, or is damaged.")
    if damaged:
        cause = f"{len(damaged)} packet(s) cannot be decoded, the first near frame {damaged[0]}"
        raise ValueError(f"{path} is damaged: {cause}. {count} frames were read.")
    length = (container.duration or 0) / av.time_base
    if 0 < end < length - max(_END_TOLERANCE, length / count):
        raise ValueError(f"{path} is damaged: it ends at {end:.1f} of {length:.1f} seconds.")


@contextlib.contextmanager
def writing_video(path: Path) -> Iterator[Callable[[Image.Image, float | None], None]]:
    """Yield a function that adds a picture to an MPEG-4 file, at a time in seconds or None."""
    with av.open(str(path.resolve()), "w") as container:
        stream: Any = container.add_stream("mpeg4", options=dict(qmin="2", qmax="4"))
        stream.codec_context.time_base = stream.time_base = _TIME_BASE
        ticks: list[int] = []

        def encode(frame: Any) -> None:
            for packet in stream.encode(frame):
                # A frame lasts until the next begins, so only the last one's duration counts.
                packet.duration = ticks[-1] - ticks[-2] if len(ticks) > 1 else 1
                container.mux(packet)

        def write(picture: Image.Image, time: float | None) -> None:
            if not ticks:
                stream.width, stream.height = picture.size
            tick = round((len(ticks) / _PAGES_A_SECOND if time is None else time) / _TIME_BASE)
            ticks.append(max(tick, ticks[-1] + 1 if ticks else 0))
            frame = av.VideoFrame.from_ndarray(np.asarray(picture), format="rgb24")
            frame.pts, frame.time_base = ticks[-1], _TIME_BASE
            encode(frame)

        yield write
        encode(None)  # what the encoder still holds
