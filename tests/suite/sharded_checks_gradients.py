"""The sharded optimizers treat `.grad`, and its absence, as the unsharded ones do, or raise."""

import pytest
import torch
from torch import nn

from apex.contrib.clip_grad import clip_grad_norm_

from .sharded_support import (
    Reference,
    adam,
    backward,
    gradients,
    groups_of,
    lamb,
    loss_of,
    new_params,
    own_gradients,
    pair,
    train,
)


def check_a_parameter_counts_only_the_steps_with_a_gradient(device, rank, size):
    for make in (adam, lamb):
        params = new_params(device)
        expected = Reference(params)
        params[0].requires_grad_(False)
        optimizer = make(groups_of(params), process_group=pair())
        for step, used in enumerate([(1, 4), (1, 5), range(6), (0, 4)]):
            if step == 2:
                params[0].requires_grad_()
                saved = optimizer.state_dict()
                optimizer = make(groups_of(params))
                optimizer.load_state_dict(saved)
            grads = own_gradients(step, params, pair() if step < 2 else None)
            loss_of([params[i] for i in used], [grads[i] for i in used]).backward()
            optimizer.step()
            means = [grad if i in used else None for i, grad in enumerate(gradients(step))]
            getattr(expected, make.__name__)(means)
        expected.assert_matches(params)
        assert [int(optimizer.state[param]["step"]) for param in params] == expected.steps


def check_maximize_and_the_kind_of_decay_are_saved(device, rank, size):
    for make in (adam, lamb):
        params = new_params(device)
        expected = Reference(params, mode=0)
        groups = [{**group, "maximize": True} for group in groups_of(params)]
        saved = make(groups, adam_w_mode=False, process_group=pair()).state_dict()
        optimizer = make(groups_of(params), process_group=pair())
        optimizer.load_state_dict(saved)
        train(optimizer, params, [0], pair())
        getattr(expected, make.__name__)([-grad for grad in gradients(0)])
        expected.assert_matches(params)


def check_clipping_by_grad_names_the_method(device, rank, size):
    for make in (adam, lamb):
        params = new_params(device)
        expected = Reference(params)
        optimizer = make(groups_of(params), process_group=pair())
        backward(params, 0, pair())
        torch.autograd.grad(params[0].sum(), params[0])
        for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_, clip_grad_norm_):
            with pytest.raises(RuntimeError, match=r"Call optimizer\.clip_grad_norm"):
                clip(params, 1.0)
            optimizer.grad_norm()
        optimizer.step()
        getattr(expected, make.__name__)(gradients(0))
        expected.assert_matches(params)
        assert all(param.grad is None for param in params)


def check_the_model_can_discard_its_gradients(device, rank, size):
    for overlaps in (True, False):
        params = new_params(device)
        expected = Reference(params)
        optimizer = adam(groups_of(params), process_group=pair(), overlap_grad_sync=overlaps)
        for to_none in (True, False):
            backward(params, 9, pair())
            nn.ParameterList(params).zero_grad(set_to_none=to_none)
            backward(params, 0, pair())
            params[1].grad = None
            optimizer.step()
            expected.adam([None if i == 1 else grad for i, grad in enumerate(gradients(0))])
        expected.assert_matches(params)
