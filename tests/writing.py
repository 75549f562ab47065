"""Results as `raincap caption` writes them, without running it, and exiftool to read sidecars back."""

import shutil
import subprocess

import pytest

from raincap.outputs.destinations import Stream
from raincap.outputs.formats import choose_format
from raincap.outputs.rows import Options

ODD = 'A "café" <b>&amp; ]]> </p><script>x</script> 雨 ☔.'

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")


def exiftool(*arguments):
    return subprocess.run(["exiftool", *arguments], capture_output=True, check=True, encoding="utf-8").stdout


def open_writer(format, stream, paths):
    return Stream(choose_format(format).writer_class()(paths, Options()), stream)
