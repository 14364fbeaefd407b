_target_: torch.nn.init.orthogonal_
unit_variance: true  # rescale each layer on a training batch
