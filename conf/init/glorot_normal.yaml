_target_: initlab.glorot_normal_
