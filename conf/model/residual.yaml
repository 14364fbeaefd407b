_target_: initlab.models.residual.ResidualMLP
hidden: [64, 64, 64, 64]  # the width of each block
