"""Video files, through PyAV. Frames are streamed, and other streams are copied without re-encoding."""

import stat
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from ..photos.color import check_standard_dynamic_range
from ..photos.formats import VIDEO_FORMATS
from ..photos.photo import Metadata, PhotoError, check_image_size
from ..photos.vips import describe_codec_error
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline
from ..utils.filesystem import InputGuard, PathLike, atomic_file, to_path
from ..utils.imports import MissingExtraError, import_extra
from .frame_enhancer import FrameEnhancer
from .options import EnhancementOptions

MAX_FRAME_PIXELS = 36_000_000
"""Enough for 8K."""
ENCODER_OPTIONS = {"crf": "17", "preset": "veryfast"}
COLOR_TAGS = ("color_primaries", "color_trc", "colorspace", "color_range")
MAX_MISSING_SECONDS = 0.5
"""A file whose packets end this much earlier than its header says is truncated."""


def enhance_video(
    pipeline: LightenDiffusionPipeline, source: PathLike, output: PathLike, options: EnhancementOptions | None = None
) -> tuple[str, ...]:
    """Enhance a video as H.264, and keep its audio, timestamps, rotation and color tags.

    Args:
        pipeline: The model.
        source: An MP4, MOV or MKV file.
        output: The file to write atomically, whose suffix selects the container.
        options: The strength, adjustments and tone.

    Returns:
        Descriptions of the streams that the output lacks.

    Raises:
        MissingExtraError: If PyAV is not installed.
        PhotoError: If the file is unsupported, HDR, too large or damaged, or cannot be written.
        ValueError: If `output` is `source`.
    """
    source, output = to_path(source), to_path(output)
    InputGuard([source]).check_output(output)
    for path in (source, output):
        if path.suffix.lower() not in VIDEO_FORMATS:
            raise PhotoError(f"{path}: not a supported video format ({', '.join(sorted(VIDEO_FORMATS))})")
    try:
        av = import_extra("av", "video")
    except MissingExtraError as error:
        raise MissingExtraError(f"{source}: {error}") from error
    enhancer = FrameEnhancer(pipeline, options or EnhancementOptions())
    try:
        # File objects and fixed demuxers, so that neither a name nor a playlist can make FFmpeg open anything else.
        with (
            source.open("rb") as source_file,
            av.open(source_file, options={"format_whitelist": "mov,matroska"}) as reader,
            atomic_file(output, stat.S_IMODE(source.stat().st_mode)) as partial_path,
            partial_path.open("wb") as output_file,
            av.open(output_file, "w", VIDEO_FORMATS[output.suffix.lower()]) as writer,
        ):
            return _Transcoder(av, reader, writer, enhancer).run(source.name)
    except av.InvalidDataError as error:
        raise PhotoError(f"{source}: damaged, truncated or not a video ({describe_codec_error(error)})") from error
    except (av.FFmpegError, OSError, ValueError) as error:
        raise PhotoError(f"{source}: {describe_codec_error(error)}") from error


