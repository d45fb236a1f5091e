"""The build step that pyproject.toml cannot express."""

from pathlib import Path

from setuptools import setup
from setuptools.command.editable_wheel import editable_wheel


class EditableWheelForMim(editable_wheel):
    """Let ``mim`` find an editable install.

    mim joins site-packages with the first line of ``top_level.txt``. An editable package is
    elsewhere, so that line becomes its absolute path, which wins the join.
    """

    def _ensure_dist_info(self) -> None:
        super()._ensure_dist_info()
        package = Path(__file__).resolve().parent / "wlu_mmdet"
        top_level = Path(self.dist_info_dir, "top_level.txt")
        top_level.write_text(f"{package}\nwlu_mmdet\n", encoding="utf-8")


setup(cmdclass={"editable_wheel": EditableWheelForMim})
