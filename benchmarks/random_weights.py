"""Random weights for PyTorch models, with which values keep the sizes that trained ones give."""

import math


def randomised(model_class, config):
    """Weights that keep activations near 1, and no two tensors alike, which an exporter would merge."""
    import torch

    torch.manual_seed(0)
    model = model_class(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
            torch.nn.init.normal_(module.weight, std=module.weight[0].numel() ** -0.5)
        elif isinstance(module, torch.nn.ConvTranspose1d | torch.nn.ConvTranspose2d | torch.nn.ConvTranspose3d):
            products = module.weight[:, 0].numel() / math.prod(module.stride)
            torch.nn.init.normal_(module.weight, std=products**-0.5)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(0.02 * torch.randn_like(tensor))
    return model


def with_real_statistics(model, shape):
    """Batch norms get the statistics of a few samples of noise, without which values fade from layer to layer.

    Their shifts keep most values on the straight part of the activation. A deep network of plain
    random layers is chaotic, and magnifies any rounding as no trained one does.
    """
    import torch

    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1
            norm.bias += 1.5
        if norms:
            model.train()(4 * torch.rand(2, *shape) - 2)
    return model.eval()
