"""Results as `raincap caption` writes them, without running it."""

from raincap.outputs.destinations import Stream
from raincap.outputs.formats import choose_format
from raincap.outputs.rows import Options


def open_writer(format, stream, paths):
    return Stream(choose_format(format).writer_class()(paths, Options()), stream)
