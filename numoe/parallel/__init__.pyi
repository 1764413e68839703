from .layer import load as load
from .layer import shard as shard
