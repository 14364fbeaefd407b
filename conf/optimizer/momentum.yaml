name: momentum
_target_: torch.optim.SGD
usual_lr: 0.01
momentum: 0.9
