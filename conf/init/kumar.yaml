_target_: initlab.kumar_
