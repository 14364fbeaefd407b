_target_: initlab.lecun_
