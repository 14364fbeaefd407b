_target_: initlab.init.default.default_
