"""No verb accepts an option and ignores it."""

import pytest

from wlu_mmdet.cli import main


@pytest.mark.parametrize(
    "words", ["--group-by a --group-by b", "--split val --split test", "--engine torch --bfloat16"]
)
def test_an_option_is_not_overridden_by_its_repeat(words, capsys):
    with pytest.raises(SystemExit):
        main(["evaluate", "model.pth", "labels.json", "--out", "out", *words.split()])
    assert "given twice" in capsys.readouterr().err


def test_ablate_takes_no_seeds_for_a_checkpoint():
    with pytest.raises(SystemExit, match="--seeds does not apply"):
        main(["ablate", "config.py", "model.pth", "--out", "out", "--seeds", "0"])
