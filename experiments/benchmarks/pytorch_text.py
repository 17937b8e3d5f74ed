"""PyTorch's side of text.py. Each function runs in a worker process."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

PADDING = -1
Client = tuple[np.ndarray, np.ndarray]  # rows of tokens, and their labels
_step: Callable[[torch.Tensor, torch.Tensor], float]


class CharacterModel(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, 8)
        self.lstm = nn.LSTM(8, 256, num_layers=2)
        self.head = nn.Linear(256, vocabulary)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(self.embedding(tokens.T.clamp(min=0)))
        logits = self.head(states).flatten(0, 1)
        return functional.cross_entropy(logits, labels.T.flatten(), ignore_index=PADDING)


class AdaptedEncoder(nn.Module):
    def __init__(self, repository: str, rank: int, classes: int) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModel

        super().__init__()
        encoder = AutoModel.from_pretrained(repository, add_pooling_layer=False)
        adapters = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=["query", "value"])
        self.encoder = get_peft_model(encoder, adapters).train()
        self.head = nn.Linear(encoder.config.hidden_size, classes)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        is_real = tokens != PADDING
        states = self.encoder(tokens.clamp(min=0), attention_mask=is_real).last_hidden_state
        mean = (states * is_real[..., None]).sum(1) / is_real.sum(1, keepdim=True)
        return functional.cross_entropy(self.head(mean), labels)


def start(model: str, arguments: tuple, lr: float, threads: int, compiled: bool) -> str:
    """Builds the model that `train` uses, and returns PyTorch's version."""
    global _step
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # XLA does so too.
    torch.manual_seed(0)
    network = {"lstm": CharacterModel, "bert": AdaptedEncoder}[model](*arguments)
    trained = [weights for weights in network.parameters() if weights.requires_grad]
    if model == "lstm":
        optimizer = torch.optim.SGD(trained, lr, fused=True)
    else:
        optimizer = torch.optim.AdamW(trained, lr, weight_decay=0, fused=True)
    loss_of = torch.compile(network, dynamic=True) if compiled else network

    def step(tokens: torch.Tensor, labels: torch.Tensor) -> float:
        if model == "bert":  # As a data collator does, it pads only to the batch's longest text.
            tokens = tokens[:, : (tokens != PADDING).sum(1).max()].contiguous()
        optimizer.zero_grad()
        loss = loss_of(tokens, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    _step = step
    return torch.__version__


def train(clients: list[Client], batch_size: int) -> tuple[float, float]:
    """Takes one epoch of each client's steps. Returns their seconds and the sum of their losses."""
    batches = [
        batch
        for client in clients
        for batch in zip(*(torch.tensor(a).long().split(batch_size) for a in client), strict=True)
    ]
    started = time.perf_counter()
    loss = sum(len(tokens) * _step(tokens, labels) for tokens, labels in batches)
    return time.perf_counter() - started, loss
