"""Images, clips and sounds that tests make for themselves."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

RED, GREEN, BLUE, WHITE, BLACK = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255), (0, 0, 0)
MILLISECOND = Fraction(1, 1000)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def png(colour=GREEN, size=(32, 32)):
    return saved(Image.new("RGBA" if len(colour) == 4 else "RGB", size, colour))


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def numbered(number, size=(64, 32)):
    """A frame whose eight stripes spell its number, so that the number survives any codec."""
    stripes = np.array([[255 * (number >> bit & 1) for bit in range(8)]], np.uint8)
    return Image.fromarray(stripes).resize(size, Image.Resampling.NEAREST).convert("RGB")


def number_of(image):
    stripes = np.asarray(image.convert("L").resize((8, 1), Image.Resampling.BOX))[0]
    return sum(int(level > 127) << bit for bit, level in enumerate(stripes))


def clip(times, format="mp4", codec="libx264", gop=250, draw=numbered, setup=None, muxing=None):
    """`times` are in milliseconds."""
    file = io.BytesIO()
    with av.open(file, "w", format=format, options=muxing or {}) as container:
        stream = container.add_stream(codec, rate=10)
        stream.width, stream.height = draw(0).size
        if format != "avi":
            stream.codec_context.time_base = MILLISECOND
        stream.codec_context.gop_size = gop
        if codec == "libx264":
            stream.options = {"x264-params": "scenecut=0:bframes=3:b-adapt=0:open-gop=1"}
        if setup:
            setup(stream)
        for number, time in enumerate(times):
            frame = av.VideoFrame.from_image(draw(number))
            frame.pts, frame.time_base = time, MILLISECOND
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()


def trimmed(data, seconds):
    """As `ffmpeg -ss SECONDS -c copy` cuts a clip that has one keyframe: an edit list hides the start."""
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", format="mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                shift = int(seconds / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                target.mux(packet)
    return file.getvalue()


def tone(seconds=1.0, format="wav", codec="pcm_s16le", rate=44100, pitch=440):
    """In stereo, at half of full scale."""
    wave = (16384 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype(np.int16)
    frame = av.AudioFrame.from_ndarray(np.stack([wave, wave]), format="s16p", layout="stereo")
    frame.sample_rate, frame.pts = rate, 0
    file = io.BytesIO()
    with av.open(file, "w", format=format) as container:
        stream = container.add_stream(codec, rate=rate)
        container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
