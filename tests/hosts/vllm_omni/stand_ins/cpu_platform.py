"""A platform of plain PyTorch on the CPU, which vLLM-Omni lacks. It is a plug-in, as any vendor's platform is."""

from vllm.platforms.interface import Platform, PlatformEnum


def for_vllm():
    return "cpu_platform.PlainCpu"


def for_vllm_omni():
    return "omni_cpu_platform.OmniCpu"


class PlainCpu(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def set_device(cls, device):
        pass

    @classmethod
    def get_current_memory_usage(cls, device=None):
        return 0

    @classmethod
    def is_pin_memory_available(cls):
        return False
