"""Optimisers that update a whole model in a few launches."""

from apitensor.optim import _stored  # noqa: F401 (it registers the stored forms)
from apitensor.optim._optimizers import adagrad, adam, adamw, lion, rmsprop, sgd
from apitensor.optim._packed import pack
from apitensor.optim._small_updates import keep_small_updates

__all__ = ["adagrad", "adam", "adamw", "keep_small_updates", "lion", "pack", "rmsprop", "sgd"]
