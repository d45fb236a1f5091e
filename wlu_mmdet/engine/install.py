"""Errors that say how to mend an MMDetection or mmcv that is missing or does not fit."""

from ..core.paths import install_advice


def require_mmdetection() -> None:
    """Raise ``ImportError`` unless MMDetection loads, with mmcv and its compiled ops."""
    try:
        import mmcv.ops
    except ImportError as error:
        if "libGL" in str(error) or "libgthread" in str(error):
            raise ImportError(
                f"OpenCV needs a system library ({error}). On Debian or Ubuntu, run: "
                "apt-get install libgl1 libglib2.0-0"
            ) from error
        cause = f"Running a model needs MMDetection and mmcv's ops, which do not load ({error})."
        cause += " A COCO results file needs neither."
        raise ImportError(f"{cause} {install_advice()}") from error
    try:
        import mmdet  # noqa: F401
    except AssertionError as error:  # its own check of versions, which its forks do not have
        cause = f"MMDetection refuses mmcv {mmcv.__version__}, or MMEngine's version."
        raise ImportError(f"{cause} {install_advice()}") from error
    except ImportError as error:
        raise ImportError(f"MMDetection does not load ({error}). {install_advice()}") from error
