"""A training step of three models: forward, backward and the optimizer.

A model is written once, over `layers`, and `steps` has each engine's way to train it.
"""

from .models import GPT, MLP, ResNet
from .workload import training

TRAINING = {
    workload.name: workload
    for workload in (
        training("train_mlp", MLP()),
        training("train_resnet", ResNet()),
        training("train_gpt", GPT()),
    )
}
