from .adapters import adapt as adapt
from .flashinfer import flashinfer_bench_moe as flashinfer_bench_moe
from .flashinfer import trtllm_fp8_block_scale_moe as trtllm_fp8_block_scale_moe
from .vllm import QuantConfig as QuantConfig
from .vllm import fused_experts as fused_experts
