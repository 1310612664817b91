"""A few seconds' proof that an installation works. `build-all` runs this file on each wheel."""

import copy

import torch

from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam


def test_a_model_trains_as_it_does_with_torchs_own_classes(device):
    theirs = torch.nn.Sequential(
        torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)
    )
    ours = copy.deepcopy(theirs)
    ours[1] = FusedLayerNorm(32)
    x, target = torch.randn(64, 16, device=device), torch.randn(64, 4, device=device)
    losses = []
    for model, kind in ((theirs, torch.optim.AdamW), (ours, FusedAdam)):
        optimizer = kind(model.to(device).parameters(), lr=1e-2, weight_decay=0.1)
        losses.append([])
        for _ in range(10):
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(x), target)
            loss.backward()
            optimizer.step()
            losses[-1].append(loss.item())
    assert losses[1][-1] < 0.8 * losses[1][0]
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-4, atol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=1e-4)
