import ast
import gc
import sys
import time

import numpy as np

from fedcrc.data import formats
from fedcrc.parallel import threaded


def test_arrays_are_read_rightly_when_threads_switch_inside_a_header(tmp_path):
    array = np.asfortranarray(np.arange(24, dtype=">f4").reshape(2, 3, 4))
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", array)

    def read(i, depth=None):
        depth = i % 5 if depth is None else depth  # the fault needs stacks of unlike depth
        if depth:
            return read(i, depth - 1)
        return formats.read(tmp_path / ("a.npy" if i % 2 else "a.npz")).volume.array

    read(0)  # imports the reader

    def switch(*_):
        if sys._getframe(1).f_code is ast.parse.__code__:
            time.sleep(1e-3)

    thresholds = gc.get_threshold()
    gc.callbacks.append(switch)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        arrays = list(threaded(read, range(100), 4))
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(switch)
    assert all(np.array_equal(one, array) for one in arrays)
