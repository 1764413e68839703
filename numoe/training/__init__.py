"""Gradients of the public calls: asked for by name, or carried by torch's autograd."""
