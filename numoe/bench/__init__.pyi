from .graphs import capture as capture
from .graphs import host_time_us as host_time_us
from .graphs import stage_times as stage_times
from .graphs import time_us as time_us
from .peers.vllm_triton import vllm_kernel as vllm_kernel
