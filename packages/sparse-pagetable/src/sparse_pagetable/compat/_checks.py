"""The check that both projects' names share."""


def check_given(**tensors: object) -> None:
    """Refuse None for tensors that a drop-in needs. Its operation would take it to mean another kind of call."""
    for name, tensor in tensors.items():
        if tensor is None:
            raise TypeError(f"{name} must be a torch.Tensor, got NoneType")
