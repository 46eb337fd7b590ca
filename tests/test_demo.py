"""`make demo`."""

import re
import sys

import numpy as np
import pytest
from PIL import Image

from examples import demo


def test_the_demo_develops_a_photograph(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--device", device, "--output", str(tmp_path / "out.png")])
    demo.main()
    printed = capsys.readouterr().out
    assert "1 kernel" in printed and "speed-up" in printed and re.search(r"largest difference [01]\n", printed)
    with Image.open(tmp_path / "out.png") as picture:
        assert picture.size == (512, 512) and np.asarray(picture).std() > 30


def test_a_file_that_is_no_picture_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "notes.txt").write_text("not a picture")
    monkeypatch.setattr(sys, "argv", ["demo", str(tmp_path / "notes.txt")])
    with pytest.raises(SystemExit):
        demo.main()
    assert "notes.txt" in capsys.readouterr().err
