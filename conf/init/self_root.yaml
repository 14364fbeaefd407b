_target_: initlab.self_root_
