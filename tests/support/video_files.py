"""Video files that PyAV encodes, and the frames that a plain decode of them gives."""

import io
from fractions import Fraction

import av
import numpy as np

ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "av1": "libsvtav1"}
_QUICK = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast"},
    "libvpx-vp9": {"cpu-used": "8", "crf": "30", "b": "0"},
    "libsvtav1": {"preset": "11", "svtav1-params": "lp=1"},
}


def encoded_video(frames, codec="h264", container="mp4", *, gop=8, pix_fmt="yuv420p", stamps=None, rate=25, **settings):
    """A file's bytes. `frames` are RGB arrays or PyAV's own, and `stamps` are in frames of `rate`.

    `settings` may have the encoder's `options`, its `params` for x264 or x265, the `muxer`'s options, `tags` for the
    codec context, a `turn` for `set_display_rotation`, and the seconds of `sound`.
    """
    encoder, file = ENCODERS.get(codec, codec), io.BytesIO()
    options = {**_QUICK.get(encoder, {}), **settings.get("options", {})}
    if encoder == "libx265":
        options["x265-params"] = "log-level=none:pools=none:frame-threads=1:" + settings.get("params", "scenecut=0")
    elif encoder == "libx264":
        options["x264-params"] = settings.get("params", "scenecut=0:b-adapt=0")
    frames = [_as_frame(frame) for frame in frames]
    with av.open(file, "w", format=container, container_options=settings.get("muxer")) as out:
        stream = out.add_stream(encoder, rate=rate, options=options)
        stream.height, stream.width, stream.pix_fmt = frames[0].height, frames[0].width, pix_fmt
        stream.codec_context.gop_size, stream.codec_context.thread_count = gop, 1
        for name, value in settings.get("tags", {}).items():
            setattr(stream.codec_context, name, value)
        if "turn" in settings:
            stream.set_display_rotation(*settings["turn"])
        sound = out.add_stream("aac", rate=8000, layout="mono") if "sound" in settings else None
        for stamp, frame in zip(stamps or range(len(frames)), frames, strict=True):
            frame.pts, frame.time_base = stamp, 1 / Fraction(rate)
            out.mux(stream.encode(frame))
        out.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * settings["sound"]), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            out.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


def _as_frame(frame):
    return (
        frame if isinstance(frame, av.VideoFrame) else av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
    )


def remuxed(data, container, change=lambda number, packet: None, first=0):
    """The same packets in a new file, from number `first` on, after `change(number, packet)`."""
    with av.open(io.BytesIO(data)) as given, av.open(file := io.BytesIO(), "w", format=container) as out:
        stream = out.add_stream_from_template(given.streams.video[0])
        for number, packet in enumerate([packet for packet in given.demux(video=0) if packet.size][first:]):
            change(number, packet)
            packet.stream = stream
            out.mux(packet)
    return file.getvalue()


def plain_frames(source):
    """The frames of PyAV's sequential decode, which are not turned upright, and their times from the first."""
    with av.open(io.BytesIO(source) if isinstance(source, bytes) else str(source)) as file:
        decoded = [(frame.to_ndarray(format="rgb24", threads=1), frame.time) for frame in file.decode(video=0)]
    times = np.array([time for _, time in decoded], float)
    return np.stack([pixels for pixels, _ in decoded]), times - times[0]
