_target_: torch.nn.init.orthogonal_
