"""Small scripts that do what well-known training loops do, in the same order. No code is copied from those.

Each has `main(wrap, device, ...)`, where `wrap(model, optimizer=None)` returns the wrapped model. It returns the plain
model, and the validation loss before training and after each part of it.
"""
