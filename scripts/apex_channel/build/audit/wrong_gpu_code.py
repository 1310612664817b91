"""A compilation unit holds other GPU code than the recipe promises."""

from collections import Counter
from collections.abc import Iterable, Iterator

from apex_channel.build.audit.package import Package

REMEDY = (
    "Pass exactly the promised architectures to the compiler for every source file, "
    "or correct extra.audit.gpu_code."
)


def check(package: Package) -> Iterator[str]:
    promised = package.promises.gpu_code
    if promised is None:
        return
    if promised and not any(binary.gpu_units for binary in package.binaries):
        yield f"{package.name} holds no GPU code, but promises {_listed(promised)}. {REMEDY}"
    native = frozenset(code for code in promised if not code.startswith("compute_"))
    for binary in package.binaries:
        # A device link drops the PTX. That is no loss where other units carry it.
        has_others = not all(unit.device_linked for unit in binary.gpu_units)
        differences = Counter(
            (
                (native if unit.device_linked and has_others else promised) - unit.code,
                unit.code - promised,
            )
            for unit in binary.gpu_units
        )
        for (missing, extra), count in differences.items():
            causes = [f"lacks {_listed(missing)}"] if missing else []
            causes += [f"has the unpromised {_listed(extra)}"] if extra else []
            if causes:
                yield (
                    f"{binary.path} {' and '.join(causes)} in {count} of its "
                    f"{len(binary.gpu_units)} compilation units. {REMEDY}"
                )


def _listed(code: Iterable[str]) -> str:
    ordered = sorted(code, key=lambda name: (len(name), name))
    return ", ".join(f"{name} (PTX)" if name.startswith("compute_") else name for name in ordered)
