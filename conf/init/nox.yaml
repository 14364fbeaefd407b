_target_: initlab.nox_
