from .conversion import convert as convert
from .model_inputs import layer_inputs as layer_inputs
from .routing_replay import record_routing as record_routing
from .routing_replay import replay_routing as replay_routing
from .torch_block import MoE as MoE
from .torch_module import as_module as as_module
from .transformers_experts import register_transformers as register_transformers
