from .torch_module import as_module as as_module
from .transformers_experts import register_transformers as register_transformers
from .whole_models import convert as convert
from .whole_models import layer_inputs as layer_inputs
