"""Which loaders a configuration takes."""

from ptx.gemm.config import GemmConfig
from ptx.gemm.loaders import cp_async, ragged_k, scales, strips, tma, tokens
from ptx.gemm.loaders.hooks import LoadTokens, WeightLoader


def weight_loader(config: GemmConfig) -> WeightLoader:
    if config.spec.ragged == "K":
        return ragged_k.weight_loader(config)
    if config.loader == "cp_async":
        return cp_async.weight_loader(config)
    return (strips if config.spec.decoded else tma).weight_loader(config)


def token_loader(config: GemmConfig) -> LoadTokens:
    if config.spec.ragged == "K":
        return ragged_k.token_loader(config)
    return tokens.token_loader(config, scales.scale_loader(config))
