"""Per-sample gradients of a small transformer. Its attention falls back, forward and backward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel


class Classifier(nn.Module):
    def __init__(self, words=50, width=16, classes=3):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.encoder = nn.TransformerEncoderLayer(width, 2, 32, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, classes)

    def forward(self, tokens):
        hidden = self.encoder(self.embed(tokens))
        return self.head(hidden.mean(1))


def per_sample_gradients(model, tokens, labels):
    def loss(parameters, sentence, label):
        logits = functional_call(model, parameters, (sentence[None],))
        return F.cross_entropy(logits, label[None])

    parameters = {name: value.detach() for name, value in model.named_parameters()}
    return vmap(grad(loss), in_dims=(None, 0, 0))(parameters, tokens, labels)


def check_against_autograd():
    torch.manual_seed(0)
    model, tokens, labels = Classifier(), torch.randint(50, (32, 8)), torch.randint(3, (32,))
    gradients = per_sample_gradients(model, tokens, labels)
    F.cross_entropy(model(tokens), labels, reduction="sum").backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(gradients[name].sum(0), parameter.grad, atol=1e-4, rtol=1e-4)


def test_default_attention_falls_back():
    check_against_autograd()


def test_math_attention_is_batched(vmap_guard):
    with sdpa_kernel(SDPBackend.MATH):
        check_against_autograd()
