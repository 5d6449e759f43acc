"""Telling from a thread's stack that `torch.compile` is at work. It needs no torch."""

from types import FrameType

COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
"""One of them is on the stack while a forward or a backward graph is compiled, and neither while it runs."""


def is_compiling(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.endswith(COMPILER_FILES):
        frame = frame.f_back
    return frame is not None
