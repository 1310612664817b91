"""The platforms that packages are built for, by conda's names."""

from rattler import Platform

X86, ARM = "linux-64", "linux-aarch64"
NATIVE = str(Platform.current())
# As uname, wheels and qemu name each one.
MACHINES = {X86: "x86_64", ARM: "aarch64"}
# What ends the id of a variant, a toolkit or a wheel.
SUFFIXES = {X86: "", ARM: "-aarch64"}
# The glibc that another platform is solved for and emulated with. PyTorch needs it.
FOREIGN_GLIBC = "2.28"


def platform_in(text: str, default: str = X86) -> str:
    """The one that an id, a glob or a wheel's name holds."""
    return next((platform for platform, name in MACHINES.items() if name in text), default)
