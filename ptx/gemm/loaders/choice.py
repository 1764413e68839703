"""Which loaders a configuration takes."""

from ptx.gemm.config import GemmConfig
from ptx.gemm.loaders import cp_async, scales, strips, tma, tokens
from ptx.gemm.loaders.hooks import LoadTokens, WeightLoader


def weight_loader(config: GemmConfig) -> WeightLoader:
    return {"tma": tma, "cp_async": cp_async, "strips": strips}[config.loader].weight_loader(config)


def token_loader(config: GemmConfig) -> LoadTokens:
    if config.spec.token_major == "MN":
        return cp_async.mn_major_token_loader(config)
    return tokens.token_loader(config, scales.scale_loader(config))