class _Transcoder:
    """Copies one container to another, with its main video stream enhanced."""

    def __init__(self, av: Any, reader: Any, writer: Any, enhancer: FrameEnhancer) -> None:
        self.av, self.reader, self.writer, self.enhancer = av, reader, writer, enhancer
        if not reader.streams.video:
            raise ValueError("it has no video stream")
        self.input_stream = reader.streams.best("video")
        decoder = self.input_stream.cctx
        if decoder is None or decoder.format is None:
            raise ValueError("its video stream is damaged, or in an unsupported codec")
        check_image_size(decoder.width, decoder.height, MAX_FRAME_PIXELS)
        check_standard_dynamic_range(Metadata(cicp=(decoder.color_primaries, decoder.color_trc)))
        self.is_high_bit_depth = decoder.format.components[0].bits > 8
        self.output_stream = self._add_video_stream(decoder)
        self.copied_streams: dict[int, Any] = {}
        self.omitted_content: list[str] = []
        for stream in reader.streams:
            if stream is not self.input_stream:
                self._add_copied_stream(stream)
        writer.metadata.update(reader.metadata)

    def run(self, name: str) -> tuple[str, ...]:
        """Transcode every packet, and return what was left out."""
        # The header needs the rotation, which only a decoded frame has. Earlier packets wait for it.
        pending_packets: list[Any] = []
        frame_count, end_time = 0, 0.0
        with tqdm(
            desc=name, total=self.input_stream.frames or None, unit="frame", leave=False, disable=None
        ) as progress_bar:
            for packet in self.reader.demux():
                if packet.is_corrupt:
                    raise ValueError("it is truncated or damaged")
                if packet.pts is not None:
                    end_time = max(end_time, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is self.input_stream:
                    for frame in packet.decode():
                        if frame_count == 0:
                            self._copy_display_matrix(frame)
                        self.writer.mux(self.output_stream.encode(self._enhance_frame(frame)))
                        frame_count += 1
                        progress_bar.update()
                elif packet.size and packet.stream.index in self.copied_streams:
                    packet.stream = self.copied_streams[packet.stream.index]
                    pending_packets.append(packet)
                if frame_count:
                    self.writer.mux(pending_packets)
                    pending_packets.clear()
        duration = (self.reader.duration or 0) / self.av.time_base
        if frame_count == 0 or end_time < duration - MAX_MISSING_SECONDS:
            raise ValueError(f"it is truncated: its data ends at {end_time:.1f} s of {duration:.1f} s")
        self.writer.mux(self.output_stream.encode(None))
        return tuple(dict.fromkeys(self.omitted_content))

    def _add_video_stream(self, decoder: Any) -> Any:
        rate = self.input_stream.average_rate or self.input_stream.guessed_rate
        stream = self.writer.add_stream("libx264", rate, ENCODER_OPTIONS)
        encoder = stream.cctx
        encoder.width, encoder.height = decoder.width, decoder.height
        has_odd_side = decoder.width % 2 or decoder.height % 2
        encoder.pix_fmt = ("yuv444p" if has_odd_side else "yuv420p") + ("10le" if self.is_high_bit_depth else "")
        stream.time_base = encoder.time_base = self.input_stream.time_base
        if self.input_stream.sample_aspect_ratio:
            encoder.sample_aspect_ratio = self.input_stream.sample_aspect_ratio
        for name in COLOR_TAGS:
            if not (name == "colorspace" and decoder.format.is_rgb):
                setattr(encoder, name, getattr(decoder, name))
        return stream

    def _add_copied_stream(self, stream: Any) -> None:
        if stream.type not in ("audio", "subtitle"):
            self.omitted_content.append(f"{'second video' if stream.type == 'video' else stream.type} stream")
            return
        try:
            copy = self.writer.add_stream_from_template(stream, opaque=True)
        except ValueError:  # The output container does not support the codec.
            self.omitted_content.append(f"{stream.type} stream")
            return
        copy.metadata.update(stream.metadata)
        self.copied_streams[stream.index] = copy

    def _copy_display_matrix(self, frame: Any) -> None:
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            self.output_stream.set_display_matrix(np.frombuffer(bytes(matrix), np.int32).tolist())

    def _enhance_frame(self, frame: Any) -> Any:
        check_standard_dynamic_range(Metadata(cicp=(frame.color_primaries, frame.color_trc)))
        rgb_format, quarter_turns = "rgb48le" if self.is_high_bit_depth else "rgb24", round(frame.rotation / 90)
        encoder = self.output_stream.cctx
        upright = np.rot90(
            frame.to_ndarray(format=rgb_format, width=encoder.width, height=encoder.height), quarter_turns
        )
        pixels = np.rot90(self.enhancer.enhance_frame(upright, frame.time or 0.0), -quarter_turns)
        result = self.av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=rgb_format)
        result = result.reformat(
            format=encoder.pix_fmt, dst_colorspace=encoder.colorspace, dst_color_range=encoder.color_range
        )
        result.pts, result.time_base, result.duration = frame.pts, frame.time_base, frame.duration
        return result
