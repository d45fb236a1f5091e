import json
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from wlu_mmdet.apis.predict import job, video
from wlu_mmdet.apis.predict.inputs import is_video
from wlu_mmdet.apis.predict.video import read_frames
from wlu_mmdet.cli import main


def write_clip(path, milliseconds, codec="mpeg4", pixel_format="yuv420p"):
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 25, width=64, height=48, pix_fmt=pixel_format)
        stream.codec_context.time_base = Fraction(1, 1000)
        for time in milliseconds:
            frame = av.VideoFrame.from_ndarray(rng.integers(256, size=(48, 64, 3), dtype=np.uint8))
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def predict(demo_dir, path):
    main(["predict", str(demo_dir / "model.pth"), str(path), "--out", f"{path.parent}/out"])
    return json.loads((path.parent / "out" / "predictions.json").read_text())["images"]


def test_uneven_times_are_kept_in_the_records_and_the_picture(demo_dir, tmp_path):
    times = [0, 40, 80, 2000, 2040, 9000]
    records = predict(demo_dir, write_clip(tmp_path / "screen.mkv", times))
    drawn = read_frames(tmp_path / "out" / records[0]["picture"])
    assert [round(1000 * record["time"]) for record in records] == times
    assert [round(1000 * frame.time) for frame in drawn] == times


def test_frames_that_an_edit_list_hides_are_not_missed(tmp_path):
    clip = write_clip(tmp_path / "trimmed.mp4", range(-400, 400, 40))
    assert len(list(read_frames(clip))) == 10


def test_a_bad_packet_loses_one_frame_and_is_reported(demo_dir, tmp_path):
    clip = write_clip(tmp_path / "clip.mkv", range(0, 1200, 40), "mjpeg", "yuvj420p")
    with av.open(str(clip)) as container:
        packet = bytes(list(container.demux())[26])
    clip.write_bytes(clip.read_bytes().replace(packet, bytes(len(packet))))
    with pytest.raises(SystemExit, match=r"1 packet.* near frame 26"):
        predict(demo_dir, clip)
    records = json.loads((tmp_path / "out" / "predictions.json").read_text())["images"]
    assert [round(25 * each["time"]) for each in records] == [*range(26), 27, 28, 29]


@pytest.mark.parametrize("suffix", ["mkv", "avi", "mp4"])
def test_a_file_that_is_cut_short_is_damaged(suffix, tmp_path):
    clip = write_clip(tmp_path / f"clip.{suffix}", range(0, 4000, 40))
    assert len(list(read_frames(clip))) == 100
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size * 6 // 10])
    with pytest.raises(ValueError, match="damaged"):
        list(read_frames(clip))


def test_a_failed_write_is_a_failure(demo_dir, tmp_path, monkeypatch):
    (full := tmp_path / "full.mp4").symlink_to("/dev/full")
    monkeypatch.setattr(job, "writing_video", lambda _: video.writing_video(full))
    with pytest.raises(SystemExit, match=r"clip\.mkv"):
        predict(demo_dir, write_clip(tmp_path / "clip.mkv", [0, 40]))
    assert not list((tmp_path / "out" / "pictures").iterdir())


@pytest.mark.parametrize("suffix", ["gif", "tif"])
def test_images_with_several_frames_get_them_all(suffix, demo_dir, tmp_path):
    frames = [Image.new("RGB", (65, 47), (60 * i, 0, 0)) for i in range(4)]
    frames[0].save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=frames[1:])
    assert [record["frame"] for record in predict(demo_dir, path)] == [0, 1, 2, 3]
    assert [frame.pixels[0, 0, 2] for frame in read_frames(path)] == [0, 60, 120, 180]


def test_a_tiff_with_a_preview_is_one_image(tmp_path):
    image = Image.new("RGB", (64, 48))
    image.save(path := tmp_path / "a.tif", save_all=True, append_images=[image.reduce(2)])
    assert not is_video(path)


def test_a_phones_rotation_is_applied(tmp_path):
    upright = np.zeros((48, 64, 3), np.uint8)
    upright[:16, :16] = 255
    with av.open(str(tmp_path / "phone.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", 25, width=48, height=64)
        if not hasattr(stream, "set_display_rotation"):
            pytest.skip("this PyAV cannot write a rotation")
        stream.set_display_rotation(-90)
        stored = av.VideoFrame.from_ndarray(np.rot90(upright).copy())
        container.mux([*stream.encode(stored), *stream.encode()])
    (frame,) = read_frames(tmp_path / "phone.mp4")
    assert np.abs(frame.pixels.astype(int) - upright).mean() < 2
