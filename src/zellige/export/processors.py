"""The processor that an export's machine code is for, and whether a device can run it."""

from dataclasses import dataclass

from zellige.entry import targets
from zellige.errors import DeviceError
from zellige.export.container import ExportError
from zellige.runtime.arrays import Device
from zellige.runtime.backend import Backend

_V2 = ("cmov", "cx16", "popcnt", "sahf", "sse", "sse2", "sse3", "sse4.1", "sse4.2", "ssse3")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
_X86_LEVELS = {"cpu:x86-64-v2": _V2, "cpu:x86-64-v3": _V3, "cpu:x86-64-v4": _V4}


def _arch_of(ordinal: int) -> str | None:
    """Of this machine's GPU with that number, if there is one."""
    from zellige.cuda import driver

    return driver.device_info(ordinal).arch if ordinal < targets.gpu_count() else None


@dataclass(frozen=True)
class Processor:
    """`name` is a GPU's architecture, or LLVM's name of a CPU."""

    device_type: str
    name: str
    triple: str = ""
    features: tuple[str, ...] = ()

    @staticmethod
    def named(spelling: object, usual: targets.TargetName, device: Device) -> "Processor":
        """What `spelling` means for an object that otherwise runs on `device` with the target `usual`."""
        if isinstance(spelling, str) and spelling in _X86_LEVELS:
            name = spelling.removeprefix("cpu:")
            return Processor("cpu", name, "x86_64-unknown-linux-gnu", _X86_LEVELS[spelling])
        target = targets.parse(spelling) or usual
        if target.kind == "cuda":
            return Processor("cuda", target.arch or _arch_of(device.ordinal) or targets.DEFAULT_ARCH)
        if target.kind != "cpu":
            message = f"the target {str(target)!r} makes no machine code to export"
            raise ExportError(message, hint='pass target="cpu" or target="cuda"')
        from zellige.cpu import Cpu

        host = Cpu.host()
        return Processor("cpu", host.arch, host.triple, tuple(sorted(host.features)))

    @property
    def target(self) -> targets.TargetName:
        return targets.TargetName(self.device_type, self.name if self.device_type == "cuda" else None)

    def backend(self, device: Device) -> Backend:
        if self.device_type == "cuda":
            chosen = targets.TargetName("cuda") if _arch_of(device.ordinal) == self.name else self.target
            return targets.backend_for(chosen, device.ordinal)
        from zellige.cpu import Cpu, CpuBackend

        return CpuBackend(Cpu(self.triple, self.name, frozenset(self.features)))

    def require(self, what: str, ordinal: int | None = None) -> None:
        """Refuse unless that device, or else one of this machine's, can run the code of `what`."""
        if self.device_type == "cuda":
            from zellige.cuda import driver, target

            ordinals = range(targets.gpu_count()) if ordinal is None else [ordinal]
            present = [driver.device_info(each).arch for each in ordinals]
            if not any(target.runs_on(self.name, arch) for arch in present):
                kinds = " or ".join(dict.fromkeys(present))
                found = f"the GPU here is {kinds}" if present else "there is no GPU"
                suited = f"cuda:{present[0]}" if present else "cpu"
                message = f"{what} was exported for cuda:{self.name}, and {found}"
                raise DeviceError(message, hint=f'export it again with target="{suited}"')
            return
        from zellige.cpu import Cpu

        host = Cpu.host()
        missing = sorted(set(self.features) - host.features)
        is_alike = Cpu(self.triple, self.name, frozenset()).system == host.system
        if missing or not is_alike:
            problem = f"lacks {', '.join(missing)}" if is_alike else f"is {host.triple}"
            message = f"{what} was exported for the CPU {self.name} ({self.triple}), and this {host.arch}"
            hint = 'export it on this machine, or for a level such as target="cpu:x86-64-v3"'
            raise DeviceError(f"{message} {problem}", hint=hint)
