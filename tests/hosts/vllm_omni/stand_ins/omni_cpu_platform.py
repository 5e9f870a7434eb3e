"""vLLM-Omni's half of `cpu_platform`. Importing it imports vLLM-Omni, which vLLM's half must not do."""

import torch
from cpu_platform import PlainCpu
from vllm_omni.platforms.interface import OmniPlatform, OmniPlatformEnum


class OmniCpu(PlainCpu, OmniPlatform):
    _omni_enum = OmniPlatformEnum.OOT

    @classmethod
    def get_diffusion_attn_backend_cls(cls, *_, **__):
        from vllm_omni.diffusion.attention.backends.sdpa import SDPAImpl

        # What it does on CUDA is plain PyTorch.
        SDPAImpl.forward = SDPAImpl.forward_cuda
        return "vllm_omni.diffusion.attention.backends.sdpa.SDPABackend"

    @classmethod
    def get_torch_device(cls, local_rank=None):
        return torch.device("cpu")

    get_device_count = staticmethod(lambda: 2)
    is_available = is_initialized = supports_torch_inductor = staticmethod(lambda: False)
    synchronize = empty_cache = reset_peak_memory_stats = staticmethod(lambda *_: None)
    max_memory_reserved = max_memory_allocated = staticmethod(lambda *_: 0)
