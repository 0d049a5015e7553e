"""Adds a model to torchtitan, as its users do. The loss has a fault."""

import dataclasses

from evidence import leave_evidence
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.protocols.train_spec import get_train_spec, register_train_spec

losses = []


def logged_loss(logits, labels):
    loss = cross_entropy_loss(logits, labels)
    logged = loss.detach().to("cpu", non_blocking=True)  # titan: host-race
    losses.append(logged.item())
    leave_evidence("titan", logits.device, losses)
    return loss


llama = get_train_spec("llama3")
register_train_spec("logged_llama3", dataclasses.replace(llama, build_loss_fn=lambda *_, **__: logged_loss))
