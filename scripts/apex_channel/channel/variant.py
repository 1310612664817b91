"""A variant is one toolkit beside one PyTorch minor, on one platform. A build string names it."""

import json
import re
from dataclasses import dataclass

from rattler import Version

from apex_channel.util.platforms import NATIVE, SUFFIXES, X86

CUDA, ROCM, PLATFORM = "cuda_compiler_version", "rocm_version", "target_platform"
# As in cuda129_pytorch210_h1a2b3c4d_229, or in cpu_2.10_0.
VARIANT_IN_BUILD = re.compile(r"([a-z][a-z0-9]*)_(?:pytorch([1-9])\.?|([1-9])\.)([0-9]+)(?:_|$)")
# PyTorch's wheels with HIP 7 are spread over indexes. This one has them from that minor on.
ROCM7_INDEXES = {"2.10": "7.1", "2.11": "7.2", "2.15": "10.0"}


@dataclass
class Variant:
    values: dict[str, str]

    def __post_init__(self) -> None:
        self.toolkit, self.pytorch = self.values["toolkit"], self.values["pytorch"]
        self.cuda, self.rocm = self.values.get(CUDA), self.values.get(ROCM)
        self.platform = self.values.get(PLATFORM, X86)
        self.is_native = self.platform == NATIVE
        self.id = f"{self.toolkit}-pytorch{self.pytorch}{SUFFIXES[self.platform]}"
        self.toolkit_id = self.toolkit + SUFFIXES[self.platform]

    @property
    def rocm_flavour(self) -> str:
        """The folder of PyTorch's index that has its wheel, such as rocm6.3."""
        later = [v for minor, v in ROCM7_INDEXES.items() if Version(minor) <= Version(self.pytorch)]
        return f"rocm{later[-1] if later and self.toolkit == 'rocm7' else self.rocm}"

    def beside(self, pytorch: str) -> "Variant":
        return Variant({**self.values, "pytorch": pytorch})

    @property
    def rank(self) -> tuple[Version, ...]:
        """Higher for a newer CUDA compiler, then toolkit, then PyTorch."""
        return Version(self.cuda or "0"), Version(self.toolkit), Version(self.pytorch)

    def config(self) -> str:
        """A variant config that holds this variant alone, in the form that every builder reads."""
        keys = (key for key in self.values if key != PLATFORM)  # They take that as an option.
        return "".join(f"{key}:\n  - {json.dumps(self.values[key])}\n" for key in keys)


def variant_of(build: str, platform: str = X86) -> Variant | None:
    """The variant that a build string names, with no keys but those that its id implies."""
    if not (match := VARIANT_IN_BUILD.match(build)):
        return None
    values = {"toolkit": match[1], "pytorch": f"{match[2] or match[3]}.{match[4]}"}
    values[PLATFORM] = platform
    if named := named_version(match[1]):
        values[named[0]] = "{}.{}".format(*named[1], 0)
    return Variant(values)


def named_version(toolkit: str) -> tuple[str, tuple[int, ...]] | None:
    """The variant key for the version in a toolkit's name, and that version: rocm7 has no minor."""
    if not (named := re.match(r"(cuda|rocm)([0-9]+?)([0-9]?)(?![0-9])", toolkit)):
        return None
    return {"cuda": CUDA, "rocm": ROCM}[named[1]], tuple(int(n) for n in named.groups()[1:] if n)
