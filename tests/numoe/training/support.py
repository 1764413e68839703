"""A layer with every part as torch tensors, and the same layer in plain float64 torch."""

import numoe
from tests.numoe.torch_support import torch

T, E, H, I, K = 24, 6, 128, 64, 2  # noqa: E741
SHAPES = {"router_weight": (E, H), "gate": (E, I, H), "up": (E, I, H), "down": (E, H, I)}
FEATURES = {"router_bias": (E,), "gate_bias": (E, I), "up_bias": (E, I), "down_bias": (E, H), "shared_gate": (H,)}
FEATURES |= {"shared.gate": (1, 32, H), "shared.up": (1, 32, H), "shared.down": (1, H, 32)}


def random(*shape, seed=0, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def parameters(features=False, dtype=torch.bfloat16, device="cpu"):
    shapes = SHAPES | FEATURES if features else SHAPES
    return {
        name: (random(*shape, seed=seed, dtype=dtype, device=device) / 8).requires_grad_()
        for seed, (name, shape) in enumerate(shapes.items(), 10)
    }


def layer_of(p, routing=None, format=None, activation="silu"):
    def experts(prefix, **options):
        matrices = [p[prefix + name] for name in ("gate", "up", "down")]
        if format is None:
            return numoe.Experts(*matrices, activation=activation, **options)
        return numoe.Experts.from_dense(*matrices, format=format, activation=activation, **options)

    routed = experts("", **{name: p.get(name) for name in ("gate_bias", "up_bias", "down_bias")})
    parts = {name: p.get(name) for name in ("router_bias", "shared_gate")}
    shared = experts("shared.") if "shared.gate" in p else None
    return numoe.MoELayer(p["router_weight"], routing or numoe.Routing(top_k=K), routed, shared=shared, **parts)


def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


def plain_layer(x, p, ids, routing, activation=swiglu):
    """The routing's ids are given, since a near tie may fall either way."""

    def network(prefix, ids):
        def linear(name, rows):
            product = torch.einsum("tkoi,tki->tko", p[prefix + name][ids], rows)
            return product + p[f"{name}_bias"][ids] if f"{prefix}{name}_bias" in p else product

        rows = x[:, None].expand(-1, ids.shape[1], -1)
        return linear("down", activation(linear("gate", rows), linear("up", rows)))

    logits = x @ p["router_weight"].T + p.get("router_bias", 0)
    weights = (logits.softmax(1) if routing.scoring == "softmax" else logits.sigmoid()).gather(1, ids)
    weights = routing.scale * (weights / weights.sum(1, keepdim=True) if routing.renormalize else weights)
    y = (weights[..., None] * network("", ids)).sum(1)
    if "shared.gate" in p:
        y = y + (x @ p["shared_gate"]).sigmoid()[:, None] * network("shared.", 0 * ids[:, :1])[:, 0]
    return y


def gradients(function, dy, tensors):
    return dict(zip(tensors, torch.autograd.grad(function(), list(tensors.values()), dy), strict=True))


def exact_gradients(dy, x, p, ids, routing, activation=swiglu):
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in {"x": x, **p}.items()}
    return gradients(lambda: plain_layer(exact["x"], exact, ids.long(), routing, activation), dy.double(), exact)


def by_name(found):
    """Of `numoe.Gradients`."""
    own = {name: value for name, value in vars(found).items() if value is not None and name != "shared"}
    return own | {f"shared.{name}": value for name, value in by_name(found.shared).items()} if found.shared else own
