_target_: initlab.he_
