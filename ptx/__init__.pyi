from .from_source import on_cpu as on_cpu
from .interpreter import KernelFault as KernelFault
from .interpreter import PTXError as PTXError
from .interpreter import interpret as interpret
from .interpreter import tiled as tiled
