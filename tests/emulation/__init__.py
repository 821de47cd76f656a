"""Running the GPU code without a GPU: an emulated driver, and on top of that a stand-in device for torch."""

import sys


def is_stand_in():
    return "tests.emulation.stand_in" in sys.modules
