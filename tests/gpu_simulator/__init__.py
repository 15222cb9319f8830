"""Run Triton kernels without a GPU, by compiling them for one and executing the PTX. See README.md."""

from .driver import Simulator, simulated_gpu
from .errors import BadAccess, CompilerWarning, Deadlock, LaunchError, Race, Unsupported
from .machine import Launch

__all__ = [
    "BadAccess",
    "CompilerWarning",
    "Deadlock",
    "Launch",
    "LaunchError",
    "Race",
    "Simulator",
    "Unsupported",
    "simulated_gpu",
]
