from .conversion import convert as convert
from .model_inputs import layer_inputs as layer_inputs
from .torch_module import as_module as as_module
from .transformers_experts import register_transformers as register_transformers
