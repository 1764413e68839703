from . import bench as bench
from . import compat as compat
from . import integrations as integrations
from . import parallel as parallel
from . import tactics as tactics
from . import testing as testing
from .bench.timing import benchmark as benchmark
from .checkpoints import load as load
from .checkpoints.saved_layer import save as save
from .comparison import compare as compare
from .experts import Experts as Experts
from .experts import fused_experts as fused_experts
from .experts import fused_experts_backward as fused_experts_backward
from .fuzzing.search import fuzz as fuzz
from .layer import MoELayer as MoELayer
from .numerics import Format as Format
from .numerics import Recipe as Recipe
from .numerics import Routing as Routing
from .quantized import Quantized as Quantized
from .quantized import quantize as quantize
from .steps import activate as activate
from .steps import gather as gather
from .steps import grouped_gemm as grouped_gemm
from .steps import route as route
from .steps import scatter as scatter

__version__: str
