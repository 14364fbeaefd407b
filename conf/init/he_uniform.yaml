_target_: initlab.he_uniform_
